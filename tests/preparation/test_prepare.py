import errno
import gzip
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from families import BERT, GPT2, HARD_TEXT, ROBERTA, T5, XLMR, reference_ids, tokenizer_of
from helpers import contents, documents_of, prepared, some_texts, texts_of, write_jsonl
from tokenizers import Tokenizer, models

import tokenloom as tl
from tokenloom import storage
from tokenloom.jobs.locks import locked
from tokenloom.preparation import worker
from tokenloom.storage.files import LocalStore
from tokenloom.tokenization.fast_path.engine import FastEncoder

TEXTS = some_texts(300)


@pytest.mark.parametrize(
    ("name", "options", "before", "after", "dtype"),
    [
        (GPT2, {}, [], [50256], np.uint16),
        (GPT2, {"bos": True, "eos": False}, [50256], [], np.uint16),
        (ROBERTA, {}, [0], [2], np.uint16),
        (ROBERTA, {"bos": False}, [], [2], np.uint16),
        (XLMR, {}, [0], [2], np.int32),
        (BERT, {"eos_token": "[SEP]"}, [101], [102], np.uint16),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_megatron_reads_the_reference_ids_from_our_shards(tmp_path, name, options, before, after, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    out = prepared(tmp_path / "out", HARD_TEXT, tokenizer=tokenizer_of(name), shard_size="50kB", **options)
    expected = [before + ids + after for ids in reference_ids(name, HARD_TEXT) if ids]
    shards = [IndexedDataset(str(index.with_suffix(""))) for index in sorted(out.glob("*.idx"))]
    assert len(shards) > 1 and {shard.index.dtype for shard in shards} == {dtype}
    assert [shard[n].tolist() for shard in shards for n in range(len(shard))] == expected
    assert all(shard.document_indices.tolist() == list(range(len(shard) + 1)) for shard in shards)
    assert documents_of(tl.load(out)) == expected


def test_eos_is_never_guessed(tmp_path):
    for options, message in [
        ({}, r"`eos_token` \(its special tokens: .*\[SEP\]"),
        ({"eos_token": "<x>"}, "not a token"),
    ]:
        with pytest.raises(tl.TokenloomError, match=message):
            prepared(tmp_path / "out", ["a"], tokenizer=tokenizer_of(BERT), **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("highest", "dtype"), [(65535, "uint16"), (65536, "int32")])
def test_the_width_follows_the_highest_id_even_of_an_added_token(tmp_path, highest, dtype):
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(highest)}, "0"))
    tokenizer.add_special_tokens(["<end>"])
    out = prepared(tmp_path / "out", ["7"], tokenizer=tokenizer, eos_token="<end>")
    assert (tl.info(out)["dtypes"], documents_of(tl.load(out))) == ([dtype], [[7, highest]])


def test_quoted_special_tokens(tmp_path, cli):
    source = write_jsonl(tmp_path / "a.jsonl", ["a<|endoftext|>b", "plain", "a </s> b"])
    outcome = cli("prepare", source, "--out", tmp_path / "text", "--tokenizer", GPT2)
    assert "kept as text: 1" in outcome.out and "Encoder: gigatoken" in outcome.out
    assert tl.load(tmp_path / "text").document(0).tolist().count(50256) == 1
    tl.prepare(source, tmp_path / "parsed", tokenizer=tokenizer_of(GPT2), parse_special_tokens=True)
    assert tl.load(tmp_path / "parsed").document(0).tolist() == [64, 50256, 65, 50256]
    outcome = cli("prepare", source, "--out", tmp_path / "t5", "--tokenizer", T5)
    assert "Warning: 1 documents quote" in outcome.err and "Unigram models have no fast path" in outcome.out
    assert tl.load(tmp_path / "t5").document(2).tolist() == [*reference_ids(T5, ["a </s> b"])[0], 1]


def test_the_audit_redoes_the_work_of_a_faulty_fast_path(tmp_path, monkeypatch):
    real, calls = FastEncoder.encode, []

    def faulty(self, texts):
        documents, with_stand_ins = real(self, texts)
        calls.append(None)
        if len(calls) > 4:  # after the probe and a few blocks
            documents.tokens = documents.tokens + 1
        return documents, with_stand_ins

    monkeypatch.setattr(FastEncoder, "encode", faulty)
    with pytest.warns(tl.TokenloomWarning, match="audit"):
        out = prepared(tmp_path / "out", TEXTS, tokenizer=tokenizer_of(GPT2), shard_size="1kB", eos=False)
    assert documents_of(tl.load(out)) == reference_ids(GPT2, TEXTS)


