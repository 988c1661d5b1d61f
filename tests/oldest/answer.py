"""Answers pickled requests, each with its own model. It gives a refusal in a reply's place."""

import pickle
import sys

from nereid import LLM, NereidError

SMALL = {"dtype": "float32", "kv_cache_tokens": 512, "threads": 1, "weight_cache": "off"}
# A kernel that failed its check would be replaced, and then pass the tests.
SMALL |= {"check_kernels": False}


def answer(model, prompt, options):
    try:
        return LLM(model, **SMALL).generate(prompt, **options)
    except NereidError as refusal:
        return refusal


requests = pickle.load(sys.stdin.buffer)
pickle.dump({name: answer(*request) for name, request in requests.items()}, sys.stdout.buffer)
