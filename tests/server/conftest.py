import pytest

from nereid_client import Client
from support.models import PASSAGE, SMOL, greedy, save_tiny, user
from support.server import NEREID, running


@pytest.fixture(scope="session")
def smol_server(tmp_path_factory):
    """SmolLM2 in float32, where greedy tokens must equal transformers'."""
    command = [NEREID, "serve", SMOL, "--dtype=float", "--served-model-name", SMOL, "smol"]
    with running(tmp_path_factory.mktemp("server"), command) as started:
        yield started


@pytest.fixture(scope="session")
def server(smol_server):
    """A file that needs other flags, or kills a part, defines its own."""
    return smol_server


@pytest.fixture
def client(server):
    with Client(server.url) as connected:
        yield connected
    server.wait_until_idle()


@pytest.fixture(scope="session")
def long_tiny(tmp_path_factory):
    """A tiny model whose context is long enough that a stream can be caught running."""
    folder = tmp_path_factory.mktemp("long_tiny")
    save_tiny(folder, max_position_embeddings=65536)
    return folder


@pytest.fixture(scope="session")
def mixed(smol, smol_tokenizer):
    """32 prompts, plain and chat, with their limits and transformers' greedy replies."""
    cases = []
    for index in range(32):
        text = PASSAGE[index * 7 : index * 7 + 20 + index * 37 % 200]
        if index % 4:
            prompt, ids = text, smol_tokenizer.encode(text)
        else:
            prompt = user(f"Say yes or no: {text}")
            ids = smol_tokenizer.apply_chat_template(
                prompt, add_generation_prompt=True, return_dict=False
            )
        limit = 1 + index * 5 % 20
        cases.append((prompt, limit, greedy(smol, ids, limit)))
    return cases
