"""What the commands do before they have a server."""

import re
import subprocess
import sys

import pytest

from nereid import LLM
from nereid.cli.main import main, make_parser
from nereid.errors import InvalidRequest, StartupError
from nereid.serving.update_folder import UpdateFolder
from nereid.settings import Settings
from support.server import ROOT


@pytest.fixture
def failure(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["nereid", *words])
        assert main() == 1
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return run


def test_the_gateway_has_a_flag_for_each_setting_that_it_reads():
    source = "".join(x.read_text() for x in (ROOT / "backend_src/nereid/gateway").rglob("*.py"))
    read = set(re.findall(r"settings\.(\w+)", source)) & set(Settings.__struct_fields__)
    assert "api_port" in read
    assert read - set(vars(make_parser().parse_args(["gateway"]))) == set()


def test_the_gateway_hides_its_key_from_ps():
    code = (
        "import nereid.gateway.server as server; from nereid.cli.main import main;"
        "server.serve = lambda given: print(given.api_key, open('/proc/self/cmdline').read());"
        "main()"
    )
    command = [sys.executable, "-c", code, "gateway", "--api-key", "sesame"]
    key, shown = subprocess.check_output(command, text=True, timeout=60).split(" ", 1)
    assert key == "sesame"
    assert shown.endswith("--api-key\0******\0\n")


def test_a_bad_image_host_is_refused_before_the_model_loads(monkeypatch, failure):
    monkeypatch.setattr("nereid.serving.supervisor.serve", lambda *_: pytest.fail("it started"))
    line = failure("serve", "--allowed-media-domains", "example.com", "org/model")
    assert "expected HOST or HOST:PORT, not 'org/model'" in line


def test_an_empty_host_is_refused_since_it_would_mean_every_address():
    with pytest.raises(StartupError, match=r"host: expected an address, such as 127\.0\.0\.1"):
        Settings(host="")


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch, failure):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr("os.execve", lambda *_: pytest.fail("it started"))
    assert "set XDG_CACHE_HOME" in failure("tritonserver")


@pytest.mark.parametrize("words", [("serve", "--config"), ("generate", "Hi", "--image")])
def test_a_tilde_that_names_no_user_is_part_of_the_files_name(failure, words):
    assert "cannot read ~no such user: No such file" in failure(*words, "~no such user")


@pytest.mark.parametrize("setting", ["model", "chat_template", "rules"])
@pytest.mark.parametrize("name", ["~no such user", "~no such user.gguf"])
def test_so_it_is_for_the_models_files(tiny, setting, name):
    with pytest.raises(StartupError, match=r"No such file|is not a folder|is missing"):
        LLM(**{"model": str(tiny[0]), "kv_cache_tokens": 64, setting: name})


def test_an_update_folder_may_begin_with_such_a_tilde_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = UpdateFolder("~no such user")
    with pytest.raises(InvalidRequest, match="--update-dir is not a folder"):
        folder.find("new")
    (tmp_path / "~no such user" / "new").mkdir(parents=True)
    assert folder.find("new").path == str(tmp_path.resolve() / "~no such user" / "new")