def test_splits_follow_the_text_alone(tmp_path):
    texts, shares = some_texts(2000), "train=0.9,validation=0.1"
    first = prepared(tmp_path / "first", texts + texts[:500], splits=shares)
    train, validation = texts_of(first), texts_of(first, split="validation")
    assert not set(train) & set(validation) and sorted(train + validation) == sorted(texts + texts[:500])
    assert 150 < len(set(validation)) < 250
    assert train == [text for text in texts + texts[:500] if text not in set(validation)]
    grown = prepared(tmp_path / "grown", some_texts(99, tag="new") + texts, splits={"validation": 1, "train": 9})
    assert set(texts_of(grown, split="validation")) & set(texts) == set(validation)
    reseeded = prepared(tmp_path / "reseeded", texts, splits=shares, seed=1)
    assert set(texts_of(reseeded, split="validation")) != set(validation)
    with pytest.raises(tl.TokenloomError, match='split "test" got none'):
        prepared(tmp_path / "empty", texts[:5], splits="train=1,test=1e-9")
    with pytest.raises(tl.TokenloomError, match='no split "tset"'):
        tl.load(first, split="tset")


@pytest.mark.parametrize("splits", ["train", "train=0", "a=1,A=1", "../a=1", "a=nan", "a=-1", "a=1e999999999"])
def test_senseless_splits_are_refused(tmp_path, splits):
    with pytest.raises(tl.TokenloomError, match="`splits`"):
        prepared(tmp_path / "out", TEXTS, splits=splits)


class Run:
    """One command over a large plain file, an archive and small files, with a bad line in each of the first two."""

    def __init__(self, root):
        self.root = root
        write_jsonl(root / "in/a.jsonl", [*TEXTS[:150], {"text": None}, *TEXTS[150:]])
        (root / "in/b.jsonl.gz").write_bytes(gzip.compress((root / "in/a.jsonl").read_bytes()))
        for number in range(3):
            write_jsonl(root / f"in/c{number}.jsonl", TEXTS[number : number + 1])
        self.options = {"tokenizer": "bytes", "shard_size": "5kB", "splits": "train=3,test=1", "on_error": "skip"}
        self("clean", workers=1)
        self.clean = contents(root / "clean")

    def __call__(self, out="out", **options):
        return tl.prepare(self.root / "in", self.root / out, **self.options | options)


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


def test_the_bytes_do_not_depend_on_workers(run):
    summary = run(workers=5)
    assert contents(run.root / "out") == run.clean
    assert (summary.records, summary.documents, summary.bad) == (605, 603, 2)
    assert [json.loads(line)["line"] for line in run.clean["skipped.jsonl"].splitlines()] == [151, 151]


def test_small_files_that_are_tokenized_together_keep_their_own_origins(tmp_path):
    origins, skipped = {}, []
    for number in range(150):
        first, second = f"{number} a", f"{number} b"
        if number % 7 < 2:
            path = tmp_path / f"in/{number:03}.txt"
            path.parent.mkdir(exist_ok=True)
            path.write_text(f"{first}\n\n0\n?\n\n{second}")
            origins |= {first: (str(path), 1), second: (str(path), 6)}
            skipped += [(str(path), 4)]
        else:
            path = write_jsonl(tmp_path / f"in/{number:03}.jsonl", ["", first, {"other": 1}, "0\n?", second])
            origins |= {first: (str(path), 2), second: (str(path), 5)}
            skipped += [(str(path), 3), (str(path), 4)]
    vocabulary, out = tl.Vocabulary("0123456789 ab\n"), tmp_path / "out"
    options = {"document_per": "paragraph", "splits": "train=3,test=1", "on_error": "skip", "eos": False}
    summary = tl.prepare(tmp_path / "in", out, tokenizer=vocabulary, **options)
    assert (summary.documents, summary.bad, summary.empty) == (300, len(skipped), len(skipped) - 150)
    listed = map(json.loads, (out / "skipped.jsonl").read_text().splitlines())
    assert [(each["file"], each["line"]) for each in listed] == skipped
    found = {}
    for split in ("train", "test"):
        dataset = tl.load(out, split=split)
        samples = dataset.samples(1, shuffle=False)
        for index in range(len(samples)):
            for piece in samples.locate(index):
                found[dataset.decode(dataset.document(piece.document))] = (piece.source, piece.row)
    assert found == origins


