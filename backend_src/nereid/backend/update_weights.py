"""`update_weights`: swaps in a checkpoint from `--update-dir`, and answers with the new version."""

import os
from typing import Any

from nereid.backend import tensors
from nereid.backend.async_model import AsyncTritonModel
from nereid.backend.inputs import RequestInputs
from nereid.backend.responses import FINAL, error_response
from nereid.backend.unary_reply import UnaryReply
from nereid.errors import InvalidRequest
from nereid.serving import protocol
from nereid.serving.update_folder import UpdateFolder
from nereid.settings import variable_for

OFF = "live updates are off; start the server with --update-dir or NEREID_UPDATE_DIR"


class UpdateWeights(AsyncTritonModel):
    """With updates off it attaches to no engine, and so neither starts one nor keeps one alive."""

    uses_tokenizer = False

    def initialize(self, args: dict[str, str]) -> None:
        path = os.getenv(variable_for("update_dir"))
        self._folder = UpdateFolder(path) if path else None
        if self._folder:
            super().initialize(args)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            if self._folder:
                self._update(request, self._folder)
            else:
                request.get_response_sender().send(error_response(InvalidRequest.code, OFF), FINAL)

    def is_ready(self) -> bool:
        return not self._folder or super().is_ready()

    def finalize(self) -> None:
        if self._folder:
            super().finalize()

    def _update(self, request: Any, folder: UpdateFolder) -> None:
        reply = UnaryReply(request, self.loop, folder.redact_path)
        try:
            name = RequestInputs(request, self.settings.max_prompt_bytes).get(tensors.CHECKPOINT)
            update = protocol.Update(protocol.new_id(), folder.find(name or ""))
        except Exception as error:
            reply.refuse(error)
        else:
            reply.submit([update], lambda done: {"weights_version": [[done[0].weights_version]]})
