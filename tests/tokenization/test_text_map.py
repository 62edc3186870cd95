"""Spans, and the map between tokens, bytes and characters, against naive versions."""

import itertools
import random

import numpy as np
import pyarrow as pa
import pytest
from families import BERT, GPT2, T5, random_texts, reference_ids, reference_of, tokenizer_of
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.documents import Documents
from tokenloom.spans import SPANS_TYPE, Spans
from tokenloom.tokenization.text_map import TextMap


def spans_of(rows):
    return Spans.from_arrow(pa.array(rows), "row {}".format)


@given(st.lists(st.none() | st.lists(st.lists(st.integers(0, 12), min_size=2, max_size=2).map(sorted))), st.booleans())
def test_merging(rows, touching):
    def naive(pairs):
        merged = []
        for begin, end in sorted(pair for pair in pairs or [] if pair[0] < pair[1]):
            if merged and begin < merged[-1][1] + touching:
                merged[-1][1] = max(merged[-1][1], end)
            else:
                merged.append([begin, end])
        return merged

    column = Spans.from_arrow(pa.array([[[1, 2]], *rows])[1:], str).merged(touching).to_arrow()
    assert (column.to_pylist(), column.type) == (list(map(naive, rows)), SPANS_TYPE)


@pytest.mark.parametrize(
    ("span", "message"),
    [
        ([1, 6], r"row 1: the span \[1, 6\] lies outside its 5 characters"),
        ([-1, 2], "row 1: .* lies outside"),
        ([3, 2], "row 1: .* ends before it begins"),
        ([1, 2, 3], "row 1: .* not a pair"),
        ([1, None], "row 1: .* not a pair"),
        (None, "row 1: .* not a pair"),
        ([1.5, 2], "whole numbers"),
    ],
)
def test_a_wrong_span_is_named(span, message):
    with pytest.raises(tl.TokenloomError, match=message):
        spans_of([[[0, 9]], [[0, 5], span]]).check_within(np.array([9, 5]), "row {}".format)


@pytest.mark.parametrize("name", [GPT2, T5, BERT, "llama2"])
def test_a_token_starts_where_the_text_before_it_ends(name):
    reference, rng = reference_of(name), random.Random(0)
    whole = reference_ids(name, random_texts(60))
    ids = whole + [each[rng.randrange(4) : -rng.randrange(1, 4)] for each in whole]  # cut in mid-word or mid-character
    mapped = TextMap(tokenizer_of(name), Documents.from_lists(ids))
    texts = reference.decode_batch(ids, False)
    assert mapped.lengths.tolist() == list(map(len, texts))
    starts = mapped.tokens_to_characters(spans_of([[[0, n + 1] for n in range(len(each))] for each in ids]))
    for row, (each, text) in enumerate(zip(ids, texts, strict=True)):
        before = reference.decode_batch([each[: n + 1] for n in range(len(each))], False)
        for prefix, (_, end) in zip(before, starts[row], strict=True):
            assert text[:end] == prefix or prefix.endswith("\ufffd") or not text.startswith(prefix)

    characters = spans_of([[[n, n + 1] for n in range(len(text))] for text in texts])
    in_bytes = mapped.characters_to_bytes(characters)
    for row, text in enumerate(texts):
        assert in_bytes[row] == list(
            itertools.pairwise(itertools.accumulate(map(len, map(str.encode, text)), initial=0))
        )
    tokens = mapped.bytes_to_tokens(in_bytes)
    held = mapped.tokens_to_bytes(tokens)
    assert (held.begins <= in_bytes.begins).all() and (held.ends >= in_bytes.ends).all()
    inner = mapped.tokens_to_bytes(Spans(tokens.begins + 1, tokens.ends - 1, tokens.offsets))
    assert (inner.begins > in_bytes.begins).all() and (inner.ends < in_bytes.ends).all()
