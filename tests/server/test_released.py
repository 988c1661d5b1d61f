"""A released commit's client, commands and model repository, against today's server."""

import json

import pytest

from support.commands import nereid
from support.models import greedy, random_ids, sentencepiece_style_tokenizer, user
from support.releases import RELEASES, run_released, unpack
from support.server import LOOPBACK, NEREID, gateway_for, running

PROMPT = random_ids(40)
# As a user wrote it then. It runs in a process of its own, which has only that release's client.
PROGRAM = """
import asyncio, json, sys
import nereid_client as released

url, prompt = sys.argv[1], json.loads(sys.argv[2])
found = {"client": released.__file__}

async def streamed():
    async with released.AsyncClient(url) as client:
        return [i async for part in client.stream(prompt, max_tokens=9) for i in part.token_ids]

with released.Client(url) as client:
    found["whole"] = client.generate(prompt, max_tokens=9, speculation="ngram").token_ids
    found["streamed"] = asyncio.run(streamed())
    with client.conversation() as conversation:
        found["turn"] = conversation.generate("the sea", max_tokens=9).token_ids
    found["embedding"] = len(client.embed(["the sea"])[0].vector)
    found["vocabulary"] = len(client.vocabulary())
    client.describe()
    try:
        client.generate(prompt, temperature=-1)
    except released.InvalidRequest as error:
        found["refusal"] = str(error)
print(json.dumps(found))
"""


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    unpack(request.param, folder)
    return folder


@pytest.fixture(scope="module")
def server(release, tiny):
    command = [NEREID, "tritonserver", "--model-repository", release / "model_repository"]
    with running(release, [*command, *LOOPBACK], NEREID_MODEL=str(tiny[0])) as started:
        yield started


def test_its_client_and_its_copy_of_the_repository_still_work(release, server, tiny):
    model, tokenizer = tiny[1], sentencepiece_style_tokenizer()
    found = json.loads(run_released(release, PROGRAM, server.url, json.dumps(PROMPT)))
    turn = tokenizer.apply_chat_template(
        user("the sea"), add_generation_prompt=True, return_dict=False
    )
    assert found["client"].startswith(str(release))
    assert found["whole"] == found["streamed"] == greedy(model, PROMPT, 9)
    assert found["turn"] == greedy(model, turn, 9)
    assert (found["embedding"], found["vocabulary"]) == (model.config.hidden_size, len(tokenizer))
    assert "temperature" in found["refusal"]


def test_the_gateway_sends_its_repository_add_special_tokens_only_if_that_matters(server):
    """Triton refuses a request with a tensor that the repository lacks."""
    chat, text = {"messages": user("a")}, {"prompt": "a"}
    cases = [
        *((path, chat, False) for path in ("/v1/chat/completions/render", "/tokenize")),
        *((path, text, True) for path in ("/v1/completions/render", "/tokenize")),
        ("/v1/chat/completions", chat | {"max_tokens": 1}, False),
        ("/v1/completions", text, True),
        ("/v1/embeddings", {"input": "a"}, True),
    ]
    with gateway_for(server) as post:
        for path, body, usual in cases:
            assert post(path, body | {"add_special_tokens": usual})[0] == 200, path
            status, reply = post(path, body | {"add_special_tokens": not usual})
            assert status != 200, path
            assert "input" in reply["error"]["message"], path
        for value in (True, False):
            assert post("/v1/completions", {"prompt": [5], "add_special_tokens": value})[0] == 200


def test_a_batch_that_it_began_is_finished(release, server, tmp_path):
    prompts, results = tmp_path / "prompts.txt", tmp_path / "results.jsonl"
    prompts.write_text("the sea\na ship\nthe tide\n")
    words = ["generate", f"--url={server.url}", f"--input={prompts}", f"--output={results}"]
    words += ["--raw", "--max-tokens=5", "--stop-words=zz"]
    run_released(release, "from nereid.cli.main import main; exit(main())", *words)
    whole = results.read_bytes()
    assert whole.count(b'"token_ids"') == 3
    results.write_bytes(whole[:-20])  # as if it had been killed

    status, _, errors = nereid(*words)
    assert (status, results.read_bytes()) == (0, whole), errors
