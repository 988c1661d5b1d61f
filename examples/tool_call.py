"""Makes the model call a function, through OpenAI's client. A grammar keeps the arguments valid.

It prints:
capital_of('France') is Paris
"""

import json

from openai import OpenAI

CAPITALS = {"Italy": "Rome", "France": "Paris", "Japan": "Tokyo"}
PARAMETERS: dict[str, object] = {
    "type": "object",
    "properties": {"country": {"enum": list(CAPITALS)}},
    "required": ["country"],
    "additionalProperties": False,
}

api = OpenAI(base_url="http://127.0.0.1:9000/v1", api_key="unused")
reply = api.chat.completions.create(
    model=api.models.list().data[0].id,
    messages=[{"role": "user", "content": "What is the capital of France?"}],
    tools=[{"type": "function", "function": {"name": "capital_of", "parameters": PARAMETERS}}],
    tool_choice="required",
    parallel_tool_calls=False,
    temperature=0,
)
for call in reply.choices[0].message.tool_calls or []:
    if call.type == "function":
        country = json.loads(call.function.arguments)["country"]
        print(f"{call.function.name}({country!r}) is {CAPITALS[country]}")
