"""SmolLM2 through a server, its gateway and its client, all at the lower bounds: `make oldest`."""

import json
import subprocess

import openai
import pytest
from packaging.version import Version

from support.models import SMOL, greedy, user
from support.server import ROOT, clean_environment, running

OLDEST = ROOT / ".oldest"
pytestmark = pytest.mark.skipif(not OLDEST.exists(), reason="`make oldest` installs what it needs")
CHAT, TOKENS = user("Why is the sea salty?"), 16


def output_of(program, *arguments):
    command = [OLDEST / "bin" / program, *arguments]
    return subprocess.check_output(command, env=clean_environment(), text=True, timeout=120)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    command = [OLDEST / "bin/nereid", "serve", SMOL, "--dtype=float32", "--kv-cache-tokens=2048"]
    with running(tmp_path_factory.mktemp("server"), command) as started:
        yield started


@pytest.fixture(scope="module")
def ask(server):
    with openai.OpenAI(base_url=f"{server.api_url}/v1", api_key="-", max_retries=0) as api:
        yield lambda **options: api.chat.completions.create(model=SMOL, temperature=0, **options)


@pytest.fixture(scope="module")
def expected(smol, smol_tokenizer):
    ids = smol_tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    return smol_tokenizer.decode(greedy(smol, ids, TOKENS), skip_special_tokens=True)


def test_the_server_runs_on_the_pinned_versions(server):
    listed = json.loads(output_of("pip", "list", "--format=json"))
    installed = {each["name"].lower(): Version(each["version"]) for each in listed}
    pins = dict(line.split("==") for line in (OLDEST / "pins.txt").read_text().split())
    assert {"torch", "transformers", "tritonclient"} <= pins.keys()
    assert {name: installed[name] for name in pins} == {k: Version(v) for k, v in pins.items()}
    for process in server.processes():
        packages = [each.path for each in process.memory_maps() if "site-packages" in each.path]
        assert all(path.startswith(str(OLDEST.resolve())) for path in packages)


def test_a_chat_gets_transformers_reply(ask, expected):
    assert ask(messages=CHAT, max_tokens=TOKENS).choices[0].message.content == expected
    chunks = ask(messages=CHAT, max_tokens=TOKENS, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected


def test_a_reply_follows_a_schema(ask):
    properties = {"sea": {"enum": ["Red", "Black"]}, "is_salty": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema |= {"additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "sea", "schema": schema}}
    reply = ask(messages=CHAT, max_tokens=60, response_format=form)
    sea = json.loads(reply.choices[0].message.content)
    assert sea in [{"sea": s, "is_salty": b} for s in ("Red", "Black") for b in (True, False)]


def test_the_client_gets_transformers_reply(server, expected):
    program = (
        "from nereid_client import Client\n"
        f"with Client({server.url!r}) as client:\n"
        f"    print(client.generate({CHAT!r}, max_tokens={TOKENS}).text)"
    )
    assert output_of("python", "-c", program) == expected + "\n"
