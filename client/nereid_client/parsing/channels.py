"""Replies that are a row of messages, each with a header that says what it is.

gpt-oss  <|channel|>analysis<|message|>...<|end|>
         <|start|>assistant<|channel|>commentary to=functions.f<|message|>{...}
Muse     to=self<|message|>...<|eom|><|start|>assistant to=user<|message|>...
"""

import re

from nereid_client.parsing.call_reader import CallReader
from nereid_client.parsing.scanner import Reading

CHANNEL_FORMS = ("harmony", "atem")
HEADER_STARTS = ("<|start|>", "<|channel|>", "to=")
BODY = "<|message|>"
BODY_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|eom|>", "<|eot|>")
CHANNEL_MARKS = (*HEADER_STARTS, BODY, *BODY_ENDS)
RECIPIENT = re.compile(r"\bto=(?:functions\.)?([\w.-]+)")


def read_messages(calls: CallReader, starts_in_thought: bool) -> Reading[None]:
    """Reads a whole reply. A body for a tool goes to `calls`, or is JSON if that has no openers."""
    scanner, events = calls.scanner, calls.events
    is_thought, recipient = starts_in_thought, ""
    while True:
        space = yield from scanner.take_space()
        if (yield from scanner.peek(*HEADER_STARTS)):
            header, mark = yield from scanner.read_until(BODY)
            scanner.advance(len(mark))
            recipient = found[1] if (found := RECIPIENT.search(header)) else ""
            is_thought = recipient == "self" or "<|channel|>analysis" in header
        else:  # a guide has held the reply from its first token, or the prompt had the header
            (events.reasoning if is_thought else events.text)(space)
        if recipient in calls.tools:
            yield from _read_call(calls, recipient)
        if is_thought:
            events.border()
        end = yield from scanner.pass_until(
            BODY_ENDS, events.reasoning if is_thought else events.text
        )
        if is_thought:
            events.border()
        if not scanner.advance(len(end)):
            return
        is_thought, recipient = False, ""


def _read_call(calls: CallReader, name: str) -> Reading[None]:
    scanner = calls.scanner
    scanner.record()
    yield from scanner.take_space()
    if calls.openers:
        yield from calls.read()
    elif (yield from scanner.peek("{")):
        yield from calls.stream_json_call(name)
    calls.events.text(scanner.stop_recording())
