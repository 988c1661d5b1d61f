"""genai-perf, in both of its modes for Triton."""

import json

import pytest

from support.models import greedy

REQUESTS, TOKENS = 6, 12


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize(
    ("backend", "model"), [("tensorrtllm", "ensemble"), ("vllm", "vllm_model")]
)
def test_profile(
    server, run_client, tokenizer_folder, tmp_path, smol, smol_tokenizer, backend, model, streams
):
    before = server.metric("generated_tokens_total")
    run_client(
        *("genai-perf", "genai-perf", "profile", "--model", model, "--backend", backend),
        *("--url", server.url, "--tokenizer", tokenizer_folder, "--artifact-dir", tmp_path),
        # Or it looks for a GPU exporter on a port of its own choice.
        f"--server-metrics-url=http://127.0.0.1:{server.metrics_port}/metrics",
        *(f"--request-count={REQUESTS}", "--concurrency=2", "--synthetic-input-tokens-mean=20"),
        *(f"--output-tokens-mean={TOKENS}", "--output-tokens-mean-deterministic"),
        *["--streaming"] * streams,
    )
    assert server.metric("generated_tokens_total") - before == REQUESTS * TOKENS
    summary = json.loads(next(tmp_path.rglob("profile_export_genai_perf.json")).read_text())
    assert summary["request_count"]["avg"] == REQUESTS
    assert summary["output_sequence_length"]["avg"] == pytest.approx(TOKENS, abs=2)  # by its count
    assert ("inter_token_latency" in summary) == streams

    (experiment,) = json.loads(next(tmp_path.rglob("profile_export.json")).read_text())[
        "experiments"
    ]
    for request in experiment["requests"]:
        parts = [response["text_output"] for response in request["response_outputs"]]
        assert (len(parts) > 1) == streams
        if backend == "tensorrtllm":  # vLLM's default is to sample
            prompt = smol_tokenizer.encode(request["request_inputs"]["text_input"])
            ids = greedy(smol, prompt, TOKENS, min_new_tokens=TOKENS)
            assert "".join(parts) == smol_tokenizer.decode(ids, skip_special_tokens=True)
