"""Named spans and preference pairs, in each format that we write."""

import dataclasses
import json

import numpy as np
import pytest

import tokenloom as tl
from tokenloom.corpus.stream import Stream
from tokenloom.documents import Documents
from tokenloom.shards.base import OpenOptions
from tokenloom.shards.description import DESCRIPTION
from tokenloom.shards.lookup import open_shard
from tokenloom.shards.writer import ShardWriter, TokenFacts, layout_of

FORMATS = ["megatron", "fast-llm"]
PAIRS = {"chosen_spans": [[(2, 4)], [(1, 3)], [(3, 5)]], "rejected_spans": [[(6, 10)], [(4, 10)], [(8, 10)]]}


def written(folder, format, spans, pairs=False):
    documents = Documents.from_lists([list(range(10))] * 3)
    documents.spans = {name: [np.array(each, int).reshape(-1, 2) for each in spans[name]] for name in spans}
    writer = ShardWriter(f"{folder}/shard", "train", format, TokenFacts("uint16", None, {}))
    writer.add(documents)
    description = dataclasses.replace(writer.commit()[0], pairs=pairs)
    (folder / f"shard{DESCRIPTION}").write_bytes(description.to_bytes())
    return open_shard(f"{folder}/shard{layout_of(format).named_by}", OpenOptions())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("spans", [PAIRS, {"rejected_spans": [[], [(0, 1), (5, 9)], []]}])
def test_spans_read_back(format, spans, tmp_path):
    shard = written(tmp_path, format, spans)
    found = {
        name: [list(map(tuple, pairs)) for pairs in each] for name, each in Stream.of(shard).read(0, 3).spans.items()
    }
    assert found == spans and not shard.holds_pairs
    assert "pairs" not in json.loads((tmp_path / f"shard{DESCRIPTION}").read_text())


@pytest.mark.parametrize("format", FORMATS)
def test_pairs_know_their_inner_bound(format, tmp_path):
    shard = written(tmp_path, format, PAIRS, pairs=True)
    assert shard.holds_pairs and shard.pair_bounds(np.array([2, 0, 1, 2])).tolist() == [5, 4, 3, 5]
    shard = written(tmp_path, format, PAIRS | {"chosen_spans": [[(2, 4)], [], [(3, 5)]]}, pairs=True)
    with pytest.raises(tl.TokenloomError, match="not one of chosen_spans for each"):
        shard.check_index()


def test_a_cut_file_of_spans_is_refused(tmp_path):
    written(tmp_path, "megatron", PAIRS)
    content = (tmp_path / "shard.spans").read_bytes()
    for length in range(len(content)):
        (tmp_path / "shard.spans").write_bytes(content[:length])
        with pytest.raises(tl.TokenloomError, match=r"shard\.spans: cut off or damaged"):
            tl.load(tmp_path / "shard")
