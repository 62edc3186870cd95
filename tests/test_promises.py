"""What every later release must keep: the public surface, seeded orders, and stored files. Add here; never change."""

import json
import shutil
from fractions import Fraction

import fsspec
import numpy as np
import pyarrow.parquet
import pytest
import xxhash
from families import DATA, GPT2, tokenizer_of
from helpers import prepared, texts_of
from surface import surface

import tokenloom as tl
from tokenloom.datasets.dataset import node_of
from tokenloom.integrations.torch import BatchDataset
from tokenloom.order.interleaving import Interleaving
from tokenloom.order.permutation import key_of, permute
from tokenloom.sampling.packed_in_groups import may_be_grouped

V1, V2 = DATA / "formats/v1", DATA / "formats/v2"
PAIRS = [{"prompt": f"{n} + {n} = ", "chosen": str(2 * n), "rejected": str(n), "score": n / 2} for n in range(1, 21)]
SUMS = [f"{n} + {n} = {2 * n}" for n in range(12)]
TEXTS = [f"document {n} " * (n % 7 + 1) for n in range(100)]


def test_the_public_surface_is_the_recorded_one():
    recorded, present = set((DATA / "surface.txt").read_text().splitlines()), set(surface())
    assert recorded - present == set(), "these were promised"
    assert present - recorded == set(), "these are new: make them private, or add them to surface.txt"


def checksum(rows):
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(rows, "<i8").tobytes())


def test_golden_arithmetic():
    assert permute(np.arange(10), 10, key_of(0)).tolist() == [1, 3, 8, 6, 0, 4, 7, 2, 9, 5]
    assert permute([0, 10**13], 10**14, key_of(-1, "x")).tolist() == [96215073961968, 42123038397874]
    mix = Interleaving(list(map(Fraction, [4, 4, 3, 1])))
    assert mix.locate(np.arange(12))[0].tolist() == [0, 2, 1, 0, 3, 1, 0, 2, 1, 0, 2, 1]


def test_golden_samples(tmp_path):
    ours = prepared(tmp_path / "ours", TEXTS, shard_size="2kB")
    foreign = DATA / "interop/megatron/uint16_text_document"
    members = [{"type": "file", "path": ours}, {"type": "memmap", "path": foreign}, {"type": "random", "vocab_size": 9}]
    stages = [{"from_tokens": "5k", "weights": [1, 2, 0]}]
    configs = [ours, foreign, {"type": "blended", "datasets": members, "weights": [0.5, 0.3, 0.2], "stages": stages}]
    found = [checksum(tl.load(config).samples(16, seed=7, num_samples=1000)[:]) for config in configs]
    assert found == ["5e657559d7f02c9c", "4998178170453aaf", "a1fd580533c2c910"]


def test_golden_splits_selections_and_fingerprints(tmp_path):
    held_out = texts_of(prepared(tmp_path / "out", TEXTS, splits="train=0.95,test=0.05", seed=3), split="test")
    assert list(map(TEXTS.index, held_out)) == [36, 62, 65, 69, 70]
    chunks = tl.load_chunks(TEXTS, tokenizer="bytes", n_ctx=16, n_documents=30, portion="random", n_samples=20, seed=2)
    assert checksum(chunks.input_ids) == "94e98a1c861d211c"
    assert tokenizer_of(GPT2).fingerprint == "a4e8dfdacde0953b"


@pytest.mark.parametrize(("name", "splits"), [("megatron", ["train", "test"]), ("fast-llm", ["train"])])
def test_version_1_folders_open_whole(name, splits):
    assert tl.verify(V1 / name)["shards_with_checksums"] > 1
    assert sorted(text for split in splits for text in texts_of(V1 / name, split=split)) == sorted(SUMS)
    dataset = tl.load(V1 / name)
    for index, text in enumerate(texts_of(V1 / name)):
        assert dataset.decode(dataset.document(index)[dataset.loss_mask(index)]) == text.split()[-1] + "<eos>"
    pieces = dataset.samples(dataset.num_tokens - 1, packing="concat").locate(0)
    lines = [SUMS.index(text) + 1 + (SUMS.index(text) >= 9) for text in texts_of(V1 / name)]  # line 10 was bad
    assert [(piece.source, piece.row) for piece in pieces] == [("/data/sample/sums.jsonl", line) for line in lines]


