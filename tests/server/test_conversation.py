import json

import pytest
from tritonclient.utils import InferenceServerException

from nereid_client import InvalidRequest, UnknownConversation
from support.models import greedy, user
from support.server import ENDLESS, RawStream, wait_until

QUESTIONS = ["My name is Ada.", "Name a sea animal.", "What is my name?"]


def assistant(text):
    return [{"role": "assistant", "content": text}]


def turn(raw, sequence_id, text, **flags):
    values = {"text_input": text, "max_tokens": 8, "return_num_input_tokens": True}
    raw.send("conversation", values, sequence_id=sequence_id, **flags)


def answer(raw):
    (response,) = raw.responses()
    return response["text_output"][0].decode(), response["num_input_tokens"][0]


def test_each_turn_equals_transformers_on_the_whole_transcript(client, smol, smol_tokenizer):
    transcript, previous = [{"role": "system", "content": "Answer like a sailor."}], 0
    with client.conversation(system="Answer like a sailor.") as conversation:
        for question in QUESTIONS:
            transcript += user(question)
            ids = smol_tokenizer.apply_chat_template(
                transcript, add_generation_prompt=True, return_dict=False
            )
            parts = list(conversation.stream(question, max_tokens=14))
            assert [token for part in parts for token in part.token_ids] == greedy(smol, ids, 14)
            assert parts[0].prompt_tokens == len(ids)
            assert parts[0].cached_tokens >= previous // 16 * 16
            transcript += assistant("".join(part.text for part in parts))
            previous = len(ids)


def test_turns_sent_at_once_run_in_order(server, client):
    with client.conversation() as conversation:
        replies = [conversation.generate(question, max_tokens=8) for question in QUESTIONS]
    with RawStream(server) as raw:
        for index, question in enumerate(QUESTIONS):
            turn(raw, 11, question, sequence_start=index == 0, sequence_end=index == 2)
        assert [answer(raw) for _ in QUESTIONS] == [(r.text, r.prompt_tokens) for r in replies]


def test_start_resets_and_end_frees(server):
    with RawStream(server) as raw:
        turn(raw, 12, QUESTIONS[0], sequence_start=True)
        first = answer(raw)
        wait_until(lambda: server.metric("conversations_open") == 1)
        turn(raw, 12, QUESTIONS[0], sequence_start=True, sequence_end=True)
        assert answer(raw) == first
        wait_until(lambda: server.metric("conversations_open") == 0)
        turn(raw, 12, QUESTIONS[1])
        with pytest.raises(InferenceServerException, match="START"):
            answer(raw)


def test_start_and_end_act_even_if_their_turn_has_a_bad_prompt_or_none(server):
    with RawStream(server) as raw:
        turn(raw, 14, QUESTIONS[0], sequence_start=True)
        first = answer(raw)
        with pytest.raises(InferenceServerException, match=r"\[invalid_request\] messages: "):
            raw.ask("conversation", {"messages": "[{"}, sequence_id=14, sequence_start=True)
        turn(raw, 14, QUESTIONS[0])
        assert answer(raw) == first
        raw.ask("conversation", {"stream": False}, sequence_id=14, sequence_end=True)
        wait_until(lambda: server.metric("conversations_open") == 0)


def test_conversations_do_not_mix(client):
    with client.conversation() as one, client.conversation() as other:
        said = one.generate(QUESTIONS[0], max_tokens=8).text
        other.generate("I am Bo, and I like trains.", max_tokens=8)
        reply = one.generate(QUESTIONS[2], max_tokens=8)
    whole = client.generate(user(QUESTIONS[0]) + assistant(said) + user(QUESTIONS[2]), max_tokens=8)
    assert (reply.token_ids, reply.prompt_tokens) == (whole.token_ids, whole.prompt_tokens)


def test_failed_and_cancelled_turns_leave_the_history_as_it_was(server, client):
    def disturb():
        with pytest.raises(InvalidRequest, match="top_p"):
            conversation.generate("Lost.", top_p=9)
        with pytest.raises(InvalidRequest, match="context holds"):
            conversation.generate(" a" * 9000)
        with pytest.raises(InvalidRequest, match="content"):
            conversation.generate([{"role": "user"}])
        for _ in conversation.stream("Also lost.", **ENDLESS):
            break
        for _ in conversation.stream("Finished, but not read.", max_tokens=2, speculation="off"):
            server.wait_until_idle()
            break

    with client.conversation(system="Be kind.") as conversation:
        disturb()
        said = conversation.generate(QUESTIONS[0], max_tokens=8).text
        disturb()
        reply = conversation.generate(QUESTIONS[2], max_tokens=8)
    transcript = [{"role": "system", "content": "Be kind."}, *user(QUESTIONS[0]), *assistant(said)]
    whole = client.generate(transcript + user(QUESTIONS[2]), max_tokens=8)
    assert (reply.token_ids, reply.prompt_tokens) == (whole.token_ids, whole.prompt_tokens)
    with pytest.raises(UnknownConversation):
        conversation.generate("Closed.")


def test_a_turn_cancelled_while_it_waits_is_left_out(server, client):
    with RawStream(server) as raw:
        raw.send(
            "conversation",
            {"text_input": "Go.", "stream": True} | ENDLESS,
            sequence_id=13,
            sequence_start=True,
        )
        next(raw.responses())
        with RawStream(server) as second:
            turn(second, 13, "Lost.")
            for _ in zip(range(40), raw.responses(), strict=False):
                pass
        for _ in zip(range(40), raw.responses(), strict=False):
            pass
    with RawStream(server) as raw:
        turn(raw, 13, QUESTIONS[0], sequence_end=True)
        assert answer(raw)[1] == client.generate(user(QUESTIONS[0]), max_tokens=1).prompt_tokens


def test_sequence_generator_can_be_called_alone(server, client):
    values = {"messages": json.dumps(user(QUESTIONS[0])), "max_tokens": 8}
    with RawStream(server) as raw:
        (response,) = raw.ask(
            "sequence_generator", values, sequence_id="own", sequence_start=True, sequence_end=True
        )
    expected = client.generate(user(QUESTIONS[0]), max_tokens=8).token_ids
    assert response["output_ids"][0].tolist() == expected
