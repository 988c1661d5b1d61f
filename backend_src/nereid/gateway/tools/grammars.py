"""The grammar of a reply that must or may call tools, in the model's own form."""

import re

from nereid.gateway.api_error import ApiError
from nereid.gateway.tools.arguments import json_rule
from nereid.gateway.tools.rules import GrammarRules, check_size
from nereid.gateway.tools.selection import FunctionDefinition, ToolSelection
from nereid.gateway.tools.syntax import CallSyntax
from nereid.text.lark import ANY_TEXT, TokenFinder, quoted
from nereid.text.schemas import Schema, enforceable, without_prose

MAX_CALLS = 16  # a weak model would go on calling
PLAIN_KEYWORDS = {"type", "properties", "required", "$defs", "$schema"}
# The lexer never goes back, so a head is cut where it could also be the start of a JSON answer.
JSON_PIECES = re.compile(r'("[^"]*"|: |, |\{)')
# Where the model is free to call, it keeps its own choice of tokens for a call's fixed text.
OWN_TOKENS = '%llguidance {"no_forcing": true}\n'


def reply_grammar(
    selection: ToolSelection, syntax: CallSyntax, token_of: TokenFinder, answer_schema: str | None
) -> str:
    """A grammar that allows calls and, unless they are forced, text that fits `answer_schema`."""
    try:
        writer = _GrammarWriter(selection, syntax, GrammarRules(token_of), answer_schema)
        grammar = writer.grammar()
    except (TypeError, ValueError, AttributeError, RecursionError):
        raise ApiError("tools: a schema is malformed, or refers only to itself") from None
    if not selection.is_forced:
        grammar = OWN_TOKENS + grammar
    check_size(len(grammar))
    return grammar


class _GrammarWriter:
    def __init__(
        self,
        selection: ToolSelection,
        syntax: CallSyntax,
        rules: GrammarRules,
        answer_schema: str | None,
    ) -> None:
        self._selection, self._syntax, self._rules = selection, syntax, rules
        self._answer_schema = answer_schema

    def grammar(self) -> str:
        rules, syntax = self._rules, self._syntax
        calls = self._calls() if self._selection.tools else ""
        opened, header = (
            f"{rules.literal(syntax.opener)} {calls}",
            rules.literal(syntax.answer_header),
        )
        if self._selection.is_forced:
            return rules.grammar(opened)
        if self._answer_schema is not None:
            answer = json_rule(rules, enforceable(self._answer_schema))
            return rules.grammar(f"{header} {answer}" + (f" | {opened}" if calls else ""))
        text = rules.terminal(ANY_TEXT)
        if syntax.opener:  # text may come first, and the mark may be its token or be spelled out
            ways = (
                rules.text_then(text, syntax.opener),
                rules.spelled_text_then(text, syntax.opener),
            )
            return rules.grammar(f"{text} | {rules.rule(*dict.fromkeys(ways))} {calls}")
        if not header:  # then a call is told from text only by how it begins
            text = rules.terminal(rf"{ANY_TEXT} & ~/\s*\{{(?s:.*)/")
            anything = json_rule(rules, {"type": "object", "properties": {"name": False}})
            return rules.grammar(f"{text} | {anything} | {calls}")
        return rules.grammar(f"{header} {text} | {calls}")

    def _calls(self) -> str:
        """Matches a turn's calls, from just after their opening mark."""
        rules, syntax, selection = self._rules, self._syntax, self._selection
        holds_all = selection.is_forced or self._answer_schema is not None
        schemas = [quoted(_schema(x) if holds_all or x.strict else {}) for x in selection.tools]
        check_size(sum(map(len, schemas)))
        # Each schema is a document of its own, so that $ref works.
        documents = [enforceable(schema) | {"type": "object"} for schema in schemas]
        call = rules.rule(*map(self._call, selection.tools, documents))
        more = ""
        if selection.max_calls != 1 and syntax.between is not None:
            most = (selection.max_calls or MAX_CALLS) - 1
            more = f"({rules.literal(syntax.between)} {call}){{0,{most}}}"
        return rules.rule(
            f"{rules.literal(syntax.lead)} {call} {more} {rules.literal(syntax.closer)}"
        )

    def _call(self, tool: FunctionDefinition, schema: Schema) -> str:
        rules, syntax = self._rules, self._syntax
        heads = [syntax.head_of(tool.name, at) for at in range(len(syntax.heads))]
        if syntax.opener or syntax.answer_header:
            head = rules.rule(*map(rules.literal, heads))
        else:
            head = " ".join(map(rules.literal, JSON_PIECES.split(heads[0])))
        return f"{head} {syntax.arguments.rule(rules, schema)} {rules.literal(syntax.tail)}"


def _schema(tool: FunctionDefinition) -> Schema:
    """Closes a plain schema to unlisted arguments, which a function could not take."""
    given = without_prose(tool.parameters or {})
    listed, required = given.get("properties", {}), given.get("required", [])
    is_plain = (
        given.keys() <= PLAIN_KEYWORDS and isinstance(listed, dict) and isinstance(required, list)
    )
    is_closed = is_plain and all(str(x) in listed for x in required)
    return given | ({"additionalProperties": False} if is_closed else {})
