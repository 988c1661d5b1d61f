"""What a command line of `nereid serve` comes to, with no server started."""

import os
import shlex

import pytest
from msgspec import structs

from nereid.cli import vllm_flags
from nereid.cli.main import make_parser
from nereid.cli.serve import settings_of
from nereid.errors import StartupError
from nereid.settings import Settings, flag_for

PARSER = make_parser()
CONFIG = """# As vLLM's manual writes one.
model: org/café
port: 8080
max_model_len: 32K
served-model-name: [3.10, other]
lora-modules:
  - sql=org/sql
  - {name: law, path: org/law}
speculation: off
revision: 0123456
enable-prefix-caching: true
enable-sleep-mode: false
trust-remote-code: true
gateway: no
quantization: null
limit-mm-per-prompt: {image: 2}
"""
FROM_CONFIG = {
    "model": "org/café",
    "api_port": 8080,
    "context_length": 32768,
    "served_model_name": "3.10",
    "model_alias": ("other",),
    "lora": ("sql=org/sql", "law=org/law"),
    "speculation": "off",
    "revision": "0123456",
    "trust_remote_code": True,
    "gateway": False,
    "max_images": 2,
}


@pytest.fixture(autouse=True)
def _alone(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("NEREID_")]:
        monkeypatch.delenv(name)


def parse(line):
    return PARSER.parse_args(["serve", *shlex.split(line)])


def changed(line):
    settings, usual = settings_of(parse(line)), Settings()
    return {k: v for k, v in structs.asdict(settings).items() if v != getattr(usual, k)}


@pytest.fixture
def refusal(capsys):
    def refuse(line):
        with pytest.raises((SystemExit, StartupError)) as caught:
            settings_of(PARSER.parse_args(shlex.split(line)))
        if caught.type is StartupError:
            return str(caught.value)
        (printed,) = capsys.readouterr().err.splitlines()
        assert caught.value.code == 2
        return printed

    return refuse


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        ("org/m", {"model": "org/m"}),
        ("--threads 2 org/m --replicas=3", {"model": "org/m", "threads": 2, "replicas": 3}),
        (
            "--model org/m_x --served-model-name a,b",
            {"model": "org/m_x", "served_model_name": "a,b"},
        ),
        (
            "m --served-model-name a b",
            {"model": "m", "served_model_name": "a", "model_alias": ("b",)},
        ),
        (
            "m --model-alias b --served-model-name a c --model-alias d",
            {"model": "m", "served_model_name": "a", "model_alias": ("b", "c", "d")},
        ),
        ("--port 8080", {"api_port": 8080}),
        ("--port 8000", {"api_port": 8000, "http_port": 9000}),
        ("--port 8001", {"api_port": 8001, "grpc_port": 9000}),
        ("--port 8000 --http-port 8000", {"api_port": 8000}),
        ("--max-model-len 8K", {"context_length": 8192}),
        ("--max_model_len=25.6k", {"context_length": 25600}),
        ("--max-model-len -1", {}),
        ("--max-num-seqs 8", {"max_batch_size": 8}),
        ("--max-num-batched-tokens 2k", {"max_prefill_tokens": 2000}),
        ("--gpu-memory-utilization 0.45", {"total_memory_share": 0.45}),
        ("-tp 2 -dp=4", {"tensor_parallel": 2, "replicas": 4}),
        ("--tensor-parallel-size 2 --data-parallel-size 4", {"tensor_parallel": 2, "replicas": 4}),
        ("-q fp8 --dtype half", {"quantize": "fp8", "dtype": "float16"}),
        ("--quantization awq_marlin --kv-cache-dtype auto", {}),
        ("--kv-cache-dtype fp8", {"kv_precision": "int8"}),
        (
            """--lora-modules a=x '{"name": "b", "path": "y", "base_model_name": "m"}'""",
            {"lora": ("a=x", "b=y")},
        ),
        ("--lora a=x --lora-modules b=y --lora c=z", {"lora": ("a=x", "b=y", "c=z")}),
        (
            """--speculative-config '{"method":"eagle3","model":"e","num_speculative_tokens":3}'""",
            {"speculation": "eagle", "draft_model": "e", "draft_length": 3},
        ),
        ("""--speculative-config '{"method": "qwen3_next_mtp"}'""", {"speculation": "mtp"}),
        ("--limit-mm-per-prompt image=3,video=0", {"max_images": 3}),
        ("--enforce-eager --reasoning-parser qwen3", {"graphs": "off", "reasoning": "separate"}),
        ("--enable-prefix-caching --enable-auto-tool-choice --tool-call-parser hermes -pp 1", {}),
        ("--enable-lora --max-lora-rank 32", {"max_lora_rank": 32}),
    ],
)
def test_flags_come_to_settings(line, expected):
    assert changed(line) == expected


def test_a_flag_that_gets_something_else_than_in_vllm_says_so():
    assert parse("--enable-prefix-caching -q fp8").remarks == []
    assert parse("--kv-cache-dtype fp8").remarks == [
        "--kv-cache-dtype: the cache's 8 bits are int8, not fp8"
    ]


