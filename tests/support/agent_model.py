"""A checkpoint with Qwen3.8's published template, scripted to think, call a tool and answer.

Its prompts all end alike, and a scripted model sees only the last token. So each cue is one token,
from a message's text to the prompt's end.
"""

import transformers

from support.scripted import save_scripted
from support.templates import published_templates

QUESTION, RESULT, ANSWER = "When is high tide at 29200?", "At noon", "High tide is at noon."
THOUGHT, AFTERTHOUGHT = "I need the table.", "Now I know."
OPENS_REPLY = "<|im_end|>\n<|im_start|>assistant\n<think>\n"
FORMATTED = "Answer in JSON."
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TOOL = {"name": "tide", "description": "The next high tide.", "parameters": PARAMETERS}
# No piece both begins with < and ends with >, or a grammar would take it for a special token.
CALLING = [
    "I need",
    " the table.\n</think>\n\n",
    "<tool_call>\n<function=ti",
    "de>\n<parameter=port>\n29",
]
CALLING += ["200\n</parameter>\n</function>\n</tool_call>"]
ANSWERING = ["Now I", " know.\n</think>\n\n", "High tide", " is at noon."]
SCRIPTS = [
    [QUESTION + OPENS_REPLY, *CALLING],
    [f"{RESULT}\n</tool_response>{OPENS_REPLY}", *ANSWERING],
    [FORMATTED + OPENS_REPLY, "Not {JSON}", " yet.\n</think>\n\n", "It is noon."],
]


def save_agent_model(folder):
    save_scripted(folder, SCRIPTS, published_templates()["qwen3_8"])
    return transformers.AutoTokenizer.from_pretrained(folder)
