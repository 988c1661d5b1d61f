"""The base of the models that can answer after `execute`, from a response loop."""

from collections.abc import Callable
from typing import Any

import triton_python_backend_utils as pb_utils

from nereid.backend.base_model import BaseTritonModel
from nereid.backend.response_loop import ResponseLoop
from nereid.backend.tokenizing import TokenizingLanes
from nereid.backend.unary_reply import UnaryReply
from nereid.serving.link import EngineLink


class AsyncTritonModel(BaseTritonModel):
    submits_requests = True  # to the engine, and so must hear of every cancellation

    def attach(self, owner_pid: int) -> EngineLink:
        self.loop = ResponseLoop(self.settings, owner_pid, self._is_loaded, self.submits_requests)
        self.lanes = TokenizingLanes(self.loop, self.loop.link.settings)
        return self.loop.link

    def accept_each(self, requests: list[Any], accept: Callable[[Any, UnaryReply], None]) -> None:
        """Calls `accept` with each request and its reply. What it raises fails only that one."""
        for request in requests:
            reply = UnaryReply(request, self.loop)
            try:
                accept(request, reply)
            except Exception as error:
                reply.refuse(error)

    def finalize(self) -> None:
        self.loop.close()
        super().finalize()

    def _is_loaded(self) -> bool:
        try:
            return bool(pb_utils.is_model_ready(self.name))
        except pb_utils.TritonModelException:  # the whole server is stopping
            return False
