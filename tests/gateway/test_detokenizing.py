"""From token ids to text, for a stream and for the gateway's vocabulary."""

from hypothesis import given
from hypothesis import strategies as st

from nereid.text.excerpts import Excerpter
from nereid.text.stops import StopFinder
from nereid.text.tokenizer import Tokenizer, TokenizerData
from support.models import sentencepiece_style_tokenizer

REFERENCE = sentencepiece_style_tokenizer()
TOKENIZER = Tokenizer(TokenizerData(REFERENCE.backend_tokenizer.to_str(), None, {}))


@given(st.lists(st.lists(st.sampled_from(["a", "b", "é", "<s>"]), min_size=1), min_size=1))
def test_special_tokens_keep_their_places_among_held_text(chunks):
    excerpter, stops, text = Excerpter(TOKENIZER), StopFinder(["aabéz"]), ""
    for at, chunk in enumerate(chunks, 1):
        pieces = [x for each in chunk for x in (["<0xC3>", "<0xA9>"] if each == "é" else [each])]
        ids, is_last = REFERENCE.convert_tokens_to_ids(pieces), at == len(chunks)
        stops.add(b"".join(map(TOKENIZER.token_bytes, ids)), may_stop=True)
        excerpt = excerpter.next(ids, 0 if is_last else stops.held, is_last)
        text += excerpt.text(TOKENIZER, with_special=True)
    assert text == "".join(map("".join, chunks))


def test_the_vocabulary_spells_a_text():
    tokens = [TOKENIZER.vocabulary()[token] for token in REFERENCE.encode("the 海 is near")]
    assert b"".join(data for data, _ in tokens).decode() == "<s> the 海 is near"
    assert [data for data, is_special in tokens if is_special] == [b"<s>"]
