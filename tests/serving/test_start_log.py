import inspect
import logging
import os
import shlex

import huggingface_hub
import pytest

from nereid import progress
from nereid.logs import LogWriter
from nereid.model import hub
from nereid.serving import triton_noise
from nereid.serving.banner import banner
from nereid.serving.log_relay import LogRelay
from nereid.serving.triton_flags import TritonFlags
from nereid.settings import Settings

NO_GPU = b'E1229 22:14:20.6 12 server.cc:241] "CudaDriverHelper has not been initialized."\n'
REAL = b"E1229 22:14:57.3 12 model_lifecycle.cc:642] \"failed to load 'generator' version 1\"\n"


@pytest.mark.parametrize(
    ("flags", "has_gpu", "shown"),
    [
        ([], False, REAL),
        ([], True, NO_GPU + REAL),
        (["--log-verbose=1"], False, NO_GPU + REAL),
        (["--log-info", "true"], False, NO_GPU + REAL),
    ],
)
def test_only_harmless_lines_are_left_out(tmp_path, monkeypatch, flags, has_gpu, shown):
    monkeypatch.setattr(triton_noise, "_DRIVER_FILES", [tmp_path] * has_gpu)
    is_noise = triton_noise.noise_filter(TritonFlags(Settings(), flags).is_verbose)
    source, sink = os.pipe()
    relay = LogRelay(LogWriter(sink), is_noise)
    os.write(relay.descriptor, NO_GPU + REAL + b"last\n")
    with os.fdopen(source, "rb") as log:
        assert b"".join(iter(log.readline, b"last\n")) == shown
    relay.close()
    os.close(sink)


def test_a_log_file_gets_lines_and_no_bar(capsys, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    with progress.Progress(desc="Loading", total=4) as bar:
        bar.update(1)
        bar.refresh()
        assert caplog.messages == []
        monkeypatch.setattr(progress, "LINE_EVERY_SECONDS", 0)
        bar.refresh()
    assert [line.split()[:3] for line in caplog.messages] == [["Loading:", "25%", "1/4"]]
    assert capsys.readouterr().err == ""


def test_the_command_to_try_reaches_the_server_and_hides_the_key():
    lines = banner(Settings(host="::", api_key="secret", api_cert="c.pem", triton_ca="ca.pem"))
    (command,) = [shlex.split(line)[1:] for line in lines if "try:" in line]
    assert command[:2] == ["curl", "https://[::1]:9000/v1/completions"]
    assert "Authorization: Bearer $NEREID_API_KEY" in command
    assert "secret" not in "".join(lines)


def test_a_download_is_reported_once(caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(progress, "LINE_EVERY_SECONDS", 0)
    for title in ("Downloading bytes", "Reconstructing (incomplete total...)"):
        assert title in inspect.getsource(huggingface_hub.snapshot_download)
        with hub.DownloadProgress(desc=title, total=4) as bar:
            bar.refresh()
    assert [line.split(":")[0] for line in caplog.messages] == ["Downloading bytes"]
