from habana_frameworks.torch import card


def mark_step(device_str="", sync=False):
    assert card.IS_LAZY, "mark_step does nothing but warn in eager mode"
    card.flush()


def hpu_inference_set_env():
    card.calls["hpu_inference_set_env"] += 1


def hpu_initialize(model=None, mark_only_scales_as_const=False):
    assert card.calls["hpu_inference_set_env"]
    card.calls["hpu_initialize"] += 1
