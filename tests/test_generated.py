import re
import runpy

import pytest

from support.server import ROOT


def test_configs_and_reference_pages_follow_the_declarations():
    files = runpy.run_path(ROOT / "tools" / "generate.py")["generated_files"]()
    stale = [str(path) for path, text in files.items() if path.read_text() != text]
    assert not stale, "run `make generated`"


@pytest.mark.parametrize("model", ["ensemble", "conversation", "embedding"])
def test_the_reference_has_every_tensor(model):
    config = (ROOT / "model_repository" / model / "config.pbtxt").read_text()
    names = re.findall(r'^(?:in|out)put \{ name: "(\w+)"', config, re.M)
    page = (ROOT / "docs/tensors.md").read_text()
    assert names
    assert [name for name in names if f"| `{name}` |" not in page] == []
