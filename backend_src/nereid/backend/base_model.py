"""The base of the Triton models: it gives each the settings, an engine link and a tokenizer."""

import os
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

from nereid.errors import StartupError
from nereid.logs import log_to_stderr, stderr_writer
from nereid.serving.link import EngineLink
from nereid.serving.variables import OWNER_VARIABLE
from nereid.settings import Settings
from nereid.text.tokenizer import Tokenizer


class BaseTritonModel:
    uses_tokenizer = True

    def initialize(self, args: dict[str, str]) -> None:
        log_to_stderr()
        self.name, self.config_json = args["model_name"], args["model_config"]
        try:
            if np.lib.NumpyVersion(np.__version__) >= "2.0.0":
                raise StartupError("with NumPy 2 Triton sends empty tensors; install numpy<2")
            self.settings = Settings.from_environment()
            # A stub's parent is its tritonserver.
            self.link = self.attach(int(os.getenv(OWNER_VARIABLE) or os.getppid()))
        except StartupError as error:
            raise pb_utils.TritonModelException(str(error)) from None
        self.settings = self.link.settings
        if self.uses_tokenizer:
            self.tokenizer = Tokenizer(self.link.tokenizer_data)
        self.prepare()

    def attach(self, owner_pid: int) -> EngineLink:
        return EngineLink(self.settings, owner_pid)

    def prepare(self) -> None:
        """A subclass's own start-up, which runs once the engine is attached."""

    def execute(self, requests: list[Any]) -> list[Any] | None:
        raise NotImplementedError

    def is_ready(self) -> bool:
        """Whether the engine takes requests. Triton calls this from release 26.03 on."""
        return self.link.is_serving

    def finalize(self) -> None:
        self.link.close()
        stderr_writer().flush()
