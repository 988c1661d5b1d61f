"""`nereid generate --input`."""

import json
import signal
import subprocess
import threading

import grpc
import pytest

from nereid.cli.main import make_parser
from nereid.errors import NereidError
from support.commands import nereid
from support.models import greedy, user
from support.relay import relay
from support.server import NEREID, clean_environment, free_ports, wait_until

PROMPTS = ["The sea is", "Café\u2028crème, then", "One, two,", "A ship"]
TEXT = "".join(f"{prompt}\n" for prompt in PROMPTS)
JSON_LINES = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS)
FLAGS = ["--raw", "--max-tokens=3"]


@pytest.fixture
def batch(server, tmp_path):
    """Runs in this process, which saves starting one, and gives the status and the output."""

    def run(content, *flags, name="prompts.txt", output="out.jsonl", url=server.url):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        files = [f"--input={tmp_path / name}", f"--output={tmp_path / output}"]
        arguments = make_parser().parse_args(["generate", f"--url={url}", *files, *FLAGS, *flags])
        return arguments.run(arguments), (tmp_path / output).read_bytes()

    return run


def records(output):
    return [json.loads(line) for line in output.splitlines()]


def test_rows_keep_their_order_and_a_bad_one_is_reported_by_line(server, smol, smol_tokenizer):
    rows = [
        {"id": "slow", "prompt": "The sea is", "raw": True, "max_tokens": 12, "kind": "x"},
        {"prompt": "Hi", "top_p": 7},
        {"messages": user("Name a fish."), "system": None},
        {"prompt": "Hi", "stop_token_ids": [99999]},
        {"prompt": "Hi", "messages": user("Hi")},
        {"prompt": "Yes?", "guided_decoding_guide_type": "json_schema"}
        | {"guided_decoding_guide": {"const": 7}, "num_return_sequences": 2},
    ]
    lines = [json.dumps(row).encode() for row in rows]
    lines[1:1] = [b"", b'{"prompt": "cut', b'{"prompt": "\xff"}', b"[1]"]
    flags = ["--url", server.url, "--max-tokens=4", "--system=Be brief."]
    lines[0] = json.dumps(rows[0] | {"system": ""}).encode()
    status, printed, said = nereid("generate", "--input=-", *flags, stdin=b"\n".join(lines))
    found = records(printed)
    assert (status, [record["row"] for record in found]) == (1, list(range(1, 10)))
    errors = {x["error"]["line"]: x["error"]["message"] for x in found if "error" in x}
    causes = {3: "JSON", 4: "UTF-8", 5: "object", 6: "top_p", 8: "stop_token_ids", 9: "one of"}
    assert errors.keys() == causes.keys()
    for line, cause in causes.items():
        assert cause in errors[line]
        assert f"standard input, line {line}: {errors[line]}\n" in said
    assert "line 1: 'kind' is not an option" in said
    assert "9/9" in said
    assert said.endswith("6 of 9 rows failed\n")

    assert found[0]["input"]["id"] == "slow"
    assert found[0]["token_ids"] == greedy(smol, smol_tokenizer.encode("The sea is"), 12)
    chat = smol_tokenizer.apply_chat_template(
        [{"role": "system", "content": "Be brief."}, *user("Name a fish.")],
        add_generation_prompt=True,
        return_dict=False,
    )
    assert found[5]["text"] == smol_tokenizer.decode(greedy(smol, chat, 4))
    assert [found[8]["text"], found[8]["others"][0]["text"]] == ["7", "7"]


def test_files_as_people_save_them_give_the_same_bytes(batch):
    status, expected = batch(TEXT)
    assert (status, [x["input"]["prompt"] for x in records(expected)]) == (0, PROMPTS)
    untidy = [
        "\ufeff\r\n" + text.replace("\n", " \r\n\t\r\n").rstrip() for text in (TEXT, JSON_LINES)
    ]
    for index, content in enumerate([*untidy, TEXT.replace("\n", "\r")]):
        assert batch(content, output=f"{index}.jsonl") == (0, expected)
    assert batch(TEXT.encode("utf-16"), "--encoding=utf-16", output="wide.jsonl") == (0, expected)


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (" \n\n", [], "has no prompts"),
        (TEXT.encode("utf-16"), [], "--encoding utf-16"),
        (TEXT, ["--encoding=runes"], "unknown encoding"),
        ('[\n {"prompt": "a"}\n]', [], "one JSON document"),
        (TEXT, ["--top-p=7"], "top_p: expected"),
    ],
)
def test_a_fault_of_the_whole_batch_is_one_error(batch, tmp_path, content, flags, cause):
    with pytest.raises(NereidError, match=cause):
        batch(content, *flags, name="prompts.json" if "[" in str(content) else "prompts.txt")
    assert not (tmp_path / "out.jsonl").exists()


