from contextlib import ExitStack, closing
from functools import cache

import pytest
import torch
import transformers
from huggingface_hub import constants
from hypothesis import settings

from nereid import llm
from nereid.declared import build
from nereid.ops import cpu
from nereid.settings import Settings
from support.kernels import (
    INSTRUCTION_SETS,
    X86_SETS,
    build_emulated,
    build_for_arm,
    build_sanitized,
    has_arm_tools,
    load,
    source_of,
)
from support.loras import save_two_loras
from support.models import SMOL, save_tiny
from support.remote_kernels import RemoteKernels

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()


def pytest_addoption(parser):
    parser.addoption("--best-kernels", choices=X86_SETS, help="emulate this set as auto's choice")
    parser.addoption("--sanitize", action="store_true", help="test ops under AddressSanitizer")


def pytest_configure(config):
    config.addinivalue_line("markers", "kernels(names): the sets that `kernels` takes in this test")
    config.addinivalue_line("markers", "long: a slow test, which `make test-long` runs")
    config.addinivalue_line("markers", "alone: holds a server to seconds, so runs beside no other")


@pytest.hookimpl(tryfirst=True)  # before `-m` and xdist read the marks
def pytest_collection_modifyitems(items):
    emulated = set(INSTRUCTION_SETS) - set(cpu.instruction_sets())
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("kernels") in emulated:
            item.add_marker(pytest.mark.long)
        # Tests that share a server or a file's fixtures run in one process, which makes them once.
        file = f"{item.path.parent.name}/{item.path.stem}"
        group = "smol_server" if "smol_server" in item.fixturenames else file
        item.add_marker(pytest.mark.xdist_group(group))


def pytest_generate_tests(metafunc):
    """Unless a test names its sets, it gets this processor's best and one of each arithmetic."""
    if "kernels" not in metafunc.fixturenames or any(
        "kernels" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")
    ):
        return
    mark = metafunc.definition.get_closest_marker("kernels")
    names = (
        mark.args[0] if mark else [*cpu.instruction_sets()[:1], "avx512bf16", "avx2", "portable"]
    )
    if best := metafunc.config.getoption("best_kernels"):
        names = [best]
    metafunc.parametrize("kernels", list(dict.fromkeys(names)), indirect=True)


@pytest.fixture(scope="session", autouse=True)
def _own_weight_cache(tmp_path_factory):
    """The models' cache stays where it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _kernels_are_never_replaced():
    """A wrong kernel would otherwise pass its tests, since plain torch would answer for it."""

    def unchecked_unless_asked(kind, values, *rest):
        return build(kind, {"check_kernels": False} | values if kind is Settings else values, *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NEREID_CHECK_KERNELS", "false")
        patch.setattr(llm, "build", unchecked_unless_asked)  # `LLM` reads no variables
        yield


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def smol_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def smol():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Llama's folder, and transformers' model of it."""
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_tiny(folder)


@pytest.fixture(scope="session")
def adapters(tiny, tmp_path_factory):
    """The folder of two LoRA adapters of `tiny`, and the merged models by name."""
    folder = tmp_path_factory.mktemp("loras")
    return folder, save_two_loras(folder, tiny[1])


@pytest.fixture(scope="session")
def emulated_library(pytestconfig):
    """Builds a set's source file with its instructions emulated, unless an earlier run has."""
    return cache(lambda source: build_emulated(source, pytestconfig.cache.mkdir("kernels")))


@pytest.fixture(scope="session")
def remote_kernels(tmp_path_factory):
    """Starts a set's kernels in a process, once: NEON under QEMU, the others under a sanitizer."""
    with ExitStack() as servers:

        @cache
        def start(source):
            folder, is_arm = tmp_path_factory.mktemp("kernels"), source == source_of("neon")
            command = build_for_arm(folder) if is_arm else build_sanitized(source, folder)
            return servers.enter_context(closing(RemoteKernels(command)))

        yield start


@pytest.fixture(scope="session", autouse=True)
def _best_kernels(request, emulated_library):
    name = request.config.getoption("best_kernels")
    with pytest.MonkeyPatch.context() as patch:
        if name:
            module = load(emulated_library(source_of(name)))
            patch.setattr(module, "instruction_sets", lambda: [name])
            patch.setattr(cpu.ops, "_kernels", module)
        yield


@pytest.fixture
def kernels(request, monkeypatch, emulated_library, remote_kernels):
    """An instruction set: natively if the processor has it, and emulated if not."""
    name, usable = request.param, cpu.instruction_sets()
    assert usable, "the CPU kernels were not built"
    if request.config.getoption("sanitize") and name in X86_SETS:
        remote_kernels(source_of(name)).install(monkeypatch)
    elif name in usable:
        pass
    elif name in X86_SETS and "avx2" in usable:
        monkeypatch.setattr(cpu.ops, "_kernels", load(emulated_library(source_of(name))))
    elif name == "neon" and has_arm_tools():
        remote_kernels(source_of(name)).install(monkeypatch)
    else:
        pytest.skip(f"this processor has no {name}, and nothing here emulates it")
    return name
