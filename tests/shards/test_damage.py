"""Stored files that are damaged, replaced, or never came."""

import gc
import json
import os
import pickle
import struct

import numpy as np
import pytest
from helpers import documents_of, prepared, some_texts, texts_of

import tokenloom as tl
from tokenloom.datasets.dataset import node_of
from tokenloom.shards.base import OpenOptions
from tokenloom.shards.lookup import open_shard
from tokenloom.shards.origins import origins_of
from tokenloom.storage import random_access

STEM = "train-000000-00000"
PAIRS = [{"ask": f"q{n}", "reply": "a" * n} for n in range(1, 4)]
MASKED = {"prompt_field": "ask", "completion_field": "reply"}
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 7340032\n"


def flips_of(path):
    """Leaves the file with one bit flipped at a time: one in each byte."""
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 5]) + whole[at + 1 :])
        yield
    path.write_bytes(whole)


def test_a_flipped_bit_in_a_description_is_an_error_or_leaves_the_mask(tmp_path):
    stem = prepared(tmp_path / "data", PAIRS, **MASKED) / STEM
    right, errors = [False] * 2 + [True] * 2, 0
    for _ in flips_of(stem.with_suffix(".tokenloom.json")):
        try:
            assert open_shard(str(stem), OpenOptions()).loss_mask(0, 4).tolist() == right
        except tl.TokenloomError as error:
            errors += STEM in str(error)
    assert errors > 300


def test_any_flipped_bit_in_origins_is_an_error(tmp_path):
    stem = prepared(tmp_path / "data", some_texts(3)) / STEM
    shard = open_shard(str(stem), OpenOptions())
    for _ in flips_of(stem.with_suffix(".origins.json")):
        with pytest.raises(tl.TokenloomError, match=r"origins\.json: damaged"):
            origins_of(shard)
    assert origins_of(shard)[2] == (str(tmp_path / "data.jsonl"), "line", 3)


def test_origins_of_many_documents_at_once(tmp_path):
    folder = prepared(tmp_path / "data", some_texts(60), shard_size=700, splits="train=1,test=1")
    lines = {text: line for line, text in enumerate(some_texts(60), 1)}
    rows = []
    for shard in node_of(tl.load(folder)).shards:
        names, places, found = origins_of(shard).take(np.arange(shard.num_documents))
        assert {names[place] for place in places} == {str(tmp_path / "data.jsonl")}
        rows += found.tolist()
    assert rows == [lines[text] for text in texts_of(folder)]


def test_the_remedy_for_a_damaged_description_mends_it(tmp_path):
    texts = some_texts(20)
    description = prepared(tmp_path / "data", texts) / f"{STEM}.tokenloom.json"
    description.write_text(json.dumps(json.loads(description.read_text()) | {"files": None}))
    with pytest.raises(tl.TokenloomError, match=r"files is null instead of an object.*delete it and run the same"):
        tl.load(tmp_path / "data")
    description.unlink()
    tl.prepare(tmp_path / "data.jsonl", tmp_path / "data", tokenizer="bytes")
    assert texts_of(tmp_path / "data") == texts


@pytest.fixture(params=["mapped", "plain reads", "past the limit of maps", "in another process"])
def opened(request, monkeypatch):
    """Loads a dataset that reads its files in one of these ways."""
    if request.param == "past the limit of maps":
        monkeypatch.setattr(random_access, "_MAPS", random_access.Allowance(lambda: 1))

    def load(path):
        dataset = tl.load(path, mmap=request.param != "plain reads")
        dataset.document(0)
        return pickle.loads(pickle.dumps(dataset)) if request.param == "in another process" else dataset

    return load


@pytest.mark.parametrize("format", ["megatron", "fast-llm"])
def test_replaced_shards_give_the_old_data_or_an_error(opened, format, tmp_path):
    options = {"shard_size": 60, "format": format, **MASKED}
    folder = prepared(tmp_path / "data", [{"ask": "aa", "reply": "b"}] * 6, **options)
    dataset, errors = opened(folder), 0
    prepared(folder, [{"ask": "c", "reply": "dd"}] * 6, overwrite=True, **options)
    for index in range(6):
        for read, old in [(dataset.document, [97, 97, 98, 256]), (dataset.loss_mask, [False, False, True, True])]:
            try:
                assert read(index).tolist() == old
            except tl.TokenloomError as error:
                errors += "replaced or changed after it was opened. Load the dataset again" in str(error)
    assert errors and texts_of(folder) == ["cdd"] * 6


def test_the_same_bytes_under_new_metadata_are_read_on(opened, tmp_path):
    folder = prepared(tmp_path / "data", some_texts(30), shard_size=500)
    right, dataset = documents_of(tl.load(folder)), opened(folder)
    for path in folder.glob("train-*"):
        os.utime(path, (1, 1))
        path.chmod(0o400)
    assert documents_of(dataset) == right


def test_a_dropped_dataset_closes_its_files_after_locate(tmp_path):
    folder = prepared(tmp_path / "data", some_texts(30), shard_size=500)
    gc.collect()
    before = len(os.listdir("/dev/fd"))
    samples = tl.load(folder).samples(64)
    assert all(len(samples[n]) and samples.locate(n)[0].row for n in range(len(samples)))
    assert len(os.listdir("/dev/fd")) > before
    del samples
    gc.collect()
    assert len(os.listdir("/dev/fd")) == before


@pytest.mark.parametrize("suffix", [".bin", ".idx", ".mask", ".tokenloom.json"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_git_lfs_pointer_in_the_place_of_one_of_our_files(suffix, line_end, tmp_path):
    folder = prepared(tmp_path / "data", PAIRS, **MASKED)
    (folder / (STEM + suffix)).write_bytes(POINTER.replace("\n", line_end).encode())
    with pytest.raises(tl.TokenloomError, match=f"{STEM}{suffix} is a Git LFS pointer.*7,340,032.*git lfs pull"):
        tl.load(folder)


@pytest.mark.parametrize("name", ["a.npy", "a.bin", "a.ds", "a.fast_llm_dataset"])
@pytest.mark.parametrize("dtype", [None, "uint8"])
def test_a_git_lfs_pointer_is_never_read_as_tokens(name, dtype, tmp_path):
    (tmp_path / name).write_text(POINTER)
    with pytest.raises(tl.TokenloomError, match=f"{name} is a Git LFS pointer"):
        tl.load(tmp_path / name, dtype=dtype)


def test_a_text_that_quotes_a_pointer_is_read(tmp_path):
    (tmp_path / "a.npy").write_text(POINTER + "is what a pointer looks like")
    assert bytes(tl.load(tmp_path / "a.npy", dtype="uint8").document(0).tolist()).endswith(b"looks like")


def test_an_index_that_neox_merged_has_a_document_for_each_sequence(tmp_path):
    documents = [[1, 2, 3], [4], [5, 6]]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 3, 1)
    (tmp_path / "merged.idx").write_bytes(header + struct.pack("<3i3qq", 3, 1, 2, 0, 6, 8, 0))
    (tmp_path / "merged.bin").write_bytes(struct.pack("<6H", 1, 2, 3, 4, 5, 6))
    assert documents_of(tl.load(tmp_path / "merged")) == documents
    assert tl.verify(tmp_path / "merged")["shards"] == 1
    assert tl.discover(tmp_path)["data_path"] is None  # Megatron checks the table
