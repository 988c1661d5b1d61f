"""Replies for the parser, and requests for the gateway's handlers, without a server."""

from types import SimpleNamespace

from nereid.gateway.images import ImageLoader
from nereid.gateway.openai.responses.store import ResponseStore
from nereid.settings import Settings
from nereid_client import AssistantTurn, ChatFormat, Completion, ModelCard


def card_of(**chat_format):
    return ModelCard(
        *("m", None, 100, "", "", 1, True),
        chat_format=ChatFormat(**chat_format),
        has_thought_options=True,
    )


def part(text, finish_reason="", starts_in_thought=False):
    return Completion(text, [], finish_reason, 1, 0, starts_in_thought=starts_in_thought)


def parsed(parser, pieces, starts_in_thought=False):
    reasons = [""] * (len(pieces) - 1) + ["eos"]
    parts = [part(*each, starts_in_thought) for each in zip(pieces, reasons, strict=True)]
    return AssistantTurn.from_events(event for each in parts for event in parser.feed(each))


def contents(turn):
    """Without the calls' ids, which are random."""
    return turn.reasoning, turn.text, [(call.name, call.arguments) for call in turn.calls]


def context_for(body, model, **settings):
    state = SimpleNamespace(responses=ResponseStore(1 << 20), images=ImageLoader(Settings(), None))
    return SimpleNamespace(
        **{
            "body": body,
            "model": model,
            "id": "1",
            "common_options": {},
            "arrived": 0,
            "field_names": {},
        },
        settings=Settings(**settings),
        request=SimpleNamespace(state=state),
        reserve=lambda size: None,
        name_events=lambda on_failure=None: None,
    )
