"""Runs the engine in this process, with no server.

It prints:
four, five
Wednesday, Thursday
"""

from nereid import LLM

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", kv_cache_tokens=1024)
for reply in llm.generate_many(["One, two, three,", "Monday, Tuesday,"], max_tokens=3):
    print(reply.text.strip())
