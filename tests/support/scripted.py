"""A real checkpoint that recites: each token has one successor, so a cue starts a known reply."""

import itertools

import transformers

from support.models import save_tiny, sentencepiece_style_tokenizer

SPECIAL = ["[TOOL_CALLS]", "[ARGS]"]
# As strict as Mistral's about ids. The last message ends the prompt, so that it can be the cue.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% for call in m.tool_calls or [] %}"
    "{% if call.id | length != 9 %}{{ raise_exception('ids have 9 characters') }}{% endif %}"
    "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments.items() | list }}"
    "{% endfor %}{% if m.role == 'tool' and m.tool_call_id != messages[1].tool_calls[0].id %}"
    "{{ raise_exception('it answers no call') }}{% endif %}{{ m.content }}{% endfor %}"
)


def save_scripted(folder, scripts, template=TEMPLATE):
    """Each script is a cue and the pieces of its reply, which become tokens. None may repeat."""
    tokenizer = sentencepiece_style_tokenizer()
    tokenizer.chat_template = template
    pieces = [piece for script in scripts for piece in script]
    tokenizer.add_tokens(
        [transformers.AddedToken(x, special=x in SPECIAL, normalized=False) for x in pieces]
    )
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 65536}
    model = save_tiny(folder, **sizes, tie_word_embeddings=False)
    for name, parameter in model.named_parameters():
        parameter.data.fill_(float("norm" in name))
    states, logits = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    steps = [
        step
        for script in scripts
        for step in itertools.pairwise(tokenizer.convert_tokens_to_ids([*script, "</s>"]))
    ]
    # After any other token comes an "a", for ever.
    states[:, 0], logits[tokenizer.convert_tokens_to_ids("a"), 0] = 1, 10
    for channel, (token, successor) in enumerate(steps, 1):
        states[token, 0], states[token, channel], logits[successor, channel] = 0, 1, 10
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
