"""Compiles a guide into an llguidance matcher, or says why it is invalid."""

import re

import llguidance
import msgspec
from llguidance import LLMatcher, LLTokenizer

from nereid.errors import InvalidRequest
from nereid.text.schemas import JSON_LAYOUT, enforceable

# GBNF is converted in Python, in time that grows with the square of this.
MAX_GBNF_RULES = 256
GUIDE_RULE = "@guide"  # how a grammar around the guide refers to it


def compile_guide(tokenizer: LLTokenizer, kind: str, guide: str, around: str = "") -> LLMatcher:
    if kind == "ebnf_grammar" and (rules := guide.count("::=")) > MAX_GBNF_RULES:
        raise refusal(f"{rules} GBNF rules are over the limit of {MAX_GBNF_RULES}; use Lark")
    if kind == "regex" and (len(guide) - len(guide.rstrip("\\"))) % 2:
        raise refusal("it ends in a lone backslash")  # which llguidance would drop
    try:
        if kind in ("json", "json_schema"):
            text = msgspec.json.encode(enforceable(guide or '{"type": "object"}')).decode()
            grammar = LLMatcher.grammar_from_json_schema(text, defaults=JSON_LAYOUT)
        else:
            grammar = llguidance.grammar_from("regex" if kind == "regex" else "ebnf", guide)
        grammar = _within(around, grammar) if around else grammar
    except (ValueError, msgspec.DecodeError, RecursionError) as cause:
        raise refusal(str(cause)) from None
    limits = llguidance.LLParserLimits(verbose_errors=False)
    return LLMatcher(tokenizer, grammar, log_level=0, limits=limits)


def _within(around: str, grammar: str) -> str:
    """Nests a grammar in the Lark grammar `around`, which refers to it as GUIDE_RULE."""
    # llguidance takes a Lark text, or JSON that lists grammars, of which the first is the root.
    is_list = grammar.lstrip().startswith("{")
    first, *others = (
        msgspec.json.decode(grammar)["grammars"] if is_list else [{"lark_grammar": grammar}]
    )
    inner = first | {"name": GUIDE_RULE.removeprefix("@")}
    return msgspec.json.encode({"grammars": [{"lark_grammar": around}, inner, *others]}).decode()


def allowed_tokens(matcher: LLMatcher) -> bytes:
    """A bit for each token, which is 0 if it may not come next."""
    allowed = matcher.compute_bitmask()
    if matcher.is_error():
        raise refusal(matcher.get_error().replace("NoExtensionBias", "no text can match it"))
    return allowed


def refusal(reason: str) -> InvalidRequest:
    # The position of a schema in a grammar is dropped, since the gateway wrote that grammar.
    if found := re.search(r"failed to compile JSON schema: (.*)", reason):
        reason = found[1]
    reason = " ".join(reason.replace("<non-verbose/>", "").split())
    return InvalidRequest(f"guided_decoding_guide: {reason:.300}")
