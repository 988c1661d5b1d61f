"""Streams a reply over gRPC, then holds a conversation whose history stays on the server.

It prints:
Paris.
I live in Lisbon...
"""

from nereid_client import Client

with Client("127.0.0.1:8001") as client:
    for part in client.stream("The capital of France is", max_tokens=2):
        print(part.text, end="", flush=True)
    print()

    with client.conversation(system="Answer in one sentence.") as conversation:
        conversation.generate("I live in Lisbon.", max_tokens=16)
        print(conversation.generate("In which city do I live?", max_tokens=16).text)
