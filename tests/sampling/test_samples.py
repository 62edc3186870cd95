import pickle
import shutil
import struct
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from helpers import contents, prepared, some_texts, stream_of

import tokenloom as tl
from tokenloom.corpus import address_space
from tokenloom.shards import base

TEXTS = some_texts(200)
STREAM = stream_of(TEXTS)


def windows(stream, seq_len):
    return [stream[start : start + seq_len + 1] for start in range(0, len(stream) - seq_len, seq_len)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("samples") / "web", TEXTS, shard_size=300)


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("seq_len", [1, 16, 700, len(STREAM) - 1])
def test_a_pass_is_the_joined_stream(folder, seq_len, mmap):
    dataset = tl.load(folder, mmap=mmap)
    assert [row.tolist() for row in dataset.samples(seq_len, shuffle=False)] == windows(STREAM, seq_len)
    assert sorted(dataset.samples(seq_len, seed=3)[:].tolist()) == sorted(windows(STREAM, seq_len))


def test_later_epochs_are_fresh_cuts_of_the_ring(folder):
    dataset = tl.load(folder)
    per_epoch = len(dataset.samples(32))
    samples = dataset.samples(32, num_samples=4 * per_epoch)
    assert samples[:per_epoch].tolist() == dataset.samples(32)[:].tolist() != dataset.samples(32, seed=1)[:].tolist()
    assert samples[:7].tolist() == dataset.samples(32, num_samples=7)[:].tolist()
    starts = {tuple((STREAM * 2)[start : start + 33]): start for start in range(len(STREAM))}
    epochs = np.array([starts[tuple(row)] for row in samples[:].tolist()]).reshape(4, -1)
    for epoch in epochs:
        gaps = np.diff(np.sort(epoch), append=epoch.min() + len(STREAM))
        assert Counter(gaps.tolist())[32] >= per_epoch - 1
    assert len({tuple(np.argsort(epoch)) for epoch in epochs}) == len({frozenset(epoch) for epoch in epochs}) == 4
    in_order = dataset.samples(32, shuffle=False, num_samples=2 * per_epoch)
    assert in_order[:].tolist() == 2 * windows(STREAM, 32)


def test_indexing(folder):
    dataset = tl.load(folder)
    samples = dataset.samples(8)
    assert samples.take([5, -1, 5]).tolist() == [samples[n].tolist() for n in (5, len(samples) - 1, np.int32(5))]
    assert samples.take([]).shape == (0, 9)
    for look_up in (lambda: samples[len(samples)], lambda: dataset.document(200), lambda: samples.locate(10**9)):
        with pytest.raises(IndexError, match="out of range") as raised:
            look_up()
        assert isinstance(raised.value, tl.TokenloomError)
    for wrong in (lambda: samples[1.5], lambda: dataset.samples(0), lambda: dataset.samples(8, packing="bestfit")):
        with pytest.raises(tl.TokenloomError):
            wrong()
    with pytest.raises(tl.TokenloomError, match=f'"web" has {len(STREAM):,} tokens.* needs {len(STREAM) + 1:,}'):
        dataset.samples(len(STREAM))


def test_reading_writes_nothing_and_hands_out_copies(folder):
    before = contents(folder)
    dataset = tl.load(folder)
    samples = dataset.samples(8, shuffle=False)
    samples[0][:], dataset.document(0)[:] = 0, 0
    assert samples[0].tolist() == STREAM[:9] and contents(folder) == before


def test_order_does_not_depend_on_path_format_or_process(folder, tmp_path):
    expected = tl.load(folder).samples(16, seed=5)
    other_format = prepared(tmp_path / "other", TEXTS, shard_size=300, format="fast-llm")
    for path in (shutil.copytree(folder, tmp_path / "moved"), other_format):
        assert np.array_equal(tl.load(path).samples(16, seed=5)[:], expected[:])
    expected.locate(3)
    assert np.array_equal(pickle.loads(pickle.dumps(expected))[:], expected[:])


@pytest.mark.parametrize("small_index", [0, 1 << 17])
def test_locate_leads_back_to_the_input_lines(folder, monkeypatch, small_index):
    monkeypatch.setattr(base, "_SMALL_INDEX_DOCUMENTS", small_index)
    samples = tl.load(folder).samples(90, num_samples=150)
    for index in range(0, 150, 2):
        rebuilt = []
        for piece in samples.locate(index):
            assert (piece.dataset, piece.source, piece.position) == ("web", f"{folder}.jsonl", len(rebuilt))
            assert tl.load(piece.shard).document(piece.document).tolist() == stream_of([TEXTS[piece.row - 1]])
            rebuilt += stream_of([TEXTS[piece.row - 1]])[piece.begin : piece.end]
        assert rebuilt == samples[index].tolist()


def write_megatron(prefix, lengths):
    """An index, and a sparse file of zeros for its tokens."""
    lengths = np.array(lengths, np.int64)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    arrays = [lengths.astype("<i4"), 2 * (np.cumsum(lengths) - lengths), np.arange(len(lengths) + 1)]
    prefix.with_suffix(".idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    with prefix.with_suffix(".bin").open("wb") as file:
        file.truncate(2 * lengths.sum())


def test_offsets_past_32_bits(tmp_path):
    write_megatron(tmp_path / "big", [2**30] * 5 + [9])
    with (tmp_path / "big.bin").open("r+b") as file:
        file.seek(2 * 5 * 2**30)
        file.write(np.arange(1, 10, dtype="<u2").tobytes())
    for mmap in (True, False):
        dataset = tl.load(tmp_path / "big", mmap=mmap)
        samples = dataset.samples(8, shuffle=False)
        assert dataset.document(5).tolist() == samples[-1].tolist() == list(range(1, 10))
        assert [(piece.document, piece.begin) for piece in samples.locate(-2)] == [(4, 2**30 - 8), (5, 0)]


def test_thousands_of_shards_under_a_low_limit_of_open_files(tmp_path):
    for number in range(2000):
        (tmp_path / f"{number:05d}.npy").write_bytes(np.full(5, number, "<u2").tobytes())
    script = f"""
import resource, numpy as np, tokenloom as tl
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
tl.discover({str(tmp_path)!r}, "blend.yaml", dtype="uint16")
rows = tl.load("blend.yaml").samples(5)[:]
assert sorted(rows[:, 0]) == list(range(1999)) and (rows[:, 5] == rows[:, 0] + 1).all()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.parametrize("shuffle", [True, "documents", False])
def test_a_cold_disk_is_asked_for_just_the_shuffled_rows(folder, monkeypatch, shuffle):
    asked = []

    def expect(shard, starts, lengths):
        asked.extend(
            token
            for start, length in zip(starts, lengths, strict=True)
            for token in shard.tokens.slice(start, start + length)
        )

    monkeypatch.setattr(address_space, "reads_reach_the_disk", lambda: True)
    monkeypatch.setattr(base.Shard, "expect", expect)
    rows = tl.load(folder).samples(32, shuffle=shuffle)[:9]
    assert sorted(asked) == (sorted(rows.ravel()) if shuffle else [])
