import asyncio
import subprocess
import sys

import pytest

from nereid.backend import tensors
from nereid.options import Options
from nereid_client import (
    AsyncClient,
    Client,
    DeadlineExceeded,
    InvalidRequest,
    Unavailable,
    embeddings,
    wire,
)
from support.server import ENDLESS, free_ports, wait_until


def test_the_client_and_its_commands_need_no_torch():
    code = (
        "import sys, nereid_client; assert 'nereid' not in sys.modules; import nereid.cli.main;"
        "assert not {'torch', 'transformers', 'tokenizers', 'psutil'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def test_the_clients_options_are_the_servers_tensors():
    declared = {
        x.name: (x.type.replace("STRING", "BYTES"), x.rank)
        for x in [*tensors.PARAMETERS, *tensors.PROMPT_OPTIONS, *tensors.EMBEDDING_OPTIONS]
    }
    assert wire.TENSOR_TYPES.items() <= declared.items()
    assert set(Options.__struct_fields__) <= set(wire.TENSOR_TYPES)


def test_one_long_prompt_is_not_a_reason_to_pad_many():
    prompts = [[5]] * 70 + [[5] * 100_000] + [[5, 6], [5]]
    shapes = [request.inputs[0].shape[:] for request in embeddings.requests_for(prompts, {})]
    assert shapes == [[64, 1], [6, 1], [1, 100_000], [2, 2]]


def test_many_requests_keep_their_order_and_a_bad_one_spoils_no_other(server, client, mixed):
    prompts = [mixed[1][0], "", mixed[2][0]]

    async def asynchronously():
        async with AsyncClient(server.url) as other:
            return await other.generate_many(prompts, max_tokens=4, concurrency=2)

    for first, bad, last in (
        client.generate_many(prompts, max_tokens=4),
        asyncio.run(asynchronously()),
    ):
        assert (first.token_ids, last.token_ids) == (mixed[1][2][:4], mixed[2][2][:4])
        assert isinstance(bad, InvalidRequest)


def test_token_ids_are_a_prompt_like_their_text(client, smol_tokenizer):
    text = "The tide went out at dawn, and"
    ids, options = smol_tokenizer.encode(text), {"max_tokens": 3, "truncate": 4}
    assert client.generate(ids, **options) == client.generate(text, **options)
    assert b"".join(client.vocabulary()[token].data for token in ids[:2]) == b"The tide"
    assert client.describe().chat_template == smol_tokenizer.chat_template


def test_a_seeded_reply_is_the_same_streamed_or_not(client):
    options = {"temperature": 1, "seed": 2**63 + 5, "max_tokens": 12, "return_log_probs": True}
    whole, parts = (
        client.generate("The sea", timeout=float("inf"), **options),
        list(client.stream("The sea", **options)),
    )
    assert "".join(part.text for part in parts) == whole.text
    assert [value for part in parts for value in part.log_probs] == whole.log_probs != []


def test_asyncio_conversations_cancellation_and_deadlines(server, client):
    with client.conversation() as conversation:
        expected = [conversation.generate(text, max_tokens=6).text for text in ("Hi.", "Why?")]

    async def main():
        async with AsyncClient(server.url) as other, other.conversation() as conversation:
            assert await other.is_ready()
            first = [part.text async for part in conversation.stream("Hi.", max_tokens=6)]
            async for _ in conversation.stream("Lost.", **ENDLESS):
                break
            second = await conversation.generate("Why?", max_tokens=6, timeout=30)
            assert ["".join(first), second.text] == expected

            task = asyncio.create_task(other.generate("Go on.", **ENDLESS))
            await asyncio.to_thread(wait_until, lambda: server.metric("requests_running"))
            task.cancel()
            await asyncio.to_thread(server.wait_until_idle)
            with pytest.raises(DeadlineExceeded):
                await other.generate("Go on.", timeout=0.3, **ENDLESS)

    asyncio.run(main())


@pytest.mark.parametrize(
    "options",
    [
        {"timeout": -1},
        {"max_tokens": 2**40},
        {"max_tokens": 1.5},
        {"seed": -1},
        {"stop_words": [3]},
        {"top_q": 1},
    ],
)
def test_a_value_that_no_tensor_can_hold_is_refused_by_name(client, options):
    with pytest.raises(InvalidRequest, match=next(iter(options))):
        client.generate("a", **options)


def test_no_server():
    url = f"127.0.0.1:{free_ports()[0]}"
    with Client(url) as client:
        assert not client.is_ready()
        with pytest.raises(Unavailable, match=url):
            client.generate("a")
