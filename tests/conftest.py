import pytest
import torch
import transformers
from huggingface_hub import constants
from hypothesis import settings

from nereid.ops import cpu
from support.kernels import INSTRUCTION_SETS, build_emulated
from support.models import SMOL, save_tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()


@pytest.fixture(scope="session", autouse=True)
def _own_weight_cache(tmp_path_factory):
    """The models' cache stays where it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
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
def emulated_kernels(tmp_path_factory):
    return build_emulated(tmp_path_factory.mktemp("kernels"))


@pytest.fixture(params=INSTRUCTION_SETS)
def kernels(request, monkeypatch):
    """Each instruction set: natively if the processor has it, and AVX-512 emulated if not."""
    name, usable = request.param, cpu.instruction_sets()
    assert usable, "the CPU kernels were not built"
    if name == "avx512bf16" and name not in usable and "avx2" in usable:
        monkeypatch.setattr(cpu.ops, "_kernels", request.getfixturevalue("emulated_kernels"))
    elif name not in usable:
        pytest.skip(f"this processor has no {name}")
    return name
