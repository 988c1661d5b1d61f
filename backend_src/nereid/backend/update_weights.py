"""`update_weights`: swaps in a checkpoint from `--update-dir`, and answers with the new version.

Given a `lora_name`, it loads an adapter from `--lora-dir` instead, or unloads one.
"""

import os
from pathlib import Path
from typing import Any

from nereid.backend import tensors
from nereid.backend.async_model import AsyncTritonModel
from nereid.backend.inputs import RequestInputs
from nereid.backend.responses import FINAL, error_response
from nereid.backend.unary_reply import UnaryReply
from nereid.engine.lora.adapter import LoraAdapter
from nereid.errors import InvalidRequest
from nereid.serving import protocol
from nereid.serving.update_folder import UpdateFolder
from nereid.settings import variable_for

OFF = "live updates are off; start the server with --update-dir or NEREID_UPDATE_DIR"
LORA_OFF = "loading adapters is off; start the server with --lora-dir or NEREID_LORA_DIR"


class UpdateWeights(AsyncTritonModel):
    """Without either folder it attaches to no engine, so it neither starts nor keeps one."""

    uses_tokenizer = False

    def initialize(self, args: dict[str, str]) -> None:
        updates, loras = (os.getenv(variable_for(name)) for name in ("update_dir", "lora_dir"))
        self._updates = UpdateFolder(updates) if updates else None
        self._loras = UpdateFolder(loras, "--lora-dir", "lora_path") if loras else None
        self._is_on = bool(updates or loras)
        if self._is_on:
            super().initialize(args)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            is_lora = any(tensor.name() == tensors.LORA_NAME.name for tensor in request.inputs())
            if folder := self._loras if is_lora else self._updates:
                self._update(request, folder)
            else:
                refusal = error_response(InvalidRequest.code, LORA_OFF if is_lora else OFF)
                request.get_response_sender().send(refusal, FINAL)

    def is_ready(self) -> bool:
        return not self._is_on or super().is_ready()

    def finalize(self) -> None:
        if self._is_on:
            super().finalize()

    def _update(self, request: Any, folder: UpdateFolder) -> None:
        reply = UnaryReply(request, self.loop, folder.redact_path)
        read = _lora_change if folder is self._loras else _weights_update
        try:
            update = read(RequestInputs(request, self.settings.max_prompt_bytes), folder)
        except Exception as error:
            reply.refuse(error)
        else:
            reply.submit([update], lambda done: {"weights_version": [[done[0].weights_version]]})


def _weights_update(inputs: RequestInputs, folder: UpdateFolder) -> protocol.Request:
    return protocol.Update(protocol.new_id(), folder.find(inputs.get(tensors.CHECKPOINT) or ""))


def _lora_change(inputs: RequestInputs, folder: UpdateFolder) -> protocol.Request:
    name, path = inputs.get(tensors.LORA_NAME), inputs.get(tensors.LORA_PATH)
    if bool(path) == bool(inputs.get(tensors.UNLOAD)) or inputs.get(tensors.CHECKPOINT):
        raise InvalidRequest("lora_name: send it with either lora_path or unload")
    if not path:
        return protocol.ChangeLora(protocol.new_id(), name)
    adapter = LoraAdapter.of(name, Path(folder.find(folder.relative(path)).path))
    replaces = bool(inputs.get(tensors.LOAD_INPLACE))
    return protocol.ChangeLora(protocol.new_id(), name, adapter, replaces)
