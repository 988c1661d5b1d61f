from types import SimpleNamespace

from habana_frameworks.torch import card


def metric_global(name):
    assert name == "graph_compilation"
    return SimpleNamespace(stats=lambda: [("TotalNumber", len(card.recipes)), ("TotalTime", 0)])