def test_resuming_from_a_cut_anywhere(batch, server, tmp_path):
    _, whole = batch(TEXT)
    border = whole.index(b"\n", len(whole) // 3)
    for cut in (0, 5, 60, border, border + 1, border + 2, len(whole) - 1):
        (tmp_path / "out.jsonl").write_bytes(whole[:cut] + b"\0" * (cut == 60))
        assert batch(TEXT) == (0, whole)
    assert batch(TEXT, url=f"127.0.0.1:{free_ports()[0]}") == (0, whole)  # nothing is asked again
    status, longer = batch(TEXT + "Added later", "--priority=3", "--concurrency=1")
    assert (status, longer[: len(whole)], len(records(longer))) == (0, whole, 5)


def test_a_file_in_format_1_is_resumed(batch, client, tmp_path):
    first = (
        '{"nereid_batch": 1, "row": 1, "input": {"prompt": "The sea is"}, "error": {"code": '
        '"deadline_exceeded", "message": "late", "line": 1}, "model": "MODEL", '
        '"settings": {"max_tokens": 3, "raw": true}, "a_later_key": 0}\r\n'
    ).replace("MODEL", client.describe().name)
    (tmp_path / "out.jsonl").write_bytes(first.encode("utf-8-sig"))
    status, output = batch(TEXT)
    assert output.startswith(first.encode("utf-8-sig"))
    assert (status, [record["row"] for record in records(output)]) == (1, [1, 2, 3, 4])


def test_resuming_another_batch_is_refused_and_loses_nothing(batch, tmp_path):
    _, whole = batch(TEXT)
    torn, first = whole[:-9], whole[: whole.index(b"\n") + 1]
    for output, content, flags, cause in [
        (torn, TEXT.replace("two", "ten"), [], "line 3 was not made from line 3"),
        (torn, PROMPTS[0], [], "shorter"),
        (torn, TEXT, ["--max-tokens=4"], "'max_tokens' 3, and now it is 4"),
        (torn, TEXT, ["--seed=1"], "'seed' unset, and now it is 1"),
        (first.replace(b'"model": "', b'"model": "older-'), TEXT, [], "made by 'older-"),
        (whole.replace(b'batch": 1', b'batch": 2'), TEXT, [], "in format 2"),
        (b"my notes", TEXT, [], "not a record"),
        (JSON_LINES.encode(), TEXT, [], "not a record"),
    ]:
        (tmp_path / "out.jsonl").write_bytes(output)
        with pytest.raises(NereidError, match=cause):
            batch(content, *flags)
        assert (tmp_path / "out.jsonl").read_bytes() == output


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_run_that_is_killed_is_resumed(batch, server, tmp_path, how):
    content = "".join(f"Count from {number}:\n" for number in range(12))
    _, whole = batch(content, output="whole.jsonl")
    output = tmp_path / "out.jsonl"
    command = [NEREID, "generate", "--url", server.url, "--concurrency=1", *FLAGS]
    command += ["--input", tmp_path / "prompts.txt", "--output", output]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=clean_environment()) as run:
        try:
            wait_until(lambda: output.exists() and output.stat().st_size)
            run.send_signal(signal.SIGSTOP)
            with pytest.raises(NereidError, match="another run is writing"):
                batch(content)
        finally:
            run.send_signal(how)
            run.send_signal(signal.SIGCONT)
        assert b"Traceback" not in run.communicate(timeout=30)[1]
    assert 0 < len(records(output.read_bytes())) < 12
    assert batch(content) == (0, whole)


def full_at_the_third_row(server, refusals):
    def inspect(request, context):
        if PROMPTS[2].encode() in request and refusals.acquire(blocking=False):
            context.abort(grpc.StatusCode.UNAVAILABLE, "[overloaded] the queue is full")

    return relay(server, inspect)


def test_a_busy_server_is_waited_for_and_fails_no_row(batch, server, tmp_path):
    _, whole = batch(TEXT, output="whole.jsonl")
    refusals = threading.Semaphore(3)
    with full_at_the_third_row(server, refusals) as url:
        assert batch(TEXT, url=url, output="retried.jsonl") == (0, whole)
    assert not refusals.acquire(blocking=False)
    with (
        full_at_the_third_row(server, threading.Semaphore(1000)) as url,
        pytest.raises(NereidError, match="stopped at line 3: the queue is full; run the same"),
    ):
        batch(TEXT, "--retry-seconds=0.3", url=url)
    assert len(records((tmp_path / "out.jsonl").read_bytes())) == 2
    assert batch(TEXT) == (0, whole)