def test_version_1_configs_and_states_open_whole():
    assert texts_of(V1 / "discovered.yaml") == SUMS + texts_of(V1 / "megatron")
    samples = tl.load(V1 / "staged.yaml").samples(8, seed=1, num_samples=100, packing="concat")
    loader = tl.Loader(samples, 4)
    loader.load_state_dict(json.loads((V1 / "loader-state.json").read_text()))
    batch = next(iter(loader))
    assert (batch.step, checksum(batch.targets)) == (3, "5ff1d3a871322a73")
    batches = iter(BatchDataset(tl.Loader(samples, 4)))
    batches.load_state_dict(json.loads((V1 / "batch-dataset-state.json").read_text()))
    assert np.array_equal(next(batches)["targets"], batch.targets)


def prepare_pairs(out):
    fields = {"prompt_field": "prompt", "chosen_field": "chosen", "rejected_field": "rejected"}
    # In memory, so that the path is the same on every machine. Its date differs, as that of a copy does.
    with fsspec.open("memory://sample/pairs.jsonl", "w") as file:
        file.writelines(json.dumps(record) + "\n" for record in PAIRS)
    return tl.prepare("memory://sample/pairs.jsonl", out, tokenizer="bytes", keep="score", shard_size=800, **fields)


def test_version_2_folders_open_whole_and_are_finished_when_half_done(tmp_path):
    out = shutil.copytree(V2 / "half-finished", tmp_path / "out")
    committed = {path.name: path.stat().st_ino for path in out.glob("*.bin")}
    assert committed and not tl.info(out)["finished"]
    prepare_pairs(out)
    assert {name: (out / name).stat().st_ino for name in committed} == committed, "finished shards were made again"
    for folder in (V2 / "pairs", out):
        assert tl.verify(folder)["shards_with_checksums"] > len(committed)
        dataset = tl.load(folder)
        assert dataset.table()["score"].to_pylist() == [each["score"] for each in PAIRS]
        for record, row in zip(PAIRS, dataset.to_dataset("reward"), strict=True):
            assert [row[f"{side}_ids"] for side in ("chosen", "rejected")] == [
                [*(record["prompt"] + record[side]).encode(), 256] for side in ("chosen", "rejected")
            ]
        assert [dataset.spans(n)["chosen_spans"][0][0] for n in range(len(PAIRS))] == [
            len(record["prompt"].encode()) for record in PAIRS
        ]


def test_a_half_finished_export_is_finished(tmp_path):
    out = shutil.copytree(V2 / "half-exported", tmp_path / "out")
    (written,) = out.glob("*.parquet")
    inode = written.stat().st_ino
    tl.convert(V2 / "pairs", out, format="parquet", shard_size=300)
    assert written.stat().st_ino == inode
    assert pyarrow.parquet.read_table(out)["score"].to_pylist() == [each["score"] for each in PAIRS]


def test_golden_packing_in_groups(tmp_path):
    """At its real sizes: a source of 2^24 documents is packed at once, and one of a few more in groups."""
    records = [{"ids": [n % 251] * (1 + n * n % 37)} for n in range(1 << 15)]
    data = tl.load(prepared(tmp_path / "ours", records, tokenizer=None, ids_field="ids"))
    most = tl.load({"type": "concatenated", "datasets": [data] * 512})
    large = tl.load({"type": "concatenated", "datasets": [most, data.select(range(5000))]})
    assert [may_be_grouped(node_of(each).mix().sources[0], "best_fit") for each in (most, large)] == [False, True]
    samples = large.samples(32, packing="best_fit", seed=7, num_samples=10**9)
    assert checksum(samples.take([0, 1, 2, 500_000])) == "da5eb69111bb2f98"
    assert [piece.index for piece in samples.locate(500_001)] == [8713773, 8713481, 192749]


def test_golden_steered_run(tmp_path):
    data = tl.load(prepared(tmp_path / "ours", TEXTS, shard_size="2kB"))
    stages = [{"from_tokens": 640, "exclude": [data.select(range(0, 100, 3))]}]
    steered = tl.load({"type": "blended", "datasets": [data], "weights": [1], "stages": stages})
    found = [checksum(steered.samples(n, max_seq_len=32, seed=7, num_samples=200)[:]) for n in (8, 32)]
    assert found == ["4002a29b932f9439", "0e67c7289f5412cd"]
