"""Changes JSON and keeps it valid. Changing bytes would seldom get past the JSON parser."""

import json
import random

VALUES = [None, True, False, -1, 0, 1, 0.5, 1e39, 2**31, 2**64, -(2**63) - 1, 10**400]
VALUES += ["", "a", "\0", "\ud800", "-1", "{", "{}", "nan", "1e999", str(2**64), "é" * 300]


def mutate_json(data, words, seed):
    """None if the data is not JSON."""
    choices = random.Random(seed)

    def new_value(depth=0):
        kind = choices.randrange(6 if depth < 2 else 4)
        if kind == 5:
            return {choices.choice(words): new_value(depth + 1)}
        if kind == 4:
            return [new_value(depth + 1) for _ in range(choices.randrange(3))]
        return choices.choice(VALUES if kind else words)

    def changed(node):
        if isinstance(node, dict):
            key = choices.choice([*node, *choices.sample(words, 2)])
            if key in node and choices.random() < 0.2:
                return {name: value for name, value in node.items() if name != key}
            return node | {key: changed(node.get(key)) if choices.random() < 0.7 else new_value()}
        if isinstance(node, list) and node:
            at = choices.randrange(len(node))
            return [*node[:at], changed(node[at]), *node[at + choices.randrange(2) :]]
        return new_value()

    try:
        return json.dumps(changed(json.loads(data))).encode()
    except (ValueError, RecursionError):
        return None
