"""Tokens become text as they come."""

import pytest

from MaxText.inference.text import StopTokens, TextStream
from MaxText.tokenizer.utf8 import ByteTokenizer


@pytest.mark.parametrize(
    ("ids", "stops", "expected"),
    [
        ([*"añ🧵b".encode()], [], ["a", "ñ", "🧵", "b"]),
        ([*b"a<x<end>b"], ["<end>"], ["a", "<x"]),
        ([*b"a<e", 257, 98], ["<end>"], ["a", "<e"]),
        ([*b"a!b"], [], ["a", "!"]),
    ],
)
def test_streamed_text_has_no_half_character_and_no_part_of_a_stop_string(ids, stops, expected):
    sent = []
    stream = TextStream(
        ByteTokenizer(), "ééééé!".encode(), stops, sent.append, StopTokens.of(ByteTokenizer(), [257, 33])
    )
    for token in ids:
        if stream.add(token):
            break
    assert (stream.close(), sent) == ("".join(expected), expected)
