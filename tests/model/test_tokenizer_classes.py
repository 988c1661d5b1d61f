"""tokenizer.json decides, even if tokenizer_config.json names an unsuitable class."""

import json

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from nereid.model.checkpoint import open_checkpoint
from nereid.text.tokenizer import Tokenizer
from support.models import save_tiny

TEXT = "Hello there, world.\n  A second  line, with a café."


def byte_level_tokenizer():
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=280,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    return tokenizer


@pytest.mark.parametrize("named_class", ["LlamaTokenizerFast", "LlamaTokenizer"])
def test_a_byte_level_tokenizer_that_names_llamas_class_keeps_its_spaces(tmp_path, named_class):
    """As DeepSeek-R1-Distill-Llama's. pyproject.toml excludes the transformers that drop them."""
    save_tiny(tmp_path)
    expected = byte_level_tokenizer()
    expected.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": named_class, "legacy": True, "add_bos_token": False}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": None}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))

    tokenizer = Tokenizer(open_checkpoint(str(tmp_path)).tokenizer)

    ids = expected.encode(TEXT).ids
    assert tokenizer.encode(TEXT) == ids
    assert tokenizer.decode(ids) == TEXT
    assert b"".join(map(tokenizer.token_bytes, ids)) == TEXT.encode()
