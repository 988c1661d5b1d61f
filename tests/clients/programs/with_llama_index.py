import json
import sys

from llama_index.core.llms import ChatMessage
from llama_index.llms.nvidia_triton import NvidiaTriton
from tritonclient.utils import InferenceServerException

url, prompt, tokens = sys.argv[1:]
llm = NvidiaTriton(server_url=url, tokens=int(tokens), reuse_client=True)
messages = [ChatMessage(role="user", content=prompt)]
found = {
    "complete": llm.complete(prompt).text,
    "unstreamed": llm.complete(prompt, force_batch=True).text,
    "stream_complete": [part.delta for part in llm.stream_complete(prompt)],
    "chat_prompt": llm.messages_to_prompt(messages),
    "chat": llm.chat(messages).message.content,
    "stream_chat": [part.delta for part in llm.stream_chat(messages)],
}
try:
    llm.complete(prompt, top_p=7)
except InferenceServerException as error:
    found["refusal"] = str(error)
print(json.dumps(found))
