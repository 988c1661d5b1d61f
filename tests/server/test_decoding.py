"""Every way of decoding, through Triton."""

import asyncio
import json
import re

import pytest
import torch

from nereid_client import AsyncClient, InvalidRequest
from support.models import PASSAGE, greedy, user
from support.server import RawStream

QUESTION = user("What is the capital of France?")
ECHO = f"{PASSAGE[:150]}\n{PASSAGE[:40]}"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "big": {"type": "boolean"}},
    "required": ["city", "big"],
    "additionalProperties": False,
}
GUIDED = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": SCHEMA}
MODES = [
    (QUESTION, {"speculation": "off"}),
    ("The sea", {"temperature": 1, "seed": 1, "min_p": 0.05, "num_return_sequences": 2}),
    (QUESTION, {"beam_width": 3, "num_return_sequences": 2}),
    ("The sea", {"beam_width": 2, "stop_words": ["of the"]}),
    (QUESTION, GUIDED | {"speculation": "ngram"}),
    (QUESTION, GUIDED | {"beam_width": 2}),
    (ECHO, {"speculation": "ngram"}),
    (ECHO, {"speculation": "lookahead", "temperature": 0.6, "seed": 2}),
    (ECHO, {"speculation": "jacobi", "draft_length": 3, "bad_words": ["estuary"]}),
]


def sequences(reply):
    return [(s.text, s.token_ids, s.log_probs, s.finish_reason) for s in (reply, *reply.others)]


def test_all_modes_in_flight_together_equal_each_alone(server, client):
    shared = {"max_tokens": 20, "return_log_probs": True, "return_details": True}
    alone = [client.generate(prompt, **own, **shared) for prompt, own in MODES]

    async def streamed(other, prompt, own):
        joined = {}
        async for part in other.stream(prompt, **own, **shared):
            text, ids, log_probs, _ = joined.get(part.index, ("", [], [], ""))
            new = text + part.text, ids + part.token_ids, log_probs + part.log_probs
            joined[part.index] = *new, part.finish_reason
        return [joined[index] for index in sorted(joined)]

    async def together():
        async with AsyncClient(server.url) as other:
            return await asyncio.gather(*(streamed(other, *mode) for mode in MODES))

    assert asyncio.run(together()) == list(map(sequences, alone))
    assert json.loads(alone[4].text).keys() == json.loads(alone[5].text).keys() == {"city", "big"}
    assert alone[0].details.num_drafted_tokens == 0
    assert alone[6].details.num_accepted_tokens > 10
    assert "estuary" in alone[6].text
    assert "estuary" not in alone[8].text
    assert server.metric("drafted_tokens_total") > server.metric("accepted_tokens_total") > 10


def test_beams_come_as_padded_rows_and_equal_transformers(server, smol, smol_tokenizer):
    ids = smol_tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_dict=False
    )
    theirs = smol.generate(
        torch.tensor([ids]),
        attention_mask=torch.ones(1, len(ids)),
        num_beams=3,
        num_return_sequences=3,
        max_new_tokens=14,
        return_dict_in_generate=True,
        output_scores=True,
    )
    expected = theirs.sequences[:, len(ids) :].masked_fill(theirs.beam_indices < 0, -1)
    values = {"messages": json.dumps(QUESTION), "max_tokens": 14, "return_log_probs": True}
    with RawStream(server) as raw:
        (response,) = raw.ask("ensemble", values | {"beam_width": 3, "num_return_sequences": 3})
    assert response["output_ids"].tolist() == expected.tolist()
    assert response["sequence_length"].tolist() == (expected >= 0).sum(1).tolist()
    assert response["beam_score"] == pytest.approx(theirs.sequences_scores.tolist(), abs=1e-4)
    assert response["cum_log_probs"] / response["sequence_length"] == pytest.approx(
        response["beam_score"], abs=1e-4
    )
    assert {len(rows) for rows in response.values()} == {3}


def test_beams_with_a_stop_string_equal_transformers(client, smol, smol_tokenizer):
    prompt = "The keeper climbed the"
    stops = {"stop_strings": [" and"], "tokenizer": smol_tokenizer}
    expected = greedy(smol, smol_tokenizer.encode(prompt), 16, num_beams=3, **stops)
    parts = list(client.stream(prompt, beam_width=3, max_tokens=16, stop_words=[" and"]))
    assert [token for part in parts for token in part.token_ids] == expected
    assert "".join(part.text for part in parts) + " and" == smol_tokenizer.decode(expected)


def test_details(client, smol, smol_tokenizer):
    asked = {"num_top_log_probs": 2, "return_prompt_log_probs": True, "return_details": True}
    options = {"temperature": 1, "max_tokens": 5, "return_log_probs": True} | asked
    reply = client.generate(PASSAGE[:120], **options)
    ids = smol_tokenizer.encode(PASSAGE[:120])
    truth = smol(torch.tensor([ids + reply.token_ids])).logits[0].log_softmax(-1)
    assert reply.prompt_ids == ids
    expected = truth[range(len(ids) - 1), ids[1:]].tolist()
    assert reply.prompt_log_probs == pytest.approx([0, *expected], abs=1e-3)
    best = truth[len(ids) - 1 : -1].topk(2).indices
    assert [list(top) for top in reply.top_log_probs] == best.tolist()
    assert reply.cum_log_prob == pytest.approx(sum(reply.log_probs), abs=1e-4)

    parts = list(client.stream(PASSAGE[:120], seed=reply.details.used_seed, **options))
    assert parts[0].prompt_log_probs == reply.prompt_log_probs
    assert [top for part in parts for top in part.top_log_probs] == reply.top_log_probs
    assert parts[-1].details.total_ms >= parts[-1].details.first_token_ms > 0


def test_a_supplied_draft_with_logits(client):
    truth = client.generate("The sea", max_tokens=4).token_ids
    logits = torch.zeros(3, 49152).numpy()
    draft = {"draft_input_ids": truth[:3], "draft_logits": logits, "return_details": True}
    reply = client.generate("The sea", max_tokens=4, temperature=1, top_k=9, seed=0, **draft)
    assert (reply.token_ids[:3], reply.details.num_steps) == (truth[:3], 1)


def test_a_conversation_keeps_the_first_sequence_and_a_continued_message(client):
    start = [*user("Name a colour."), {"role": "assistant", "content": "I choose"}]
    regex = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": " (red|blue)"}
    with client.conversation() as conversation:
        colour = conversation.generate(
            start, chat_template_kwargs={"continue_final_message": True}, **regex
        )
        with pytest.raises(InvalidRequest, match="unclosed group"):
            conversation.generate("Lost.", **regex | {"guided_decoding_guide": "("})
        why = conversation.generate("Why?", beam_width=2, num_return_sequences=2, max_tokens=6)
        last = conversation.generate("Sure?", max_tokens=6, return_prompt_log_probs=True)
    assert re.fullmatch(" (red|blue)", colour.text)
    start[1]["content"] += colour.text
    transcript = [*start, *user("Why?"), {"role": "assistant", "content": why.text}, *user("Sure?")]
    whole = client.generate(transcript, max_tokens=6, return_prompt_log_probs=True)
    assert (last.prompt_ids, last.token_ids) == (whole.prompt_ids, whole.token_ids)


def test_over_http(server):
    body = {"text_input": "The sea", "max_tokens": 3, "beam_width": 2, "num_return_sequences": 2}
    body |= {"num_top_log_probs": 1, "logit_bias_ids": [5, 6], "logit_bias_weights": [1, -1.5]}
    with server.http("/v2/models/ensemble/generate", body) as answer:
        assert len(set(json.load(answer)["text_output"])) == 2
