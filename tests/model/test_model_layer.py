"""What keeps a new family from going silently wrong, or from spreading through the code."""

import json
import re
from pathlib import Path

import pytest
import torch

import nereid
from nereid import LLM, StartupError
from nereid.model.families import FAMILIES
from nereid.model.layers.mlp import Mlp
from support.models import edit_json, greedy, save_tiny

MAY_NAME_FAMILIES = ("model/families/", "model/gguf/", "checkup/")  # which makes models to try
# Forms of tool call are named after the makers of the models that write them.
MAY_NAME_FAMILIES += ("gateway/tools", "gateway/prompting.py", "text/chat_format.py")


def test_no_family_is_named_outside_its_own_files():
    stems = {re.match("gpt.?(2|oss)|[a-z]+", family)[0] for family in FAMILIES} | {"granite"}
    names = re.compile("|".join(stem.replace("_", ".?") for stem in stems), re.IGNORECASE)
    root = Path(nereid.__file__).parent
    sources = [path for kind in ("py", "pyi", "c", "h") for path in root.rglob(f"*.{kind}")]
    assert names.search((root / "model/families/glm.py").read_text())
    found = [
        f"{path.relative_to(root)}: {line}"
        for path in sources
        if not str(path.relative_to(root)).startswith(MAY_NAME_FAMILIES)
        for line in path.read_text().splitlines()
        if names.search(line.replace("llama.cpp", ""))
    ]
    assert not found


@pytest.mark.parametrize(
    "change",
    [lambda x: x.mul_(2), lambda x: x + 1, lambda x: torch.cat([x]), lambda x: x[[0]]],
    ids=["in place", "operator", "function", "gather"],
)
def test_plain_torch_in_a_recorded_pass_raises(change, tiny, monkeypatch):
    monkeypatch.setattr(Mlp, "mix", lambda self, ops, x, context: change(x))
    with pytest.raises(RuntimeError, match="cannot be recorded"):
        LLM(str(tiny[0]), kv_cache_tokens=64)


@pytest.mark.parametrize("family", ["granitemoehybrid", "nemotron_h"])
def test_an_infinite_limit_is_read_in_both_spellings(family, tmp_path):
    expected, path = greedy(save_tiny(tmp_path, family), [5, 6], 4), tmp_path / "config.json"
    assert json.loads(path.read_text())["time_step_limit"][1] == {"__float__": "Infinity"}
    for limit in ({"__float__": "Infinity"}, float("inf")):
        edit_json(path, time_step_limit=[0.0, limit])
        llm = LLM(str(tmp_path), kv_cache_tokens=64)
        assert llm.generate([5, 6], max_tokens=4).token_ids == expected
    edit_json(path, time_step_limit=[0.0, 0.1])
    with pytest.raises(StartupError, match="time_step_limit"):
        LLM(str(tmp_path))
