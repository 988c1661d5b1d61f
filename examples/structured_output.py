"""Holds a reply to a JSON schema, through OpenAI's client.

It prints:
Capital(city='Paris', country='France')
"""

from openai import OpenAI
from pydantic import BaseModel, Field


class Capital(BaseModel):
    city: str = Field(max_length=20)
    country: str = Field(max_length=20)


api = OpenAI(base_url="http://127.0.0.1:9000/v1", api_key="unused")
reply = api.chat.completions.parse(
    model=api.models.list().data[0].id,
    messages=[{"role": "user", "content": "What is the capital of France? Answer in JSON."}],
    response_format=Capital,
    temperature=0,
)
print(repr(reply.choices[0].message.parsed))
