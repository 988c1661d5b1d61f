"""The tokenizers of GGUF files, against transformers' and `tokenizers`' of the same vocabulary."""

import json
from pathlib import Path

import pytest
import tokenizers
import transformers
from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from nereid import StartupError
from nereid.model.gguf.header import Header
from nereid.model.gguf.vocabulary import read_vocabulary
from nereid.text.tokenizer import Tokenizer
from support.models import PASSAGE

TEXTS = [
    PASSAGE,
    " two  spaces\n\n\tand 1234567 I'M it's camelCase HTTPServer's a/b;\n/c  ",
    "naïve re\u0301sume\u0301 नमस्ते दुनिया 日本語 한국어 🙂 $5+x",
    "",
]
# As OpenAI's tiktoken gives it.
O200K = "|".join(
    [
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())


def read(**keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    data, end_ids = read_vocabulary(Header(Path("m.gguf"), metadata, {}), 10_000)
    return Tokenizer(data), end_ids


def trained(pre_tokenizer, texts, **options):
    """The vocabulary and merges. Merges cross the ends of words, so that a wrong cut shows."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, show_progress=False, **options)
    backend.train_from_iterator(texts, trainer)
    model = json.loads(backend.to_str())["model"]
    return {"vocab": model["vocab"], "merges": [tuple(merge) for merge in model["merges"]]}


def byte_level():
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return trained(as_bytes, TEXTS + TEXTS[1:] * 9, initial_alphabet=BYTES)


def keys_of(backend, user_defined=()):
    """The tokens, their types and the merges, as the converter lists them."""
    ids, added = backend.get_vocab(), backend.get_added_tokens_decoder()
    types = [TokenType.CONTROL if i in added else TokenType.NORMAL for i in range(len(ids))]
    for text in user_defined:
        types[ids[text]] = TokenType.USER_DEFINED
    merges = [" ".join(merge) for merge in json.loads(backend.to_str())["model"]["merges"]]
    return {"tokens": sorted(ids, key=ids.get), "token_type": types, "merges": merges}


def words_of(text, backend):
    return [text[start:end] for _, (start, end) in backend.pre_tokenizer.pre_tokenize_str(text)]


def assert_alike(ours, theirs, marked_text, bos=()):
    if (backend := tokenizers.Tokenizer.from_str(ours.data.definition)).pre_tokenizer:
        assert words_of("".join(TEXTS), backend) == words_of("".join(TEXTS), theirs)
    for text in [*TEXTS, marked_text]:
        ids = theirs.encode(text, add_special_tokens=False).ids
        assert ours.encode(text) == [*bos, *ids]
        assert ours.decode(ids) == theirs.decode(ids)


def test_qwen35_keeps_combining_marks_in_words():
    theirs = transformers.Qwen3_5Tokenizer(**byte_level()).backend_tokenizer
    theirs.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    theirs.add_tokens(["<think>"])
    keys = keys_of(theirs, ["<think>"]) | {"normalizer.nfc": True}
    ours, end_ids = read(model="gpt2", pre="qwen35", **keys)
    assert_alike(ours, theirs, "<|im_start|>assistant\n<think>the<|im_end|>")
    assert set(map(ours.token_name, end_ids)) == {b"<|endoftext|>", b"<|im_end|>"}


def test_gemma4_has_listed_merges_and_its_markers_stay_special():
    markers = ["<|turn>", "<turn|>", "<|channel>", "<|tool_response>"]
    reserved = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    reserved += [f"<0x{byte:02X}>" for byte in range(256)]
    texts = [text.replace(" ", "▁") for text in TEXTS[:2]]
    theirs = transformers.GemmaTokenizer(**trained(None, texts, special_tokens=reserved))
    theirs = theirs.backend_tokenizer
    theirs.add_special_tokens(markers)
    keys = keys_of(theirs, markers[2:]) | {"bos_token_id": 2, "unknown_token_id": 3}
    ours, end_ids = read(model="gemma4", **keys)
    assert_alike(ours, theirs, "<|turn>model\n<|channel> the<turn|>", bos=[2])
    assert set(map(ours.token_name, end_ids)) == {b"<eos>", b"<turn|>", b"<|tool_response>"}


def test_harmony_ends_a_reply_at_return_or_call_and_not_at_a_messages_end():
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(**byte_level(), ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = pre_tokenizers.Split(Regex(O200K), "isolated")
    theirs.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    theirs.decoder = tokenizers.decoders.ByteLevel()
    theirs.add_special_tokens(["<|start|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"])
    ours, end_ids = read(model="gpt2", pre="gpt-4o", **keys_of(theirs))
    assert_alike(ours, theirs, "<|start|>user<|message|>the<|end|>")
    assert set(map(ours.token_name, end_ids)) == {b"<|return|>", b"<|call|>"}


@pytest.mark.parametrize(
    ("pre", "kind"), [("mpt", "GPTNeoXTokenizer"), ("command-r", "CohereTokenizer")]
)
def test_ids_match_transformers(pre, kind):
    theirs = getattr(transformers, kind)(**byte_level()).backend_tokenizer
    ours, _ = read(model="gpt2", pre=pre, **keys_of(theirs))
    assert_alike(ours, theirs, "")


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("falcon", ["Añა", " ", "123", "45", " ", "$!", " 日本", "\n", " it", "'", "s"]),
        (
            "deepseek-coder",
            ["Añ", "ა", " ", *"12345", " $", "!", " ", "日本", "\n", " it", "'", "s"],
        ),
        ("deepseek-llm", ["A", "ñ", "ა", " ", "12345", " $!", " ", "日本", "\n", " it", "'", "s"]),
    ],
)
def test_words_are_cut_in_stages(pre, words):
    ours, _ = read(model="gpt2", pre=pre, tokens=BYTES, merges=[])
    assert words_of("".join(words), tokenizers.Tokenizer.from_str(ours.data.definition)) == words


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_a_repeated_token_encodes_as_its_last_id_and_decodes_from_each(model):
    tokens = ["<unk>", "<|im_end|>", "a", "b", "ab", "ab", "ab", "ab", "<|im_end|>"]
    types = [2, 3, 1, 1, 1, 1, 1, TokenType.UNUSED, 3]
    keys = {"pre": "gpt-2", "merges": ["a b"], "scores": [0.0] * 9, "eos_token_id": 8}
    keys |= {"add_bos_token": False, "add_space_prefix": False}
    ours, end_ids = read(model=model, tokens=tokens, token_type=types, **keys)
    assert ours.encode("aba<|im_end|>") == [6, 2, 8]
    assert ours.decode([4, 1, 5, 6, 8]) == "ababab"
    assert [ours.token_bytes(token) for token in (1, 4, 5)] == [b"", b"ab", b"ab"]
    assert end_ids == {1, 8}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "bert"}, "tokenizer 'bert' is not one of"),
        ({"model": "gemma4", "merges": ["a c"]}, "merge 'a c' needs a token"),
        ({"model": "llama", "scores": [0.0]}, "2 tokens, but scores for 1"),
    ],
)
def test_a_vocabulary_that_cannot_be_built_is_refused_by_name(keys, message):
    with pytest.raises(StartupError, match=message):
        read(tokens=["a", "b"], **keys)
