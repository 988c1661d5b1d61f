"""The tiny checkpoints that the makers' libraries wrote, and what those dequantize them to."""

import json
import shutil
from pathlib import Path

import numpy as np

from support.logits import all_logits, make_engine

FOLDER = Path(__file__).parents[1] / "fixtures" / "quantized"
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/truth.json"))


def truth_of(name):
    return json.loads((FOLDER / name / "truth.json").read_text())


def copy_of(name, parent, **quantization):
    """With these changes to its quantization_config."""
    folder = Path(shutil.copytree(FOLDER / name, parent / name))
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= quantization
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def engine_of(folder, **settings):
    return make_engine(
        folder, **{"kv_cache_tokens": 64, "threads": 1, "dtype": "float32"} | settings
    )


def assert_true_logits(runner, name, atol=1e-4):
    truth = truth_of(name)
    (actual,) = all_logits(runner, [truth["ids"]], [4, 1])
    np.testing.assert_allclose(actual, truth["logits"], atol=atol)