def test_tritons_flags_pass_unchanged():
    passed = ["--log-verbose=1", "--allow-sagemaker", "1", "--backend-config=python,a_b=c"]
    arguments = parse(f"org/m --served-model-name a -- {' '.join(passed)}")
    assert (arguments.model, arguments.triton_arguments) == ("org/m", passed)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("srve m", "unknown command 'srve'. Did you mean serve?"),
        ("serve m --max-model-length 9", "--max-model-length. Did you mean --max-model-len?"),
        (
            "generate Hi --max-token 9",
            "nereid generate: unknown flag --max-token. Did you mean --max-",
        ),
        ("serve m --api-kye secret", "Did you mean --api-key?"),
        ("serve m --api-kye=secret", "Did you mean --api-key?"),
        ("serve m --zzz", "unknown flag --zzz. See --help."),
        ("serve m n", "unexpected argument 'n'"),
        ("serve m --model n", "two models are given"),
        ("serve ''", "the model's name is empty"),
        ("serve --served-model-name name org/m", "no model is given"),
        ("serve --lora-modules a=x org/m", "expected NAME=PATH"),
        ("serve m --served-model-name a b --lora b=x", "the base model's name"),
        ("serve -- org/m", "only Triton's flags go"),
        ("serve -- --log-verbose=1 org/m", "only Triton's flags go"),
        ("serve m --log-verbose=1", "--log-verbose is Triton's. Put it last"),
        ("serve m -pp 2", "--tensor-parallel"),
        ("serve m --hf-token secret", "set HF_TOKEN"),
        ("serve m -O3", "use --graphs"),
        ("serve m --no-enable-prefix-caching", "cache_salt"),
        ("serve m --limit-mm-per-prompt.image 2", "give --limit-mm-per-prompt one JSON object"),
        ("serve m -q bitsandbytes", "Use --quantize int8, int4 or fp8"),
        ("serve m --max-model-len 1.5K", "--max-model-len: expected a number such as 8192"),
        ("serve m --port http", "--port: expected a whole number, not 'http'"),
        ("""serve m --speculative-config '{"method": "suffix"}'""", "one of ngram, draft_model"),
        ("""serve m --lora-modules '{"name": "a"}'""", "missing required field path"),
        ("serve --config none.yaml", "cannot read none.yaml: No such file"),
    ],
)
def test_what_is_not_understood_is_one_line(refusal, line, words):
    message = refusal(line)
    assert words in message
    assert "secret" not in message


def test_the_advice_names_only_flags_that_exist():
    ours = {flag_for(name) for name in Settings.__struct_fields__}
    texts = [each.advice for each in vllm_flags.REFUSALS] + [x.about for x in vllm_flags.ALIASES]
    named = {word.strip("`,.;") for text in texts for word in text.split() if "--" in word}
    assert named <= ours


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_gives_flags(tmp_path, encoding, newline):
    (tmp_path / "c.yaml").write_text(CONFIG, encoding, newline=newline)
    assert changed("--config c.yaml") == FROM_CONFIG


def test_a_null_inside_a_value_is_unset(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "speculative-config: {method: ngram, model: null, prompt_lookup_max: ~}\n"
        "served-model-name: ['null', null]\nmodel: m"
    )
    expected = {"model": "m", "speculation": "ngram", "served_model_name": "null"}
    assert changed("--config c.yaml") == expected


def test_a_flag_wins_over_the_file_and_that_over_a_variable(tmp_path, monkeypatch):
    (tmp_path / "c.yaml").write_text(CONFIG + "check-kernels: true\n")
    for name, value in {"API_PORT": "1", "THREADS": "3", "CHECK_KERNELS": "0"}.items():
        monkeypatch.setenv(f"NEREID_{name}", value)
    line = "m --lora a=x --config=c.yaml --max-model-len 64 --served-model-name own"
    expected = FROM_CONFIG | {"model": "m", "lora": ("a=x",), "context_length": 64, "threads": 3}
    del expected["model_alias"], expected["trust_remote_code"]
    assert changed(line + " --no-trust-remote-code") == expected | {"served_model_name": "own"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("port: 1\nmax-num-seq: 2", "c.yaml, line 2: unknown flag --max-num-seq. Did you mean"),
        ("seed: 1", "line 1: vLLM's --seed is not supported"),
        ("enable-prefix-caching: false", "--no-enable-prefix-caching is not supported"),
        ("enforce-eager: maybe", "expected true or false"),
        ("port: 1\nport: 2", "line 2: port is given twice"),
        ("api-key: [secret, secret]", "--api-key: expected one value"),
        ("api-key: secret: x", "line 1: not valid YAML"),
        ("model: &a [*a]", "not valid YAML"),
        ("served-model-name: [a, --trust-remote-code]", "a value cannot begin with -"),
        ("config: c.yaml", "for the command line"),
        ("--port 1", "expected lines such as"),
        ("", "expected lines such as"),
        ("model: caf\xe9\n", "not UTF-8"),
    ],
)
def test_a_fault_in_the_file_is_named(tmp_path, refusal, text, words):
    (tmp_path / "c.yaml").write_text(text, "latin-1")
    message = refusal("serve --config c.yaml")
    assert words in message
    assert "secret" not in message


def test_the_settings_reach_another_process(monkeypatch):
    settings = settings_of(parse("m --served-model-name a b,c d --lora x=y"))
    for name, value in settings.as_environment().items():
        monkeypatch.setenv(name, value)
    assert Settings.from_environment() == settings


def test_the_help_has_every_setting_and_the_common_ones_first(capsys):
    with pytest.raises(SystemExit):
        parse("--help")
    lines = capsys.readouterr().out.splitlines()
    listed = [line.split()[0].strip(",") for line in lines if line.startswith("  --")]
    assert {flag_for(name) for name in Settings.__struct_fields__} <= set(listed)
    assert {"--model", "--api-port", "--dtype", "--config"} <= set(listed[:15])