def test_a_full_disk_at_any_write_is_resumed_to_the_same_bytes(run, monkeypatch):
    real, written = LocalStore.publish, []

    def publish(self, staged, path):
        if len(written) == room:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(path)
        real(self, staged, path)

    monkeypatch.setattr(LocalStore, "publish", publish)
    room = None
    run("counted", workers=1)
    total = len(written)
    for limit in [*range(0, total - 6, 5), *range(total - 6, total)]:
        room, written[:] = limit, []
        with pytest.raises(tl.TokenloomError, match="Free some space"):
            run(f"out{limit}", workers=1)
        with pytest.raises(tl.TokenloomError, match="unfinished" if limit > 1 else "Check the path"):
            tl.load(run.root / f"out{limit}")
        room, written[:] = None, []
        run(f"out{limit}")
        assert contents(run.root / f"out{limit}") == run.clean
        assert len(written) <= total - limit + 9  # at most one chunk is done again


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_run_is_resumed(run, cli, stop):
    script = f"""
import math, os, signal
from tokenloom.cli import main
from tokenloom.storage import waiting
from tokenloom.preparation import worker
signal.signal(signal.SIGINT, signal.default_int_handler)
real, calls = worker._UnitWriter._add, []
def add(self, result):
    real(self, result)
    calls.append(None)
    if len(calls) == 6:
        os.kill(os.getpid(), {int(stop)})
        waiting.pause(math.inf)  # until the main thread has heard of it
worker._UnitWriter._add = add
main()
"""
    flags = [text for key, value in run.options.items() for text in (f"--{key.replace('_', '-')}", value)]
    command = ["prepare", run.root / "in", "--out", run.root / "out", "--workers", "1", *flags]
    stopped = subprocess.run([sys.executable, "-c", script, *command], capture_output=True, text=True)
    assert stopped.returncode in (-9, 130) and "Traceback" not in stopped.stderr
    assert "Missing units" in cli("info", run.root / "out").out
    finished = {path: path.stat().st_mtime_ns for path in (run.root / "out").glob("train-000000-*")}
    assert cli(*command).code == 0
    assert contents(run.root / "out") == run.clean
    assert finished and finished == {path: path.stat().st_mtime_ns for path in finished}


def test_a_write_that_fails_in_the_background_fails_the_commit(tmp_path, monkeypatch):
    faults = [OSError(errno.EIO, "Input/output error")]

    def fsync_that_reports_once(descriptor):
        if faults:
            raise faults.pop()

    monkeypatch.setattr(os, "fsync", fsync_that_reports_once)
    with pytest.raises(tl.TokenloomError, match="Input/output error"):
        storage.write_bytes(str(tmp_path / "large"), bytes(9 << 20))
    assert not list(tmp_path.iterdir())


