"""The kinds of tokenizer that `tokenizer.ggml.model` names, without their added tokens."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gguf import TokenType
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from nereid.errors import StartupError
from nereid.model.gguf.header import MetadataSection
from nereid.model.gguf.pre_tokenizers import PRE_TOKENIZERS


class Pieces(NamedTuple):
    ids: dict[str, int]
    types: list[int]  # by id
    unknown: str | None


class BuiltTokenizer(NamedTuple):
    backend: Tokenizer
    decoding_steps: list[decoders.Decoder]
    adds_bos: bool  # unless the file says otherwise


class TokenizerModel(NamedTuple):
    build: Callable[[MetadataSection, Pieces], BuiltTokenizer]
    default_ids: Mapping[str, int] = {}
    # Special tokens that the converter marks as plain ones, so that llama.cpp prints them.
    printed_specials: tuple[str, ...] = ()


def _byte_level(keys: MetadataSection, pieces: Pieces) -> BuiltTokenizer:
    name = keys.take("pre")
    if name not in PRE_TOKENIZERS:
        raise StartupError(f"its pre-tokenizer {name!r} is not one of {', '.join(PRE_TOKENIZERS)}")
    rules = PRE_TOKENIZERS[name]
    keys.expect("add_space_prefix", False)
    merges = _listed_merges(keys, pieces)
    backend = Tokenizer(models.BPE(pieces.ids, merges, ignore_merges=rules.ignores_merges))
    if keys.take("normalizer.nfc", rules.is_nfc):
        backend.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rules.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, as_bytes])
    return BuiltTokenizer(backend, [decoders.ByteLevel()], rules.adds_bos)


def _sentencepiece(keys: MetadataSection, pieces: Pieces) -> BuiltTokenizer:
    """SentencePiece lists no merges: it joins the neighbours that make the best-scored piece."""
    scores, ids = keys.take("scores"), pieces.ids
    if len(scores) < len(pieces.types):
        raise StartupError(f"it has {len(pieces.types)} tokens, but scores for {len(scores)}")
    normal = {piece for piece, index in ids.items() if pieces.types[index] == TokenType.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(normal, key=lambda p: (-scores[ids[p]], ids[p]))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in normal and piece[cut:] in normal
    ]
    return _with_byte_fallback(keys, pieces, merges, adds_space=True)


def _gemma4(keys: MetadataSection, pieces: Pieces) -> BuiltTokenizer:
    return _with_byte_fallback(keys, pieces, _listed_merges(keys, pieces), adds_space=False)


def _listed_merges(keys: MetadataSection, pieces: Pieces) -> list[tuple[str, str]]:
    merges, known = [], pieces.ids
    for merge in keys.take("merges"):
        left, _, right = merge.partition(" ")
        if left not in known or right not in known or left + right not in known:
            raise StartupError(f"its merge {merge!r} needs a token that its vocabulary lacks")
        merges.append((left, right))
    return merges


def _with_byte_fallback(
    keys: MetadataSection, pieces: Pieces, merges: list[tuple[str, str]], adds_space: bool
) -> BuiltTokenizer:
    """BPE over characters, which writes a space as ▁ and an unknown character as its bytes."""
    keys.expect("normalizer.nfc", False)
    backend = Tokenizer(
        models.BPE(pieces.ids, merges, unk_token=pieces.unknown, fuse_unk=True, byte_fallback=True)
    )
    scheme = keys.take("metaspace.prepend_scheme", None)
    adds_space = keys.take("add_space_prefix", adds_space) and scheme != "never"
    if adds_space and scheme:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        lead = [normalizers.Prepend("▁")] * adds_space
        backend.normalizer = normalizers.Sequence([*lead, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return BuiltTokenizer(backend, steps + [decoders.Strip(" ", 1)] * adds_space, adds_bos=True)


TOKENIZER_MODELS = {
    "gpt2": TokenizerModel(_byte_level),
    "llama": TokenizerModel(_sentencepiece, default_ids={"unknown": 0, "bos": 1, "eos": 2}),
    "gemma4": TokenizerModel(
        _gemma4,
        printed_specials=(
            *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
            *("<|tool_response>", "<tool_response|>", '<|"|>'),
        ),
    ),
}
