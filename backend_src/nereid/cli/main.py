"""Parses the command line, and turns expected failures into one line."""

import argparse
import os
import signal
import sys
from importlib.metadata import version
from typing import Any, cast

import nereid_client
from nereid.cli import check, gateway, generate, serve, serve_parser, train, update
from nereid.cli.bench import run as bench
from nereid.cli.parser import Parser
from nereid.errors import NereidError

COMMANDS = {
    "serve": (serve_parser.add_arguments, serve.serve, "Serve a model."),
    "gateway": (gateway.add_arguments, gateway.gateway, "Serve the HTTP APIs alone."),
    "generate": (
        generate.add_generate_arguments,
        generate.generate,
        "Answer a prompt, or a file of them.",
    ),
    "chat": (generate.add_chat_arguments, generate.chat, "Hold a conversation."),
    "check": (check.add_arguments, check.check, "Test a device, and write a report."),
    "bench": (bench.add_arguments, bench.bench, "Measure latency and throughput."),
    "update-weights": (update.add_arguments, update.update, "Replace a server's weights."),
    "train-drafter": (train.add_arguments, train.train, "Distil a drafter from a model."),
}


def _make_command_parser(kind: type[Parser] = Parser, **options: Any) -> Parser:
    """Stands in for argparse's one `parser_class`, so that each command can choose its own."""
    return kind(**options)


def make_parser() -> argparse.ArgumentParser:
    parser = Parser("nereid", description="An LLM server for Triton.")
    parser.add_argument("--version", action="version", version=version("nereid-llm"))
    commands = parser.add_subparsers(
        required=True, metavar="COMMAND", parser_class=cast(type[Parser], _make_command_parser)
    )
    for name, (add_arguments, run, summary) in COMMANDS.items():
        kind = serve_parser.ServeParser if name == "serve" else Parser
        command = commands.add_parser(name, help=summary, description=summary, kind=kind)
        add_arguments(command)
        command.set_defaults(run=run)
    commands.add_parser("tritonserver", help="Run the bundled tritonserver with your arguments.")
    return parser


def main() -> int:
    try:
        if sys.argv[1:2] == ["tritonserver"]:  # before parsing, as even --help is Triton's
            serve.tritonserver(sys.argv[2:])
        arguments = make_parser().parse_args(sys.argv[1:] or ["--help"])
        return int(arguments.run(arguments))
    except (NereidError, nereid_client.NereidError) as error:
        print(f"nereid: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)  # a normal exit would flush, and fail again