def test_a_finished_folder_is_left_alone_and_a_deleted_shard_is_made_again(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(worker, "_UnitWriter", None)
        patch.setattr(LocalStore, "publish", None)
        assert run("clean").documents == 603
    for name in ("train-000001-00000.bin", "test.yaml"):
        (run.root / "clean" / name).unlink()
        run("clean")
        assert contents(run.root / "clean") == run.clean


def test_changes_are_noticed(run):
    with pytest.raises(tl.TokenloomError, match=r'setting "eos" differs.*`overwrite=True`'):
        run("clean", eos=False)
    with pytest.raises(tl.TokenloomError, match='`on_error="skip"`'):
        run("clean", on_error="fail")
    changed = run.root / "in/c0.jsonl"
    before = changed.stat()
    changed.write_bytes(changed.read_bytes().replace(b"0:", b"9:"))
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(tl.TokenloomError, match=r"c0.jsonl has changed"):
        run("clean")
    assert contents(run.root / "clean") == run.clean
    (run.root / "clean/notes.txt").write_text("mine")
    run("clean", overwrite=True, splits=None, shard_size="1MB")
    run("fresh", splits=None, shard_size="1MB")
    assert contents(run.root / "clean") == contents(run.root / "fresh") | {"notes.txt": b"mine"}


def test_a_failed_run_goes_on_once_its_input_is_mended_or_skipped(tmp_path):
    for out in ("mended", "skipped"):
        write_jsonl(tmp_path / "in/b.jsonl", [{"text": None}, "last"])
        inputs = [write_jsonl(tmp_path / f"{out}.jsonl", TEXTS), tmp_path / "in"]
        options = {"tokenizer": "bytes", "shard_size": "4kB", "workers": 1}
        with pytest.raises(tl.TokenloomError, match="line 1"):
            tl.prepare(inputs, tmp_path / out, **options)
        if out == "mended":
            write_jsonl(tmp_path / "in/b.jsonl", ["last"])
        tl.prepare(inputs, tmp_path / out, on_error="skip" if out == "skipped" else "fail", **options)
        assert texts_of(tmp_path / out) == [*TEXTS, "last"]


def test_a_second_run_at_the_same_time_is_refused(run):
    with locked(str(run.root / "out")), pytest.raises(tl.TokenloomError, match="Another run"):
        run()


@pytest.mark.parametrize("name", ["train.yaml", "train-000000-00000.bin", "skipped.jsonl", "tokenloom.json"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_other_peoples_files_are_never_replaced(run, name, overwrite):
    (run.root / "out").mkdir()
    (run.root / "out" / name).write_text("mine")
    with pytest.raises(tl.TokenloomError, match=name):
        run(overwrite=overwrite)
    assert contents(run.root / "out") == {name: b"mine"}


def test_verify_finds_a_flipped_bit_in_any_file(tmp_path, cli):
    out = prepared(tmp_path / "out", [*TEXTS[:20], {}], on_error="skip", splits="train=1,test=1")
    assert cli("verify", out).code == 0
    for name, data in contents(out).items():
        middle = len(data) // 2
        (out / name).write_bytes(data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])
        outcome = cli("verify", out)
        assert outcome.code == 1 and name in outcome.err
        (out / name).write_bytes(data)


def test_swapped_truncated_and_undescribed_shards(tmp_path):
    out = prepared(tmp_path / "out", ["a" * 50, "b" * 50], shard_size=63)
    one, other = sorted(path.stem for path in out.glob("*.bin"))
    original = contents(out)
    for name, data in original.items():
        if name.startswith((one, other)):
            (out / (name.replace(one, other) if one in name else name.replace(other, one))).write_bytes(data)
    for path in (out, out / "train.yaml"):
        with pytest.raises(tl.TokenloomError, match=one):
            tl.verify(path)
    with pytest.raises(tl.TokenloomError, match="not the shard that was prepared"):
        tl.load(out)
    for suffix, message in [(".bin", "cut off"), (".idx", "cut off"), (".tokenloom.json", "unfinished")]:
        for name, data in original.items():
            (out / name).write_bytes(data[:-2] if name == one + suffix else data)
        if message == "unfinished":
            (out / (one + suffix)).unlink()
        with pytest.raises(tl.TokenloomError, match=message):
            tl.load(out)


def test_info(tmp_path, cli):
    out = prepared(tmp_path / "out", ["a", "bb", "ccc", "d" * 20])
    facts = json.loads(cli("info", out, "--json").out)
    assert (facts["documents"], facts["tokens"], facts["markers"]) == (4, 30, {"bos": [], "eos": [256]})
    bins = [(each["from"], each["to"], each["documents"]) for each in facts["lengths"]["histogram"]]
    assert bins == [(2, 3, 2), (4, 7, 1), (8, 15, 0), (16, 31, 1)]
    assert "bytes (257 ids)" in cli("info", out).out


def test_user_text_in_errors_is_not_markup_or_control_codes(tmp_path, cli):
    source = write_jsonl(tmp_path / "[red]a.jsonl", [{"\x1b[2J[/b]": "x"}])
    outcome = cli("prepare", source, "--out", tmp_path / "out", "--tokenizer", "bytes")
    assert outcome.code == 1 and "[red]a.jsonl" in outcome.err and "\\x1b[2J[/b]" in outcome.err
    assert "\x1b" not in outcome.err


@pytest.mark.slow
@pytest.mark.parametrize("tail", ["", " <|endoftext|>"], ids=["fast path", "reference"])
def test_a_document_of_200_megabytes(tmp_path, tail):
    words, count = " the quick brown fox", 10**7
    out = prepared(tmp_path / "out", [words * count + tail], tokenizer=GPT2)
    ids, ending = reference_ids(GPT2, [words, tail])
    assert np.array_equal(tl.load(out).document(0), np.concatenate([np.tile(ids, count), ending, [50256]]))


def test_bad_records_in_memory_keep_the_plan_and_the_reasons_that_the_release_stored(tmp_path):
    records = [{"my body": "a"}, {"text": [1]}, {"text": b"\xff"}, {"rows": [{"text": "a"}]}, {"text": "fine"}]
    tl.prepare(records, tmp_path, tokenizer="bytes", on_error="skip")
    assert json.loads((tmp_path / "tokenloom.json").read_text())["plan"] == "da9c6293deb3e1ff"
    assert "Pass --text-field 'my body'." in (tmp_path / "skipped.jsonl").read_text()
