import asyncio
import json
import sys
from pathlib import Path

import litellm

url, tokenizer, prompt, tokens = sys.argv[1:]
# litellm renders the chat template itself, and would fetch it from the hub by the model's name.
config = json.loads((Path(tokenizer) / "tokenizer_config.json").read_text())
litellm.known_tokenizer_config["smol"] = {"status": "success", "tokenizer": config}
litellm.disable_hf_tokenizer_download = True


async def stream_with_asyncio(request):
    chunks = await litellm.acompletion(**request, stream=True)
    return [chunk.choices[0].delta.content or "" async for chunk in chunks]


found = {}
for model in ("ensemble", "vllm_model"):
    request = {
        "model": "triton/smol",
        "api_base": f"{url}/v2/models/{model}/generate",
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": int(tokens),
        "temperature": 0,
        "allowed_openai_params": ["temperature"],
        "exclude_input_in_output": True,
    }
    chunks = litellm.completion(**request, stream=True)
    found[model] = {
        "stream": [chunk.choices[0].delta.content or "" for chunk in chunks],
        "asyncio": asyncio.run(stream_with_asyncio(request)),
        "whole": litellm.completion(**request).choices[0].message.content,
    }
    try:
        litellm.completion(**request, min_p=7)
    except Exception as error:
        found[model]["refusal"] = str(error)
print(json.dumps(found))
