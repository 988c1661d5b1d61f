"""Finds the text that is nearest in meaning to a question.

It prints:
The moon pulls the sea, and makes the tides.
"""

from nereid_client import Client

TEXTS = ["Bread needs flour, water and yeast.", "The moon pulls the sea, and makes the tides."]

with Client("127.0.0.1:8001") as client:
    prompts = ["Why does the sea rise?", *TEXTS]
    question, *texts = client.embed(prompts, pooling="mean", normalize=True)
    scores = [float(question.vector @ text.vector) for text in texts]
    print(TEXTS[scores.index(max(scores))])
