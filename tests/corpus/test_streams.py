"""Streams of shards and of selections, against plain lists."""

import pickle
import shutil

import numpy as np
import pytest
from helpers import documents_of
from hypothesis import given
from hypothesis import strategies as st
from numbered import numbered, some_lengths

import tokenloom as tl
from tokenloom.arrays import offsets_of
from tokenloom.corpus import read_runs
from tokenloom.corpus.document_list import ListFingerprint
from tokenloom.corpus.document_set import overlap_test
from tokenloom.corpus.stream import Stream
from tokenloom.datasets.dataset import node_of
from tokenloom.storage.random_access import Access, StoredArray, StoredFile


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return numbered(tmp_path_factory.mktemp("streams") / "ids", some_lengths(40), shard_size=900)


def tokens_in(shard, document):
    return shard.tokens.slice(*shard.offset_range(document, document + 1)).tolist()


def check(stream, expected):
    everything, lengths = np.arange(len(expected)), list(map(len, expected))
    assert (stream.num_documents, stream.num_tokens) == (len(expected), sum(lengths))
    assert stream.document_lengths().tolist() == stream.lengths_of(everything).tolist() == lengths
    assert stream.offsets(np.arange(len(expected) + 1)).tolist() == offsets_of(lengths).tolist()
    assert stream.document_at(np.arange(sum(lengths))).tolist() == np.repeat(everything, lengths).tolist()
    located = zip(*stream.locate(everything), strict=True)
    assert [tokens_in(stream.shards[place], n) for place, n in located] == expected
    assert [stream.tokens_of(n).tolist() for n in everything] == expected
    walked = [each.holder.tokens.slice(each.first_token, each.end_token) for each in stream.stretches()]
    assert [token for tokens in walked for token in tokens] == [token for ids in expected for token in ids]
    if expected:
        for documents, wanted in [
            (stream.read(0, len(expected)), expected),
            (stream.take(everything[::-2]), expected[::-2]),
        ]:
            assert [documents[n].tolist() for n in range(len(documents))] == wanted
        begins, ends = stream.offsets(np.stack([everything, everything + 1]))
        inner = stream.take_parts(everything, np.minimum(begins + 1, ends), ends)
        assert [inner[n].tolist() for n in everything] == [ids[1:] for ids in expected]
        joined, begins = [token for ids in expected for token in ids], np.arange(0, stream.num_tokens - 30, 17)
        if len(begins):
            across = stream.take_parts(None, begins, begins + 30)
            assert [across[n].tolist() for n in range(len(begins))] == [joined[at : at + 30] for at in begins]


@given(st.data())
def test_any_nesting_of_selections_slices_and_joins(dataset, data):
    made = [(node_of(dataset).stream, documents_of(dataset))]
    for step in data.draw(st.lists(st.sampled_from(["select", "slice", "join"]), min_size=1, max_size=5)):
        stream, documents = made[-1]
        if step == "select":
            picks = data.draw(st.lists(st.sampled_from(range(len(documents))), max_size=20)) if documents else []
            made.append((stream.select(picks), [documents[n] for n in picks]))
        elif step == "slice":
            first, end = sorted(data.draw(st.integers(0, len(documents))) for _ in range(2))
            made.append((stream.slice(first, end), documents[first:end]))
        else:
            other, theirs = made[data.draw(st.integers(0, len(made) - 1))]
            made.append((Stream.join([stream, other]), documents + theirs))
    check(*made[-1])


def test_scattered_documents_are_read_across_gaps_or_apart(dataset, monkeypatch):
    monkeypatch.setattr(read_runs, "_GAP_TOKENS", 20)
    monkeypatch.setattr(read_runs, "_READ_TOKENS", 64)
    picks, documents = [39, 0, 2, 2, 3, 17, 9, 38], documents_of(dataset)
    check(node_of(dataset).stream.select(picks), [documents[n] for n in picks])


def stored(parent, path, picks, bounds, mmap=True, padding=0):
    path.write_bytes(bytes(padding) + np.array([*picks, *bounds], "<i8").tobytes())
    file = StoredFile(str(path), path.stat().st_size, Access(mmap=mmap))
    fingerprint = ListFingerprint(parent.fingerprint)
    for block in (picks[:2], picks[2:]):
        fingerprint.add(np.array(block))
    places = [(padding, len(picks)), (padding + 8 * len(picks), len(bounds))]
    return parent.listed(*(StoredArray(file, at, np.dtype("<i8"), count) for at, count in places), fingerprint.value)


@pytest.mark.parametrize("options", [{}, {"mmap": False}, {"padding": 3}])
def test_a_stored_list_is_the_same_stream_as_one_in_memory(dataset, tmp_path, options):
    parent, picks = node_of(dataset).stream, [7, 30, 7, 0, 39]
    expected = [dataset.document(n).tolist() for n in picks]
    stream = stored(parent, tmp_path / "list", picks, offsets_of(list(map(len, expected))), **options)
    check(pickle.loads(pickle.dumps(stream)), expected)
    assert (stream.fingerprint, stream.content_key) == (
        parent.select(picks).fingerprint,
        parent.select(picks).content_key,
    )
    assert stream.fingerprint != parent.select(picks[::-1]).fingerprint
    assert stream.fingerprint != parent.slice(0, 39).select([7, 30, 7, 0, 38]).fingerprint


def test_a_damaged_list_is_an_error_that_names_it(dataset, tmp_path):
    parent = node_of(dataset).stream
    right = offsets_of(parent.lengths_of(np.arange(3)))
    cases = [([0, 40, 2], right, "does not have"), ([0, -1, 2], right, "does not have")]
    for number, (picks, bounds, fault) in enumerate(
        [*cases, ([0, 1, 2], right + np.array([0, 1, 0, 0]), "token counts")]
    ):
        with pytest.raises(tl.TokenloomError, match=f"list{number}: damaged.*{fault}"):
            stored(parent, tmp_path / f"list{number}", picks, bounds).take(np.arange(3))


def test_matching_documents_through_other_datasets_and_copies(dataset, tmp_path):
    whole = node_of(dataset).stream
    copy = node_of(tl.load(shutil.copytree(whole.shards[0].path.rpartition("/")[0], tmp_path / "copy"))).stream
    both = Stream.join([whole, copy])

    def shared(stream, other):
        return np.flatnonzero(overlap_test(stream, other)(np.arange(stream.num_documents))).tolist()

    assert shared(whole.select([9, 3, 39, 9]), whole.slice(5, 40).select([4, 34, 0])) == [0, 2, 3]
    assert shared(whole, whole.select([])) == []
    assert shared(both, whole.select([3])) == [3, 43]  # a takedown reaches the copy
    assert shared(both, both.select([43])) == [43]  # of duplicates, one copy stays


def test_labels_tell_the_members_of_a_selections_parent_apart(dataset):
    whole = node_of(dataset).stream
    parent = Stream.join([whole.slice(0, 5).named("a", replace=True), whole.slice(5, 9).named("b", replace=True)])
    assert parent.select([6, 1]).named("good", replace=True).labels_of(np.arange(2)) == ["b", "a"]
    assert whole.select([6, 1]).named("good", replace=True).labels_of(np.arange(2)) == ["good", "good"]
