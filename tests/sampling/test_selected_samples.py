"""A selection gives the rows that a copy of its documents would."""

import pickle

import numpy as np
import pytest
from helpers import prepared
from numbered import blend, numbered, rebuilt, some_lengths, whole_run

import tokenloom as tl
from tokenloom.corpus.address_space import _rejoined
from tokenloom.order.runs import Runs

PICKS = [*range(59, 0, -3), 5, 5, 6, 7, 0]


def masked(folder, numbers, **options):
    records = [{"prompt": f"question {n}" + "?" * (n % 7), "completion": f"answer {n}" * (1 + n % 4)} for n in numbers]
    return prepared(folder, records, prompt_field="prompt", completion_field="completion", **options)


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
@pytest.mark.parametrize("options", [{"mmap": True}, {"mmap": False}])
def test_batches_are_those_of_a_copy(tmp_path, packing, options):
    parent = tl.load(masked(tmp_path / "parent", range(60), shard_size=900), **options)
    copy = tl.load(masked(tmp_path / "copy", PICKS))
    twice = parent.select(range(59, -1, -1)).select([59 - n for n in PICKS])
    expected = whole_run(copy.samples(32, shuffle=False, packing=packing, overlong="split"))
    assert (expected.targets == -100).any()
    for selection in (parent.select(PICKS), twice):
        samples = pickle.loads(pickle.dumps(selection.samples(32, shuffle=False, packing=packing, overlong="split")))
        batch = whole_run(samples)
        for field in ("input_ids", "targets", "position_ids", "cu_seqlens"):
            assert np.array_equal(getattr(batch, field), getattr(expected, field)), field


def test_runs_are_copied_as_one_only_if_they_follow_each_other_in_both_a_row_and_a_shard():
    # Row, column, start, length and shard. After the first two come: a gap in the shard, the next row, another shard,
    # and a gap in the row.
    given = [(0, 0, 10, 2, 0), (0, 2, 12, 3, 0), (0, 5, 16, 3, 0), (1, 0, 19, 2, 0), (1, 2, 21, 2, 1), (1, 5, 23, 1, 1)]
    *fields, places = np.array(given[::-1]).T
    runs, places = _rejoined(Runs(*fields), places)
    assert list(zip(*runs, places, strict=True)) == [(0, 0, 10, 5, 0), *given[2:]]


def test_shards_of_different_widths_share_a_row(tmp_path):
    narrow, wide = numbered(tmp_path / "narrow", [3, 4]), numbered(tmp_path / "wide", [2, 5], first=70)
    joined = tl.load({"type": "concatenated", "datasets": [narrow, wide]})
    assert joined.select([2, 0, 3]).samples(7)[0].tolist() == [71000, 71001, 1000, 1001, 1002, 72000, 72001, 72002]


@pytest.mark.parametrize("settings", [{}, {"shuffle": "documents"}, {"packing": "best_fit"}], ids=str)
def test_a_piece_leads_to_its_document_its_input_line_and_its_columns(tmp_path, settings):
    lengths = some_lengths(60)
    first, unused = numbered(tmp_path / "first", lengths, shard_size=900, keep="size"), numbered(tmp_path / "no", [9])
    dataset = blend([unused, first.select(PICKS), first], [0, 1, 1])
    samples = dataset.samples(16, num_samples=60, **settings)
    for index in range(60):
        assert rebuilt(dataset, samples, index) == samples[index].tolist()
        for piece in samples.locate(index):
            assert dataset.document(piece.index)[0] == 1000 * piece.row
            assert (piece.source, piece.columns) == (str(tmp_path / "first.jsonl"), {"size": lengths[piece.row - 1]})
    assert unused.samples(4).locate(0)[0].columns == {}


def test_golden_order(tmp_path):
    samples = numbered(tmp_path / "ids", some_lengths(60)).select(PICKS).samples(16, seed=1, num_samples=1000)
    assert samples.take([0, 1, 2, 3, 500, 999])[:, 0].tolist() == [33024, 42017, 21007, 45001, 1021, 9002]


def test_an_empty_selection_cannot_be_sampled(tmp_path):
    dataset = numbered(tmp_path / "ids", [9, 9])
    for settings in ({}, {"packing": "best_fit"}, {"shuffle": "documents"}):
        with pytest.raises(tl.TokenloomError, match="has no documents"):
            dataset.select([]).samples(4, **settings)
    assert len(blend([dataset.select([]), dataset], [0, 1]).samples(4)) == 4
