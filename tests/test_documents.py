"""`Documents` against a plain list of (ids, mask, spans)."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tokenloom.documents import Documents

PLAIN = st.lists(st.lists(st.tuples(st.integers(0, 999), st.booleans()), max_size=5), min_size=1, max_size=6).map(
    lambda documents: [([id for id, _ in each], [flag for _, flag in each], [[0, len(each)]]) for each in documents]
)


def in_bulk(plain):
    documents = Documents.from_lists([ids for ids, _, _ in plain])
    documents.loss_mask = np.array([flag for _, mask, _ in plain for flag in mask], np.bool_)
    documents.spans = {"chosen_spans": [np.array(spans) for _, _, spans in plain]}
    return documents


def as_plain(documents):
    masks = np.split(documents.loss_mask, documents.offsets[1:-1])
    spans = documents.spans["chosen_spans"]
    return [(documents[k].tolist(), masks[k].tolist(), spans[k].tolist()) for k in range(len(documents))]


@given(PLAIN, st.data())
def test_take_keeps_masks_and_spans(plain, data):
    indices = data.draw(st.lists(st.integers(0, len(plain) - 1), max_size=8))
    assert as_plain(in_bulk(plain).take(np.array(indices, np.int64))) == [plain[index] for index in indices]


@given(PLAIN, PLAIN, st.data())
def test_replace_and_join_keep_masks_and_spans(plain, others, data):
    indices = sorted(data.draw(st.sets(st.integers(0, len(plain) - 1), min_size=1, max_size=len(others))))
    expected = list((dict(enumerate(plain)) | dict(zip(indices, others, strict=False))).values())
    assert as_plain(in_bulk(plain).replace(np.array(indices), in_bulk(others[: len(indices)]))) == expected
    assert as_plain(Documents.join([in_bulk(plain), in_bulk(others)])) == plain + others


@given(PLAIN)
def test_markers_move_spans_and_only_the_closing_one_takes_loss(plain):
    expected = [([7, *ids, 8], [False, *mask, True], [[1, len(ids) + 1]]) for ids, mask, _ in plain]
    assert as_plain(in_bulk(plain).framed([7], [8], np.uint16)) == expected
