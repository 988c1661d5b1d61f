"""The manifests, against validators that are generated from the projects' published schemas."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from support.server import ROOT

SCRIPT = Path(__file__).with_name("validate.mjs").read_text()
OBJECTS = [
    each
    for path in sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))
    if not path.name.endswith(".values.yaml")
    for each in yaml.safe_load_all(path.read_text())
]


def objections(objects):
    # From the command line, so that its imports are looked for in the working directory.
    command = ["node", "--input-type=module", "--eval", SCRIPT]
    given = json.dumps(objects).encode()
    return json.loads(subprocess.check_output(command, input=given, cwd=ROOT / ".fleet"))


def spoiled(value):
    """Gives the path of each plain value, and a copy in which that one is a list of lists."""
    if not isinstance(value, dict | list):
        yield (), [[]]
        return
    for key in value if isinstance(value, dict) else range(len(value)):
        for path, part in spoiled(value[key]):
            copy = value.copy()
            copy[key] = part
            yield (key, *path), copy


@pytest.mark.parametrize("manifest", OBJECTS, ids=lambda each: each["kind"])
def test_it_is_valid_and_its_schema_knows_every_field(manifest):
    """A schema lets a misspelled field pass, but then it lets any value of that field pass."""
    copies = {path: copy for path, copy in spoiled(manifest) if len(path) > 1}
    own, *others = objections([manifest, *copies.values()])
    assert own is None
    assert [path for path, objection in zip(copies, others, strict=True) if not objection] == []


def test_the_compose_file_fits_its_specification(tmp_path):
    original = ROOT / "docker-compose.yml"
    misspelled = tmp_path / "misspelled.yml"
    misspelled.write_text(original.read_text().replace("dockerfile:", "dockerfil:"))
    command = [ROOT / ".fleet/bin/check-jsonschema", "--builtin-schema=vendor.compose-spec"]
    own, other = (
        subprocess.run([*command, path], capture_output=True, text=True, timeout=120)
        for path in (original, misspelled)
    )
    assert own.returncode == 0, own.stdout + own.stderr
    assert "'dockerfil'" in other.stdout
