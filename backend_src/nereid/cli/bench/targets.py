"""The servers that can be measured. Each streams a prompt, greedily and past any EOS."""

import argparse
import json
import ssl
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, NamedTuple

from nereid.cli import flags
from nereid_client import AsyncClient, NereidError
from nereid_client.connection import key_headers


class TokenCounts(NamedTuple):
    prompt_tokens: int
    output_tokens: int


# Streams one request, given a prompt, max_tokens, and a callback for each response with tokens.
Stream = Callable[[str, int, Callable[[], None]], Awaitable[TokenCounts]]


def open_target(arguments: argparse.Namespace) -> AbstractAsyncContextManager[Stream]:
    if arguments.url.startswith(("http://", "https://")):
        return _open_openai(arguments)
    if arguments.model:
        raise NereidError("--model is for an http:// or https:// --url")
    return _open_triton(arguments)


@asynccontextmanager
async def _open_triton(arguments: argparse.Namespace) -> AsyncIterator[Stream]:
    async def stream(prompt: str, max_tokens: int, on_tokens: Callable[[], None]) -> TokenCounts:
        made = 0
        async for part in client.stream(
            prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True, timeout=arguments.timeout
        ):
            on_tokens()
            made += len(part.token_ids)
        return TokenCounts(part.prompt_tokens, made)

    async with AsyncClient(**flags.connection(arguments)) as client:
        yield stream


@asynccontextmanager
async def _open_openai(arguments: argparse.Namespace) -> AsyncIterator[Stream]:
    import aiohttp  # here, since every other command would wait for it

    base = arguments.url.rstrip("/").removesuffix("/v1") + "/v1"

    @asynccontextmanager
    async def ask(method: str, path: str, body: Any = None) -> AsyncIterator[Any]:
        url, name = base + path, arguments.tls_server_name
        try:
            async with session.request(
                method, url, json=body, allow_redirects=False, server_hostname=name
            ) as response:
                if response.status != 200:
                    text = await response.text(errors="replace")
                    raise NereidError(f"{url} answered {response.status}: {text!r:.300}")
                yield response
        except TimeoutError:
            raise NereidError("the request did not finish within its timeout") from None
        except aiohttp.ClientError as cause:
            raise NereidError(f"no connection to a server at {base}: {cause}") from None
        except (
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            aiohttp.http.HttpProcessingError,
        ):
            raise NereidError(f"{url} did not answer in OpenAI's form") from None

    async def stream(prompt: str, max_tokens: int, on_tokens: Callable[[], None]) -> TokenCounts:
        body = {"model": model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        async with ask("POST", "/completions", body) as response:
            return await _read_events(response.content, on_tokens)

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, ssl=_tls_context(arguments)),
        headers=key_headers(arguments.api_key)[:1],
        timeout=aiohttp.ClientTimeout(total=arguments.timeout),
    ) as session:
        if not (model := arguments.model):
            async with ask("GET", "/models") as response:
                model = json.loads(await response.read())["data"][0]["id"]
        yield stream


async def _read_events(lines: AsyncIterable[bytes], on_tokens: Callable[[], None]) -> TokenCounts:
    usage = None
    async for line in lines:
        field, _, data = line.partition(b":")
        if field != b"data" or data.strip() == b"[DONE]":
            continue
        event = json.loads(data)
        if event.get("error"):
            raise NereidError(f"the stream ended in an error: {event['error']!r:.300}")
        # An event that only closes the reply stands for no token.
        if any(x.get("text") or not x.get("finish_reason") for x in event.get("choices") or ()):
            on_tokens()
        usage = event.get("usage") or usage
    if not usage:
        raise NereidError("the stream ended without `usage`, so its tokens cannot be counted")
    return TokenCounts(int(usage["prompt_tokens"]), int(usage["completion_tokens"]))


def _tls_context(arguments: argparse.Namespace) -> ssl.SSLContext:
    if arguments.url.startswith("http://") and flags.connection(arguments)["tls"]:
        raise NereidError("the --tls flags need an https:// --url")
    try:
        context = ssl.create_default_context(cafile=arguments.tls_ca_file)
        if arguments.tls_cert_file:
            context.load_cert_chain(arguments.tls_cert_file, arguments.tls_key_file)
    except OSError as cause:
        raise NereidError(f"cannot load the --tls files: {cause.strerror}") from None
    return context
