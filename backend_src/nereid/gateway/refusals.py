"""Logs and counts the requests that fail in the gateway, which Triton's side never sees."""

import asyncio
import logging
from collections import Counter
from contextlib import suppress

from nereid.gateway.api_error import ApiError
from nereid.gateway.triton_client import TritonClient
from nereid.logs import stderr_writer
from nereid_client import NereidError

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.5
OUTCOMES = {429: "overloaded", 503: "unavailable", 504: "deadline_exceeded"}


class Refusals:
    def __init__(self, client: TritonClient, is_logged: bool) -> None:
        self._client, self._is_logged = client, is_logged
        self._counts: Counter[str] = Counter()
        self._has_news = asyncio.Event()

    def record(self, request_id: str, failure: ApiError) -> None:
        """Neither the message nor the path is logged, since they may quote the caller."""
        if failure.is_recorded:
            return
        status = failure.status
        outcome = OUTCOMES.get(status, "invalid_request" if status < 500 else "internal")
        if self._is_logged:
            line = 'request="%s" outcome=%s status=%d code=%s'
            log.info(line, request_id, outcome, status, failure.code)
        self._counts[outcome] += 1
        self._has_news.set()

    async def keep_reporting(self) -> None:
        """Sends the counts to Triton's metrics, and keeps them while Triton is unreachable."""
        while await self._has_news.wait():
            self._has_news.clear()
            self._counts["log_lines_dropped"] += stderr_writer().take_dropped()
            counts = +self._counts
            with suppress(NereidError):
                await self._client.add_to_metrics(counts)
                self._counts -= counts
            if self._counts.total():
                self._has_news.set()
            await asyncio.sleep(REPORT_SECONDS)
