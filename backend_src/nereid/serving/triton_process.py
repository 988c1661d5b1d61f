"""Triton and its stubs, as a part of `nereid serve`."""

import glob
import itertools
import os
import shutil
import socket
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
import psutil
from tritonclient.grpc import service_pb2 as messages
from tritonclient.grpc import service_pb2_grpc

from nereid.cgroups import one_for_every
from nereid.logs import LogWriter, stderr_writer
from nereid.serving.janitor import Janitor
from nereid.serving.key_masking import hide_from_ps
from nereid.serving.log_relay import LogRelay
from nereid.serving.readiness import SENTINEL, ModelRepository
from nereid.serving.supervised_process import SupervisedProcess
from nereid.serving.triton_flags import TritonFlags
from nereid.serving.triton_noise import noise_filter
from nereid.serving.tritonserver import tritonserver_command
from nereid.serving.variables import (
    CHUNK_ORDER_VARIABLE,
    HEARTBEATS_VARIABLE,
    OWNER_VARIABLE,
    RESTARTS_VARIABLE,
)
from nereid.serving.weights_record import WeightsRecord
from nereid.settings import Settings
from nereid_client.connection import Tls, open_channel

ASK_SECONDS = 1
# Triton listens once its models have loaded, so this many failed calls are not a slow start.
MAX_REFUSALS = 100
# For each response Triton makes and frees a few small objects for every output that is declared.
MALLOC_TUNING = "glibc.malloc.tcache_count=128:glibc.malloc.mxfast=0"


class TritonProcess(SupervisedProcess):
    name = "tritonserver"

    def __init__(self, settings: Settings, flags: TritonFlags, folder: Path) -> None:
        super().__init__(settings)
        self._flags, self._folder = flags, folder / "triton"
        self.heartbeats = self._folder / "heartbeats"
        self._executable, self._environment = tritonserver_command()
        self._environment |= settings.as_environment()
        self._environment.setdefault("GLIBC_TUNABLES", MALLOC_TUNING)
        self._environment[OWNER_VARIABLE] = str(os.getpid())
        self._environment[HEARTBEATS_VARIABLE] = str(self.heartbeats)
        self._postprocessors = settings.postprocessing_instances or one_for_every(4, most=3)
        if self._postprocessors > 1:
            self._environment[CHUNK_ORDER_VARIABLE] = str(self._folder / "chunk_order")
        if settings.api_key:
            self._environment.pop("AIP_MODE", None)  # it would open the Vertex AI port
        self._shm_prefix = f"nereid_{uuid.uuid4().hex}_"
        self._starts = itertools.count()
        self._connect()  # now, so that a bad certificate is found before the model loads
        # Triton's own code writes its log from the threads that serve.
        is_noise = noise_filter(flags.is_verbose)
        self._relays = LogRelay(LogWriter(1), is_noise), LogRelay(stderr_writer(), is_noise)
        self.stdout, self.stderr = (relay.descriptor for relay in self._relays)
        record = WeightsRecord(os.getpid())
        files = [glob.escape(str(path)) for path in (folder, record.path, record.lora_path)]
        self._janitor = Janitor([f"/dev/shm/{self._shm_prefix}*", *files])

    def command(self) -> tuple[list[str], dict[str, str]]:
        self._channel.close()
        self._connect()
        shutil.rmtree(self._folder, ignore_errors=True)
        self.heartbeats.mkdir(parents=True)
        self._repository = ModelRepository(self._folder / "model_repository", self._postprocessors)
        self._key_to_hide = self.settings.api_key
        command = [*self._executable, f"--model-repository={self._repository.path}"]
        shm = f"--backend-config=python,shm-region-prefix-name={self._shm_prefix}"
        restarts = {RESTARTS_VARIABLE: str(next(self._starts))}
        return [*command, *self._flags.all, shm], self._environment | restarts

    def responds(self) -> bool:
        """Asks if Triton is live. During a start it also notes calls that fail at an open port."""
        try:
            request, timeout = messages.ServerLiveRequest(), self.settings.stall_seconds
            # One thread serves all streams. It can hang alone, so an empty stream tests it.
            list(self._stub.ModelStreamInfer(iter(()), timeout, self._flags.metadata))
            return bool(self._stub.ServerLive(request, timeout, self._flags.metadata).live)
        except grpc.RpcError as error:
            host, _, port = self._address.rpartition(":")
            if not self.is_up:
                with suppress(OSError, ValueError):
                    socket.create_connection((host.strip("[]"), int(port)), ASK_SECONDS).close()
                    self._refusals.append(str(error.details()))
        except ValueError:  # the channel was closed for a restart
            pass
        return False

    def check(self) -> str | None:
        assert self.process
        # Triton takes a key only as a flag. It has read its flags once it has a stub, or answers.
        if self._key_to_hide and (self.is_up or self.stubs()):
            hide_from_ps(self.process.pid, self._key_to_hide)
            self._key_to_hide = None
        if not self.is_up and len(self._refusals) > MAX_REFUSALS:
            return (
                f"cannot call tritonserver at {self._address} ({self._refusals[-1]}). With mutual "
                "TLS, give --triton-cert and --triton-cert-key"
            )
        return None

    def stubs(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children() if self.process else []
        return []

    def is_ready(self) -> bool:
        answer = self._ask(self._stub.ServerReady, messages.ServerReadyRequest())
        return bool(answer and answer.ready)

    def set_ready(self, is_ready: bool) -> None:
        """Sets Triton's readiness. Call it repeatedly: Triton may act late on an earlier state."""
        if not self.is_up or self._flags.has_fixed_models:
            return
        request = messages.ModelReadyRequest(name=SENTINEL, version=str(self._repository.version))
        loaded = not is_ready and self._ask(self._stub.ModelReady, request)
        changed = self._repository.set_ready(
            is_ready, version_is_loaded=bool(loaded and loaded.ready)
        )
        if changed and self._flags.loads_on_request:
            request = messages.RepositoryModelLoadRequest(model_name=SENTINEL)
            self._ask(self._stub.RepositoryModelLoad, request, wait_for_ready=True)

    def stop(self, grace_seconds: float = 0) -> None:
        super().stop(grace_seconds)
        self._janitor.watch(None)
        for region in Path("/dev/shm").glob(self._shm_prefix + "*"):
            region.unlink(missing_ok=True)

    def close(self) -> None:
        """Call after the last `stop`."""
        self._janitor.close()
        for relay in self._relays:
            relay.close()

    def _start(self) -> None:
        super()._start()
        assert self.process
        self._janitor.watch(self.process.pid)

    def _ask(self, call: Any, request: Any, **options: bool) -> Any:
        with suppress(grpc.RpcError):
            return call(request, ASK_SECONDS, self._flags.metadata, **options)
        return None

    def _connect(self) -> None:
        # Clients trust a copy, since the file may be renewed while Triton serves the old one.
        self.certificate, copy = self._flags.certificate(), self._folder.with_suffix(".pem")
        copy.write_bytes(self.certificate)
        self.client_settings = reach = self._flags.client_settings(copy)
        self._address = reach.triton_address
        self._refusals: list[str] = []
        tls = reach.triton_ca, reach.triton_name, reach.triton_cert, reach.triton_cert_key
        self._channel = open_channel(grpc, self._address, None, Tls(*tls) if any(tls) else None)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)
