"""Gets a conversation's images: from data URLs, or from hosts that the operator has listed."""

import asyncio
from collections.abc import Callable
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from yarl import URL

from nereid.errors import StartupError
from nereid.gateway.api_error import ApiError
from nereid.gateway.conversation import Conversation, ImagePart
from nereid.gateway.request_context import RequestContext
from nereid.settings import Settings
from nereid_client import ModelCard

MAX_REDIRECTS = 3
REDIRECTS = (301, 302, 303, 307, 308)
HEADERS = {"accept": "image/*", "accept-encoding": "identity", "user-agent": "nereid"}
UNESCAPED = "%/?:@!$&'()*+,;=[]"  # what a path or a query may hold besides letters and digits

Host = tuple[str | None, int | None]  # without a port, it stands for the scheme's own


def parse_hosts(listed: str | None) -> set[Host]:
    hosts = set()
    for name in filter(None, map(str.strip, (listed or "").split(","))):
        try:
            url = URL(f"//{name}")
            hosts.add((url.raw_host, url.explicit_port))
        except ValueError:
            url = URL()
        if not url.raw_host or any(mark in name for mark in "/*@?# "):
            raise StartupError(f"image_hosts: expected HOST or HOST:PORT, not {name!r}")
    return hosts


def new_session() -> aiohttp.ClientSession:
    """A session that keeps no cookies, which would pass from one user's request to another's."""
    jar = aiohttp.DummyCookieJar()
    return aiohttp.ClientSession(headers=HEADERS, cookie_jar=jar, auto_decompress=False)


class ImageLoader:
    def __init__(self, settings: Settings, session: aiohttp.ClientSession) -> None:
        self._hosts, self._session = parse_hosts(settings.image_hosts), session
        self._seconds = settings.image_fetch_seconds

    async def load(
        self, context: RequestContext, card: ModelCard, conversation: Conversation
    ) -> None:
        """Fills in each image's `data`. Nothing is fetched unless all the URLs are allowed."""
        turns = conversation.turns
        images = [part for turn in turns for part in turn.parts if isinstance(part, ImagePart)]
        if not images:
            return
        if not card.max_images:
            raise ApiError(f"{images[0].path}: the model reads only text, not images")
        if len(images) > card.max_images:
            raise ApiError(
                f"{images[card.max_images].path}: {len(images)} images are over the limit of "
                f"{card.max_images} (--max-images)"
            )
        context.field_names |= {f"images[{at}]": each.path for at, each in enumerate(images)}
        remote = {x: self._allowed(x, x.url) for x in images if x.url[:5].lower() != "data:"}
        room = card.max_image_bytes

        def take(image: ImagePart, size: int) -> None:
            nonlocal room
            if (room := room - size) < 0:
                limit = f"{card.max_image_bytes} bytes (--max-image-bytes)"
                raise ApiError(f"{image.path}: the images are over the limit of {limit}")
            context.reserve(size)

        tasks = [asyncio.create_task(self._fetch(x, url, take)) for x, url in remote.items()]
        try:
            fetched = dict(zip(remote, await asyncio.gather(*tasks), strict=True))
        finally:
            for task in tasks:
                task.cancel()
        for turn in turns:
            turn.parts = [
                x if isinstance(x, str) else x._replace(data=fetched.get(x, x.url.encode()))
                for x in turn.parts
            ]

    def _allowed(self, image: ImagePart, given: str, base: URL | None = None) -> URL:
        """Checks a URL's scheme and host, as parsed by the library that will connect to it."""
        what = f"{image.path}: {'it redirects to a URL that' if base else 'its URL'}"
        try:
            url = _as_written(urljoin(str(base), given) if base else given)
            hosts = {(url.raw_host, url.port), (url.raw_host, None if url.is_default_port() else 0)}
        except ValueError:
            raise ApiError(f"{what} is not valid") from None
        if url.scheme not in ("http", "https") or url.user is not None or url.password is not None:
            raise ApiError(f"{what} is not a data URL, or http or https without a user's name")
        if not hosts & self._hosts:
            raise ApiError(f"{what} has a host that is not in --image-hosts; send a data URL")
        return url

    async def _fetch(
        self, image: ImagePart, url: URL, take: Callable[[ImagePart, int], None]
    ) -> bytes:
        try:
            async with asyncio.timeout(self._seconds):
                for _ in range(1 + MAX_REDIRECTS):
                    async with self._session.get(url, allow_redirects=False) as response:
                        if response.status in REDIRECTS and "location" in response.headers:
                            url = self._allowed(image, response.headers["location"], url)
                            continue
                        if response.status != 200:
                            reason = f"its host answered with the status {response.status}"
                            raise ApiError(f"{image.path}: {reason}")
                        body = bytearray()
                        async for piece in response.content.iter_any():
                            take(image, len(piece))
                            body += piece
                        return bytes(body)
        except TimeoutError:
            reason = f"it did not arrive within {self._seconds:g} s (--image-fetch-seconds)"
        except aiohttp.ClientError as cause:
            reason = f"it could not be fetched: {type(cause).__name__}"
        else:
            reason = f"it redirects more than {MAX_REDIRECTS} times"
        raise ApiError(f"{image.path}: {reason}")


def _as_written(given: str) -> URL:
    """Parses a URL and keeps its escapes. yarl would rewrite them, and spoil a signed URL."""
    url, written = URL(given), urlsplit(given)
    return URL.build(
        scheme=url.scheme,
        authority=url.raw_authority if url.is_absolute() else "",
        path=quote(written.path, UNESCAPED),
        query_string=quote(written.query, UNESCAPED),
        encoded=True,
    )
