"""Builds the tokenizer that a GGUF file describes."""

from typing import NamedTuple

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from nereid.errors import StartupError
from nereid.model.gguf.header import Header, Section
from nereid.text.tokenizer import TokenizerData


class Splitting(NamedTuple):
    """How a byte-level vocabulary cuts text into words. The file gives only a name for it."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges give
    adds_bos: bool = False
    is_nfc: bool = False


_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2 = _WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_TEKKEN = _CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
SPLITTINGS = {
    name: splitting
    for names, splitting in {
        ("gpt-2",): Splitting((_GPT2,)),
        ("smollm", "starcoder", "refact"): Splitting((r"\p{N}", _GPT2)),
        ("llama-bpe", "llama3", "llama-v3"): Splitting((_LLAMA3,), True, True),
        ("smaug-bpe", "dbrx"): Splitting((_LLAMA3,)),
        ("qwen2", "deepseek-r1-qwen"): Splitting((_QWEN2,), is_nfc=True),
        ("tekken",): Splitting((_TEKKEN,), True, True),
    }.items()
    for name in names
}
# A file has room for few EOS ids, and converters leave these out. llama.cpp too goes by the text.
ENDINGS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
}
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)


def read_vocabulary(header: Header, context_length: int) -> tuple[TokenizerData | None, set[int]]:
    """The tokenizer, and the ids that end a reply."""
    keys = Section(header.metadata, "tokenizer.ggml.")
    model = keys.take("model", "none")
    if model in ("none", "no_vocab"):
        return None, set()
    if model not in ("gpt2", "llama"):
        raise StartupError(f"its tokenizer {model!r} is not one of gpt2, llama")
    tokens = keys.take("tokens")
    types = keys.take("token_type", [TokenType.NORMAL] * len(tokens))
    if len(types) != len(tokens):
        raise StartupError(f"it has {len(tokens)} tokens, but types for {len(types)}")
    defaults = {"unknown": 0, "bos": 1, "eos": 2} if model == "llama" else {}
    ids = {r: keys.number(f"{r}_token_id", defaults.get(r)) for r in [*ROLES, "eot", "eom"]}
    ids = {role: token for role, token in ids.items() if token in range(len(tokens))}
    while types and types[-1] == TokenType.UNUSED:  # they pad the vocabulary, and have no text
        types = types[:-1]
    vocabulary = {token: index for index, token in enumerate(tokens[: len(types)])}
    if len(vocabulary) < len(types):
        twice = next(token for index, token in enumerate(tokens) if vocabulary[token] != index)
        raise StartupError(f"its vocabulary has {twice!r} twice")
    if model == "llama":
        backend, adds_bos = _sentencepiece(keys, vocabulary, types, tokens[ids["unknown"]]), True
    else:
        backend, adds_bos = _byte_level(keys, vocabulary)
    endings = {vocabulary[text] for text in ENDINGS & vocabulary.keys()}
    endings = {token for token in endings if types[token] != TokenType.NORMAL}
    endings |= {ids[role] for role in ("eos", "eot", "eom") if role in ids}
    backend.add_tokens(
        [
            AddedToken(tokens[index], special=kind in SPECIAL or index in endings, normalized=False)
            for index, kind in enumerate(types)
            if kind in (*SPECIAL, TokenType.USER_DEFINED)
        ]
    )
    before = ["bos"] if keys.take("add_bos_token", adds_bos) else []
    after = ["eos"] if keys.take("add_eos_token", False) else []
    for role in sorted({*before, *after} - ids.keys()):
        raise StartupError(f"its metadata has no valid tokenizer.ggml.{role}_token_id")
    backend.post_processor = processors.TemplateProcessing(
        [*before, "$A", *after], special_tokens=[(role, ids[role]) for role in before + after]
    )
    for key in (
        "add_sep_token",
        "remove_extra_whitespaces",
        "normalizer.lowercase",
        "normalizer.strip_accents",
    ):
        keys.expect(key, False)
    keys.check_all_taken(harmless=r"\w+_token_id|token_type_count|clean_spaces|scores|merges|pre")
    special = {name: tokens[ids[role]] for role, name in ROLES.items() if role in ids}
    template = header.metadata.get("tokenizer.chat_template")
    template = template and template.removeprefix("\ufeff")
    return TokenizerData(backend.to_str(), template, special, context_length), endings


def _byte_level(keys: Section, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    name = keys.take("pre")
    if name not in SPLITTINGS:
        raise StartupError(f"its pre-tokenizer {name!r} is not one of {', '.join(SPLITTINGS)}")
    splitting = SPLITTINGS[name]
    keys.expect("add_space_prefix", False)
    merges = [tuple(merge.split(" ")) for merge in keys.take("merges")]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=splitting.whole_words))
    if keys.take("normalizer.nfc", splitting.is_nfc):
        backend.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, as_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, splitting.adds_bos


def _sentencepiece(
    keys: Section, vocabulary: dict[str, int], types: list[int], unknown: str
) -> Tokenizer:
    """It joins whichever two neighbours make the piece with the best score."""
    scores = keys.take("scores")
    keys.expect("normalizer.nfc", False)
    pieces = {piece for piece, index in vocabulary.items() if types[index] == TokenType.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda p: (-scores[vocabulary[p]], vocabulary[p]))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    backend = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    scheme = keys.take("metaspace.prepend_scheme", None)
    adds_space = keys.take("add_space_prefix", True) and scheme != "never"
    if adds_space and scheme:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    else:
        lead = [normalizers.Prepend("▁")] * adds_space
        backend.normalizer = normalizers.Sequence([*lead, normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * adds_space)
    return backend
