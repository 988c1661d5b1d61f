"""A released commit's client and model repository, against today's server."""

import io
import json
import subprocess
import sys
import tarfile

import pytest

from support.models import greedy, random_ids, sentencepiece_style_tokenizer, user
from support.server import NEREID, ROOT, clean_environment, running

RELEASES = ["e24e71e"]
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


@pytest.mark.parametrize("commit", RELEASES)
def test_its_client_and_its_copy_of_the_repository_still_work(commit, tiny, tmp_path):
    command = ["git", "-C", ROOT, "archive", commit, "client", "model_repository"]
    archive = subprocess.run(command, capture_output=True, timeout=60)
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {commit}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")

    (folder, model), tokenizer = tiny, sentencepiece_style_tokenizer()
    loopback = [f"--{name}-address=127.0.0.1" for name in ("http", "grpc", "metrics")]
    command = [NEREID, "tritonserver", "--model-repository", tmp_path / "model_repository"]
    with running(tmp_path, [*command, *loopback], NEREID_MODEL=str(folder)) as server:
        printed = subprocess.check_output(
            [sys.executable, "-c", PROGRAM, server.url, json.dumps(PROMPT)],
            env=clean_environment(PYTHONPATH=str(tmp_path / "client")),
            timeout=300,
        )
    found = json.loads(printed)
    turn = tokenizer.apply_chat_template(
        user("the sea"), add_generation_prompt=True, return_dict=False
    )
    assert found["client"].startswith(str(tmp_path))
    assert found["whole"] == found["streamed"] == greedy(model, PROMPT, 9)
    assert found["turn"] == greedy(model, turn, 9)
    assert (found["embedding"], found["vocabulary"]) == (model.config.hidden_size, len(tokenizer))
    assert "temperature" in found["refusal"]
