from habana_frameworks.torch import card


def is_lazy():
    return card.IS_LAZY
