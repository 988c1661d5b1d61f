"""A released commit's flags, public names and stored files. tests/server has those with a server.

A folder in tests/fixtures/released holds that commit's example of a rules file, and drafters that
its `nereid train-drafter` made for `save_tiny`'s model.
"""

import json

import pytest

from nereid import LLM
from support.loading import load
from support.models import greedy, random_ids, save_tiny
from support.releases import RELEASES, run_released, unpack
from support.server import ROOT

STORED = ROOT / "tests/fixtures/released"
# Any release can run this, and it lists what a user may have written.
INTERFACE = """
import inspect
import nereid, nereid_client
from nereid.cli.main import make_parser
from nereid.settings import Settings

interface = [f"setting {name}" for name in Settings.__struct_fields__]
for name, command in make_parser()._subparsers._group_actions[0].choices.items():
    interface += [f"nereid {name} {flag}" for flag in command._option_string_actions]
for package in nereid, nereid_client:
    for name in package.__all__:
        public, path = getattr(package, name), f"{package.__name__}.{name}"
        interface.append(path)
        for member, value in inspect.getmembers(public) if inspect.isclass(public) else ():
            if member == "__init__" or not member.startswith("_"):
                interface.append(f"{path}.{member}")
                if inspect.isfunction(value):
                    for place, each in enumerate(inspect.signature(value).parameters.values()):
                        is_positional = each.kind <= each.POSITIONAL_OR_KEYWORD
                        interface.append(f"{path}.{member}({each.name})")
                        interface += [f"{path}.{member}({each.name} at {place})"] * is_positional
"""

pytestmark = pytest.mark.parametrize("commit", RELEASES)


def test_no_flag_name_or_argument_is_gone(commit, tmp_path):
    unpack(commit, tmp_path)
    program = INTERFACE + "import json; print(json.dumps(interface))"
    then, now = json.loads(run_released(tmp_path, program)), {}
    exec(INTERFACE, now)
    assert {"nereid serve --kv-cache-tokens", "nereid_client.Client.generate(prompt)"} < set(then)
    assert set(then) - set(now["interface"]) == set()


@pytest.mark.parametrize("kind", ["medusa", "eagle", "eagle3", "redrafter"])
def test_its_drafters_load_and_draft(commit, kind, tiny):
    drafter, prompt = STORED / commit / "drafters" / kind, random_ids(9)
    llm = LLM(str(tiny[0]), draft_model=str(drafter), kv_cache_tokens=256)
    reply = llm.generate(prompt, max_tokens=20, speculation=kind.rstrip("3"))
    assert reply.token_ids == greedy(tiny[1], prompt, 20)
    assert reply.details.num_drafted_tokens > 0


def test_its_rules_file_means_the_same(commit, tmp_path):
    save_tiny(tmp_path, "mixtral", num_hidden_layers=8, hidden_size=64, intermediate_size=32)
    network = load(tmp_path, rules=str(STORED / commit / "rules.toml"), quantize="int8").network
    experts = [layer.blocks[1].sublayer.experts for layer in network.layers]
    assert [each.mlp_in.format.bits for each in experts] == [8, 4, 4, 4, 8, 8, 8, 8]
    assert network.embedding.format is network.head.format is None
