"""A checkpoint in Hugging Face's layout, on disk or on the hub."""

import codecs
import glob
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from nereid.errors import StartupError
from nereid.model.compat import UPGRADE_ADVICE, load_tokenizer, special_tokens
from nereid.model.families import FAMILIES
from nereid.model.families.configs import make_config
from nereid.model.files import list_file_tensors, read_json
from nereid.model.hub import fetch
from nereid.model.quantized.scheme import Scheme, take_scheme
from nereid.model.weights.stored import StoredTensor
from nereid.text.tokenizer import TokenizerData

NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
DESCRIPTION_FILES = ["*.json", "*.jinja", NAMED_TEMPLATES, "merges.txt", "tokenizer.model"]
TOKENIZER_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json"]
# In order of preference. Either may be in shards, which `<name>.index.json` lists.
WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]


class Folder:
    """A model's folder. From the hub, its weights are downloaded only when they are asked for."""

    def __init__(self, name: str, revision: str | None = None, trusts_code: bool = False) -> None:
        self._name, self._revision, self.trusts_code = name, revision, trusts_code
        self.path = fetch(name, revision, DESCRIPTION_FILES + ["*.py"] * trusts_code)

    def download(self, *patterns: str) -> list[Path]:
        folder = fetch(self._name, self._revision, ["config.json", *patterns])
        return sorted(chain.from_iterable(map(folder.glob, patterns)))

    @cached_property
    def tensors(self) -> list[StoredTensor]:
        for name in WEIGHT_FILES:
            if self.download(name):
                return list_file_tensors(self.path / name)
            if (index := self.path / f"{name}.index.json").exists():
                places = _weight_map(index)
                self.download(*map(glob.escape, set(places.values())))
                return _sharded_tensors(index, places)
        # AutoGPTQ names its one file by the scheme.
        if len(found := self.download("gptq_model-*.safetensors")) == 1:
            return list_file_tensors(found[0])
        raise StartupError(f"it has no {' or '.join(WEIGHT_FILES)}, nor an index of their shards")

    def read_config(self) -> Any:
        values = read_json(self.path / "config.json")
        kind, has_code = values.pop("model_type", None), "AutoConfig" in values.get("auto_map", {})
        if scheme := take_scheme(values, self.path):
            if scheme.packing == "mxfp4" and kind not in FAMILIES:
                raise StartupError(f"the quant_method 'mxfp4' is not supported for a {kind} model")
            # transformers too computes an MXFP4 model in bfloat16, if config.json gives no dtype.
            holders = values, values.get("text_config") or {}
            if not any(each.get("dtype") or each.get("torch_dtype") for each in holders):
                values["dtype"] = "bfloat16"
        if kind not in FAMILIES and has_code and self.trusts_code:
            with self._clean_copy() as clean:
                config = transformers.AutoConfig.from_pretrained(clean, trust_remote_code=True)
            vars(config).pop("quantization_config", None)
            config.name_or_path = self.path  # where the model's code will be looked for
            return config
        if kind not in transformers.CONFIG_MAPPING:
            lack = f"transformers lacks the architecture {kind!r} in config.json"
            if has_code and kind not in FAMILIES:
                raise StartupError(f"{lack}; its own code runs only with --trust-remote-code")
            raise StartupError(f"{lack}; if it is a new one, {UPGRADE_ADVICE}")
        values.pop("auto_map", None)
        try:
            return make_config(kind, values)
        except StartupError:
            raise
        except Exception as cause:
            raise StartupError(f"config.json is not valid: {cause}") from cause

    def read_tokenizer(self, config: Any, context_length: int) -> TokenizerData | None:
        if not any((self.path / name).exists() for name in TOKENIZER_FILES):
            return None
        with self._clean_copy() as clean:
            try:
                if self.trusts_code:
                    tokenizer = transformers.AutoTokenizer.from_pretrained(
                        clean, config=config, trust_remote_code=True
                    )
                else:
                    tokenizer = load_tokenizer(clean, config)
            except Exception as cause:
                for path in sorted(clean.glob("*.json")):
                    read_json(path)  # names a damaged one, as transformers does not
                raise StartupError(f"its tokenizer's files cannot be read: {cause}") from cause
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise StartupError("its tokenizer is written in Python; give it a tokenizer.json")
        templates = tokenizer.chat_template or None
        named = templates if isinstance(templates, dict) else {}
        return TokenizerData(
            definition=tokenizer.backend_tokenizer.to_str(),
            chat_template=named.get("default") if named else templates,
            special_tokens=special_tokens(tokenizer),
            context_length=context_length,
            named_templates=named,
        )

    @contextmanager
    def _clean_copy(self) -> Iterator[Path]:
        """Copies the small files without BOMs, which break JSON and would leak into prompts."""
        with TemporaryDirectory() as clean:
            for path in chain.from_iterable(map(self.path.glob, [*DESCRIPTION_FILES, "*.py"])):
                copy = Path(clean, path.relative_to(self.path))
                copy.parent.mkdir(exist_ok=True)
                copy.write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            yield Path(clean)


def scheme_in(folder: Path) -> Scheme | None:
    """Reads from the folder's config.json how it is quantized."""
    return take_scheme(read_json(folder / "config.json"), folder)


def _weight_map(index: Path) -> dict[str, str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict):
        raise StartupError(f"{index.name} has no weight_map")
    for name in places.values():
        if not (isinstance(name, str) and name and Path(name).name == name):
            raise StartupError(f"{index.name} names {name}, which is not in its folder")
    return places


def _sharded_tensors(index: Path, places: dict[str, str]) -> list[StoredTensor]:
    found = []
    for name in sorted(set(places.values())):
        if not (index.parent / name).is_file():
            raise StartupError(f"{index.name} names {name}, which is not in its folder")
        own = list_file_tensors(index.parent / name)
        held, listed = {each.key for each in own}, {k for k, v in places.items() if v == name}
        for key in sorted(listed - held):
            raise StartupError(f"{name} lacks {key}, which {index.name} puts there")
        for key in sorted(held - listed):
            raise StartupError(f"{name} holds {key}, which {index.name} does not put there")
        found += own
    return found
