"""Reads tokenizers as transformers 5 does, also under 4.55, which optimum-habana pins."""

import json
from pathlib import Path
from typing import Any

import transformers

IS_TRANSFORMERS_4 = transformers.__version__.startswith("4.")
UPGRADE_ADVICE = f"upgrade transformers from {transformers.__version__}"


def load_tokenizer(copies: Path, config: Any) -> Any:
    """Loads a tokenizer from copies of its files, which it may rewrite."""
    path = copies / "tokenizer_config.json"
    values = json.loads(path.read_bytes()) if IS_TRANSFORMERS_4 and path.exists() else {}
    if values.get("backend") == "tokenizers":
        # Version 5 saved it, with all its rules in tokenizer.json. 4.55's classes would add theirs.
        values["tokenizer_class"] = "PreTrainedTokenizerFast"
        if isinstance(values.get("extra_special_tokens"), list):
            values["additional_special_tokens"] = values.pop("extra_special_tokens")
        path.write_text(json.dumps(values))
    return transformers.AutoTokenizer.from_pretrained(
        copies, config=config, trust_remote_code=False
    )


def special_tokens(tokenizer: Any) -> dict[str, str]:
    """Gives the special tokens that have a name. Version 4.55 also lists the others."""
    return {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)}
