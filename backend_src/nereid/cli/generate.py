"""`nereid generate` and `nereid chat`."""

import argparse
import dataclasses
import json
import re
import sys
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from nereid.cli import flags
from nereid.cli.batch import run
from nereid.cli.batch.rows import OPTION_FIELDS, OPTION_NAMES, as_prompt
from nereid.settings import flag_for, user_path
from nereid_client import Client, Completion, NereidError, UnknownConversation

CHAT_HELP = (
    "/image FILE adds one to the next message. /new starts again. Ctrl-C drops a reply. "
    "Ctrl-D leaves."
)
# A model can be made to write escape sequences, which a terminal would obey.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_chat_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_connection(parser)
    parser.add_argument("--system", metavar="TEXT", help="A system prompt.")
    parser.add_argument(
        "--image",
        action="append",
        default=[],
        type=user_path,
        metavar="FILE",
        help="An image for the first message. It may be repeated.",
    )
    for field in OPTION_FIELDS:
        flags.add_field(parser, field)


def add_generate_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("prompt", nargs="?", help="A user's message, or - for standard input.")
    source.add_argument("--input", metavar="FILE", help="A batch: a prompt on each line.")
    parser.add_argument("--raw", action="store_true", help="Continue the text, with no template.")
    parser.add_argument("--json", action="store_true", help="Print the whole reply as JSON.")
    run.add_arguments(parser)
    add_chat_arguments(parser)


def generate(arguments: argparse.Namespace) -> int:
    if arguments.raw and arguments.system:
        raise NereidError("--system needs the chat template, which --raw turns off")
    if arguments.input is not None:
        if arguments.image:
            raise NereidError("--image is for one prompt; put a batch's images in its messages")
        return run.run_batch(arguments)
    if misplaced := list(flags.given(arguments, run.BATCH_ONLY)):
        raise NereidError(f"{flag_for(misplaced[0])} is for a batch, and needs --input")
    text = "".join(_piped_lines()) if arguments.prompt == "-" else arguments.prompt
    prompt = as_prompt(text, arguments.system, arguments.raw)
    options = _options(arguments, _read_images(arguments.image))
    with Client(**flags.connection(arguments)) as client:
        if arguments.json:
            reply = client.generate(prompt, return_details=True, **options)
            print(json.dumps(dataclasses.asdict(reply)))
        else:
            print_reply(client.stream(prompt, **options))
    return 0


def chat(arguments: argparse.Namespace) -> int:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() its line editing)
        print(CHAT_HELP, file=sys.stderr)
    lines = iter(lambda: input("> "), None) if interactive else _piped_lines()
    failed, images = False, _read_images(arguments.image)
    with Client(**flags.connection(arguments)) as client:
        conversation = client.conversation(arguments.system)
        with suppress(EOFError, KeyboardInterrupt):
            for line in filter(str.strip, lines):
                starts_again = line.strip() == "/new"
                try:
                    if line.startswith("/image "):
                        images += _read_images([user_path(line.removeprefix("/image ").strip())])
                    else:
                        options, images = _options(arguments, images), []
                        if not starts_again:
                            print_reply(conversation.stream(line.removesuffix("\n"), **options))
                except KeyboardInterrupt:
                    if not interactive:
                        raise
                except NereidError as error:
                    print(f"nereid: {error}", file=sys.stderr)
                    failed, starts_again = True, isinstance(error, UnknownConversation)
                if starts_again:
                    conversation.close()
                    conversation = client.conversation(arguments.system)
                    print("A new conversation begins.", file=sys.stderr)
        conversation.close()
    return int(failed and not interactive)


def print_reply(parts: Generator[Completion, None, None]) -> None:
    """Streams the first sequence. Any others follow when it has ended."""
    texts: dict[int, str] = defaultdict(str)
    try:
        with closing(parts):
            for part in parts:
                text = _CONTROLS.sub("", part.text) if sys.stdout.isatty() else part.text
                texts[part.index] += text
                if not part.index:
                    print(text, end="", flush=True)
    finally:
        if texts:
            print(
                "", *(texts[index] for index in sorted(texts) if index), sep="\n---\n", flush=True
            )


def _read_images(paths: list[Path]) -> list[bytes]:
    try:
        return [path.read_bytes() for path in paths]
    except OSError as cause:
        raise NereidError(f"cannot read {cause.filename}: {cause.strerror}") from None


def _options(arguments: argparse.Namespace, images: list[bytes]) -> dict[str, Any]:
    given = flags.given(arguments, [*OPTION_NAMES, "timeout"])
    return given | {"images": images}


def _piped_lines() -> Iterator[str]:
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as text:
            yield from text
    except UnicodeDecodeError as cause:
        raise NereidError(f"standard input is not UTF-8: {cause}") from None
