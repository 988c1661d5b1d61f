"""Tokenizing, stop words and streamed text, with byte-level and SentencePiece-style tokenizers."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from nereid import InvalidRequest
from nereid.model.checkpoint import open_checkpoint
from nereid.options import PromptOptions
from nereid.text.excerpts import Excerpter
from nereid.text.stops import StopFinder
from nereid.text.tokenizer import Tokenizer
from support.models import SMOL, user

TEXTS = st.lists(st.sampled_from([*"ab t\n", "the", "é", "語", "😀", "\ufffd"]), max_size=25).map(
    "".join
)
STRIDES = st.integers(1, 4)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def both(request, tiny):
    model = SMOL if request.param == "byte-level" else str(tiny[0])
    theirs = transformers.AutoTokenizer.from_pretrained(model)
    return Tokenizer(open_checkpoint(model).tokenizer), theirs


def streamed(tokenizer, ids, stride, stop_words=()):
    excerpter, stops = Excerpter(tokenizer), StopFinder(stop_words)
    pieces, unsent = [], []
    for count, token in enumerate(ids, 1):
        stopped = stops.add(tokenizer.token_bytes(token), may_stop=True)
        last = stopped or count == len(ids)
        unsent.append(token)
        if last or count % stride == 0:
            held = stops.held if stopped or not last else 0
            pieces.append(excerpter.next(unsent, held, last).text(tokenizer))
            unsent = []
        if last:
            break
    return pieces


def continuation(theirs, ids):
    anchor = theirs.encode("a", add_special_tokens=False)
    return theirs.decode(anchor + ids, skip_special_tokens=True)[1:]


@given(text=TEXTS, stride=STRIDES)
def test_chunks_join_to_the_whole_text(both, text, stride):
    ours, theirs = both
    ids = theirs.encode(text)
    assert "".join(streamed(ours, ids, stride)) == continuation(theirs, ids)


@given(
    text=TEXTS, stride=STRIDES, words=st.lists(TEXTS.map(lambda t: t[:3]).filter(bool), max_size=3)
)
def test_text_is_cut_before_the_stop_word_that_is_complete_first(both, text, stride, words):
    ours, theirs = both
    ids = theirs.encode(text)
    whole = continuation(theirs, ids)
    expected = whole
    for end in range(len(whole) + 1):
        if ending := [len(word) for word in words if whole[:end].endswith(word)]:
            expected = whole[: end - max(ending)]
            break
    assert "".join(streamed(ours, ids, stride, words)) == expected


def test_a_character_is_held_until_whole_and_a_cut_one_is_flushed_once(both):
    ours, theirs = both
    ids = theirs.encode("🦑", add_special_tokens=False)
    pieces = [piece.strip() for piece in streamed(ours, ids + ids[:-1], stride=1)]
    assert pieces == [""] * (len(ids) - 1) + ["🦑"] + [""] * (len(ids) - 2) + ["\ufffd"]


def test_every_token_of_a_byte_level_vocabulary_decodes_as_transformers_does(smol_tokenizer):
    ours = Tokenizer(open_checkpoint(SMOL).tokenizer)
    ids = list(range(len(smol_tokenizer)))
    assert "".join(streamed(ours, ids, 7)) == smol_tokenizer.decode(ids, skip_special_tokens=True)


def test_an_id_beyond_the_tokenizer_has_no_text(both):
    assert both[0].token_bytes(60000) == b""


def test_ids_are_those_of_transformers_with_one_bos(both):
    ours, theirs = both
    messages = [{"role": "system", "content": "be brief"}, *user("héllo {{ there }}")]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert ours.encode(messages) == expected
    assert ours.encode("the sea") == theirs.encode("the sea")


def test_truncation_keeps_the_end_and_any_bos(both):
    ours, theirs = both
    text = "one two three four five six seven"
    ids, bos = theirs.encode(text), theirs.encode("")
    assert ours.encode(text, PromptOptions(truncate=4)) == bos + ids[len(bos) - 4 :]
    assert ours.encode(text, PromptOptions(truncate=1)) == ids[-1:]
    assert ours.encode(text, PromptOptions(truncate=500)) == ids


def test_a_template_that_refuses_gives_its_reason(tiny):
    tokenizer = Tokenizer(open_checkpoint(str(tiny[0])).tokenizer)
    with pytest.raises(InvalidRequest, match=r"messages: .*no tools here"):
        tokenizer.encode([{"role": "tool", "content": ""}])
