"""Starts real servers, and talks to them."""

import asyncio
import json
import os
import queue
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc as triton
from tritonclient.utils import triton_to_np_dtype

from nereid_client import AsyncClient

ROOT = Path(__file__).parents[2]
NEREID = Path(sys.executable).with_name("nereid")
# Unless a test asks for more, its server has the same processes on any machine.
ONE_OF_EACH = {"NEREID_GATEWAY_WORKERS": "1", "NEREID_POSTPROCESSING_INSTANCES": "1"}
LOOPBACK = [f"--{name}-address=127.0.0.1" for name in ("http", "grpc", "metrics")]
ENDLESS = {"ignore_eos": True, "max_tokens": 30000}


def clean_environment(**variables):
    others = {k: v for k, v in os.environ.items() if not k.startswith("NEREID_")}
    return others | ONE_OF_EACH | variables


def free_ports(count=3):
    """Each of pytest's workers has its own, since a server takes a while to bind them."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))
    own, ports = int(os.environ.get("PYTEST_XDIST_WORKER", "0").removeprefix("gw")), []
    with ExitStack() as held:
        while len(ports) < count:
            port = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            if port // 2 % workers == own:  # Linux offers odd ones
                ports.append(port)
    return ports


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true in time"
        time.sleep(0.05)
    return result


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    def __init__(self, folder, command, variables):
        self.http_port, self.grpc_port, self.metrics_port, api_port = free_ports(4)
        self.url = f"127.0.0.1:{self.grpc_port}"
        self._log = folder / "server.log"
        self._mark = str(folder)
        ports = [f"--{n}-port={getattr(self, n + '_port')}" for n in ("http", "grpc", "metrics")]
        command = [*map(str, command)]
        if "serve" in command:
            self.api_port, self.api_url = api_port, f"http://127.0.0.1:{api_port}"
            ports.append(f"--api-port={api_port}")
        end = command.index("--") if "--" in command else len(command)  # Triton's flags follow
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command[:end], *ports, *command[end:]],
                stdout=log,
                stderr=log,
                cwd=folder,
                env=clean_environment(TEST_SERVER=self._mark, **variables),
                start_new_session=True,
            )

    @property
    def log(self):
        return self._log.read_text()

    def processes(self, named=""):
        """All that this server started, orphans too: they inherit its mark."""
        return [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get("TEST_SERVER") == self._mark
            and named in " ".join(process.info["cmdline"] or [])
        ]

    def engines(self):
        return self.processes("engine_process")

    def triton_flag(self, name):
        (triton,) = self.processes("bin/tritonserver")
        return next(flag for flag in triton.cmdline() if name in flag).rpartition("=")[2]

    def shared_memory(self):
        return list(Path("/dev/shm").glob(self.triton_flag("shm-region-prefix-name") + "*"))

    def private_folder(self):
        return Path(self.triton_flag("--model-repository")).parents[1]

    def http(self, path, body=None, port=None):
        data = None if body is None else json.dumps(body).encode()
        url = f"http://127.0.0.1:{port or self.http_port}{path}"
        request = urllib.request.Request(url, data, {"content-type": "application/json"})
        return urllib.request.urlopen(request, timeout=60)

    def is_ready(self):
        assert self.process.poll() is None, self.log
        # Triton opens the port for metrics last.
        with suppress(OSError), self.http("/v2/health/ready"):
            socket.create_connection(("127.0.0.1", self.metrics_port), 60).close()
            return True
        return False

    def is_supervised(self):
        """Triton answers a moment before `nereid serve` knows, and would restart or drain it."""
        can_tell = "serve" in self.process.args and self._log.is_file()
        return not can_tell or "nereid: ready: " in self.log

    def metric(self, name):
        line = rf"^nereid_{re.escape(name)} (\S+)"
        with self.http("/metrics", port=self.metrics_port) as page:
            return float(re.search(line, page.read().decode(), re.M)[1])

    def wait_until_idle(self):
        gauges = ("requests_running", "requests_waiting", "kv_pages_used")
        wait_until(lambda: not any(map(self.metric, gauges)), 10)

    def stop(self):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(30)
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def running(folder, command, **variables):
    server = Server(folder, command, variables)
    try:
        wait_until(server.is_ready, 200)
        wait_until(server.is_supervised, 60)
        yield server
    finally:
        server.stop()


def serving(folder, model, *flags, **variables):
    return running(folder, [NEREID, "serve", "--model", model, *flags], **variables)


@contextmanager
def gateway_for(server, nereid=(NEREID,)):
    """Runs `nereid gateway` before a plain Triton. Gives a function that posts JSON to it."""
    (port,) = free_ports(1)
    command = [*nereid, "gateway", "--triton", server.url, f"--api-port={port}"]
    process = subprocess.Popen(command, env=clean_environment())

    def is_healthy():
        assert process.poll() is None
        with suppress(OSError), server.http("/health", port=port):
            return True

    def post(path, body):
        try:
            reply = server.http(path, body, port)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            return reply.status, json.load(reply)

    try:
        wait_until(is_healthy, 60)
        yield post
    finally:
        process.kill()
        process.wait()


class RawStream:
    """One gRPC stream, used as tritonclient's own examples use it."""

    def __init__(self, server):
        self.client = triton.InferenceServerClient(server.url)
        self._replies = queue.SimpleQueue()
        self.client.start_stream(lambda result, error: self._replies.put(error or result))

    def send(self, model, values, **request):
        types = {i.name: i.datatype for i in self.client.get_model_metadata(model).inputs}
        inputs = []
        for name, value in values.items():
            row = value if isinstance(value, list) else [value]
            array = np.array([row], triton_to_np_dtype(types[name]))
            inputs.append(
                triton.InferInput(name, array.shape, types[name]).set_data_from_numpy(array)
            )
        self.client.async_stream_infer(model, inputs, **request)

    def responses(self):
        """Those of the next request, as dicts of arrays."""
        while True:
            reply = self._replies.get(timeout=120)
            if isinstance(reply, Exception):
                raise reply
            response = reply.get_response()
            yield {output.name: reply.as_numpy(output.name) for output in response.outputs}
            if response.parameters["triton_final_response"].bool_param:
                return

    def ask(self, model, values, **request):
        self.send(model, values, **request)
        return list(self.responses())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.stop_stream(cancel_requests=True)
        self.client.close()


def token_ids_together(url, cases):
    """Streams all the cases at once."""

    async def stream(client, prompt, limit):
        return [i async for part in client.stream(prompt, max_tokens=limit) for i in part.token_ids]

    async def stream_all():
        async with AsyncClient(url) as client:
            return await asyncio.gather(*(stream(client, *case[:2]) for case in cases))

    return asyncio.run(stream_all())
