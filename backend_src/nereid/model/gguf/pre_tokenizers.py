"""How each byte-level vocabulary cuts text into words. A GGUF file gives only a name for that."""

import re
from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    ignores_merges: bool = False  # a word in the vocabulary is one token, whatever the merges give
    adds_bos: bool = False
    is_nfc: bool = False


def _one_of(code_points: str) -> str:
    """A character class, from hexadecimal code points and ranges of them."""
    return "[" + "".join(re.sub(r"\w+", r"\\x{\g<0>}", code_points).split()) + "]"


# DeepSeek lists these one by one, and no Unicode category is quite the same set.
_CASED_LETTER = _one_of("""
    41-5A 61-7A B5 C0-D6 D8-F6 F8-1BA 1BC-1BF 1C4-293 295-2AF 370-373 376 377 37B-37D 37F 386
    388-38A 38C 38E-3A1 3A3-3F5 3F7-481 48A-52F 531-556 10A0-10C5 13A0-13F5 13F8-13FD 1C90-1CBA
    1CBD-1CBF 1D00-1D2B 1D6B-1D77 1D79-1D9A 1E00-1F15 1F18-1F1D 1F20-1F45 1F48-1F4D 1F50-1F57
    1F59 1F5B 1F5D 1F5F-1F7D 1F80-1FB4 1FB6-1FBC 1FBE 1FC2-1FC4 1FC6-1FCC 1FD0-1FD3 1FD6-1FDB
    1FE0-1FEC 1FF2-1FF4 1FF6-1FFC 2102 2107 210A-2113 2115 2119-211D 2124 2126 2128 212A-212D
    212F-2134 2139 213C-213F 2145-2149 214E 2183 2184 2C00-2C7B 2C7E-2CE4 2CEB-2CEE 2CF2 2CF3
    A640-A66D A680-A69B A722-A76F A771-A787 A78B-A78E AB70-ABBF FB00-FB06 FB13-FB17 FF21-FF3A
    FF41-FF5A 10400-1044F 104B0-104D3 104D8-104FB 10C80-10CB2 10CC0-10CF2 118A0-118DF
    1E900-1E943
""")
# ASCII letters are in it too, so a word is also cut where it leaves ASCII.
_SIGN_OR_ASCII_LETTER = _one_of("21-2F 3A-7E FF01-FF0F FF1A-FF5E 2018-201F 3000-3002")
_ASIAN_LETTER = _one_of("800-9FA5 AC00-D7FF")

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORD = f"(?:{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*)"

_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_SIGNS}|\s+(?!\S)|\s+"
_LLAMA3 = rf"{_WORD}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_WORD}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}"
# Qwen2's, with combining marks counted as letters.
_QWEN35 = (
    rf"{_CONTRACTION}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}|"
    rf" ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
_TEKKEN = rf"{_CASED_WORD}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_O200K = rf"{_CASED_WORD}{_CONTRACTION}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
_FALCON = (r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")
_DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", f"{_ASIAN_LETTER}+", r"\p{N}")
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?{_CASED_LETTER}+",
    rf"\s?{_SIGN_OR_ASCII_LETTER}+",
    r"\s+$",
    f"{_ASIAN_LETTER}+",
    r"\p{N}+",
)

PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        ("gpt-2",): PreTokenizer((_GPT2,)),
        ("mpt", "olmo"): PreTokenizer((_GPT2,), is_nfc=True),
        ("smollm", "starcoder", "refact"): PreTokenizer((r"\p{N}", _GPT2)),
        ("command-r",): PreTokenizer((r"\p{N}", _GPT2), is_nfc=True),
        ("falcon",): PreTokenizer(_FALCON),
        ("llama-bpe", "llama3", "llama-v3"): PreTokenizer(
            (_LLAMA3,), ignores_merges=True, adds_bos=True
        ),
        ("smaug-bpe", "dbrx"): PreTokenizer((_LLAMA3,)),
        ("qwen2", "deepseek-r1-qwen"): PreTokenizer((_QWEN2,), is_nfc=True),
        # As in llama.cpp, combining marks are composed only if the file has `normalizer.nfc`.
        ("qwen35",): PreTokenizer((_QWEN35,)),
        ("tekken",): PreTokenizer((_TEKKEN,), ignores_merges=True, adds_bos=True),
        ("gpt-4o",): PreTokenizer((_O200K,), ignores_merges=True),
        ("deepseek-coder",): PreTokenizer(_DEEPSEEK_CODER),
        ("deepseek-llm",): PreTokenizer(_DEEPSEEK_LLM),
    }.items()
    for name in names
}
