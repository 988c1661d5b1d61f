"""Builds the tokenizer that a GGUF file describes, and finds the tokens that end a reply."""

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, decoders, processors

from nereid.errors import StartupError
from nereid.model.gguf.header import Header, MetadataSection
from nereid.model.gguf.tokenizer_models import TOKENIZER_MODELS, Pieces
from nereid.text.tokenizer import TokenizerData

# A file has room for few EOS ids, and converters leave these out. llama.cpp too goes by the text.
END_TOKENS = {
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
}
# Harmony ends a reply with one of these. Its <|end|> closes only one message of the reply.
HARMONY_END_TOKENS = {"<|return|>", "<|call|>"}
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
# A Unicode noncharacter. It tells a token's repeats apart, and decoding drops it.
REPEAT_MARK = "\ufdd0"
UNSUPPORTED_SWITCHES = (
    "add_sep_token",
    "remove_extra_whitespaces",
    "normalizer.lowercase",
    "normalizer.strip_accents",
)
HARMLESS_KEYS = r"\w+_token_id|token_type_count|clean_spaces|scores|merges|pre|suppress_tokens"


def read_vocabulary(header: Header, context_length: int) -> tuple[TokenizerData | None, set[int]]:
    """Gives the file's tokenizer, if it has one, and the ids that end a reply."""
    keys = MetadataSection(header.metadata, "tokenizer.ggml.")
    name = keys.take("model", "none")
    if name in ("none", "no_vocab"):
        return None, set()
    if name not in TOKENIZER_MODELS:
        raise StartupError(f"its tokenizer {name!r} is not one of {', '.join(TOKENIZER_MODELS)}")
    model, tokens = TOKENIZER_MODELS[name], keys.take("tokens")
    types = _token_types(keys, len(tokens))
    given = {
        role: keys.number(f"{role}_token_id", model.default_ids.get(role))
        for role in [*ROLES, "eot", "eom"]
    }
    ids = {role: token for role, token in given.items() if token in range(len(tokens))}
    spellings = _unique_spellings(tokens, types)
    unknown = tokens[ids["unknown"]] if "unknown" in ids else None
    pieces = Pieces({text: index for index, text in enumerate(spellings)}, types, unknown)

    backend, steps, adds_bos = model.build(keys, pieces)
    has_repeats = spellings != tokens[: len(spellings)]
    backend.decoder = decoders.Sequence([decoders.Replace(REPEAT_MARK, "")] * has_repeats + steps)
    end_ids = _end_ids(tokens, types) | {ids[r] for r in ("eos", "eot", "eom") if r in ids}
    end_ids |= set(keys.take("eos_token_ids", []))
    backend.add_tokens(
        [
            AddedToken(
                spellings[index],
                special=kind in SPECIAL
                or index in end_ids
                or tokens[index] in model.printed_specials,
                normalized=False,
            )
            for index, kind in enumerate(types)
            if kind in (*SPECIAL, TokenType.USER_DEFINED)
        ]
    )
    _add_bos_and_eos(backend, keys, ids, adds_bos)
    for key in UNSUPPORTED_SWITCHES:
        keys.expect(key, False)
    keys.check_all_taken(HARMLESS_KEYS)

    special = {label: tokens[ids[role]] for role, label in ROLES.items() if role in ids}
    template = header.metadata.get("tokenizer.chat_template")
    template = template and template.removeprefix("\ufeff")
    prefix = "tokenizer.chat_template."
    named = {k.removeprefix(prefix): x for k, x in header.metadata.items() if k.startswith(prefix)}
    return TokenizerData(backend.to_str(), template, special, context_length, named), end_ids


def _token_types(keys: MetadataSection, count: int) -> list[int]:
    """Leaves off the unused tokens at the end, which pad the vocabulary and have no text."""
    types = list(keys.take("token_type", [TokenType.NORMAL] * count))
    if len(types) != count:
        raise StartupError(f"it has {count} tokens, but types for {len(types)}")
    while types and types[-1] == TokenType.UNUSED:
        types.pop()
    return types


def _unique_spellings(tokens: list[str], types: list[int]) -> list[str]:
    """`tokenizers` keeps one id for a text, so all but one of a token's repeats are marked.

    Text becomes the last id that is not unused, as in llama.cpp. The others can only be decoded.
    """
    spellings, seen = tokens[: len(types)], set()
    for index in sorted(range(len(types)), key=lambda i: (types[i] == TokenType.UNUSED, -i)):
        while spellings[index] in seen:
            spellings[index] += REPEAT_MARK
        seen.add(spellings[index])
    return spellings


def _end_ids(tokens: list[str], types: list[int]) -> set[int]:
    found = {
        index: tokens[index]
        for index, kind in enumerate(types)
        if kind != TokenType.NORMAL and tokens[index] in END_TOKENS
    }
    is_harmony = HARMONY_END_TOKENS.issubset(found.values())
    return {index for index, text in found.items() if not (is_harmony and text == "<|end|>")}


def _add_bos_and_eos(
    backend: Tokenizer, keys: MetadataSection, ids: dict[str, int], bos: bool
) -> None:
    before = ["bos"] if keys.take("add_bos_token", bos) else []
    after = ["eos"] if keys.take("add_eos_token", False) else []
    for role in sorted({*before, *after} - ids.keys()):
        raise StartupError(f"its metadata has no valid tokenizer.ggml.{role}_token_id")
    backend.post_processor = processors.TemplateProcessing(
        [*before, "$A", *after], special_tokens=[(role, ids[role]) for role in before + after]
    )
