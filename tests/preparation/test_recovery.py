"""What a run does about damage, a failed audit, changed times and lost files."""

import gzip
import json
import os
import random
import shutil
import struct
import tracemalloc
import zlib

import pytest
from families import GPT2, reference_ids, tokenizer_of
from helpers import contents, documents_of, prepared, some_texts, texts_of, write_jsonl

import tokenloom as tl
from tokenloom.jobs.ledger import Ledger
from tokenloom.storage.compression import unpacked, zstd
from tokenloom.tokenization.fast_path.engine import FastEncoder

TEXTS = some_texts(900, longest=200)
PACKERS = {
    "gz": gzip.compress,
    "zst": lambda data: zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1}),
}


def lines(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


@pytest.mark.parametrize("suffix", PACKERS)
def test_nothing_of_a_damaged_member_stays(tmp_path, suffix):
    first, second = PACKERS[suffix](lines(TEXTS[:100])), PACKERS[suffix](lines(TEXTS[100:]))
    rng = random.Random(0)
    for trial, place in enumerate(
        [*rng.sample(range(20, len(second)), 8), len(second) - 12, len(second) - 6, len(second) - 1]
    ):
        damaged = bytearray(second)
        damaged[place] ^= 1 << rng.randrange(8)
        (source := tmp_path / f"{trial}.jsonl.{suffix}").write_bytes(first + damaged)
        out = tmp_path / str(trial)
        with pytest.raises(tl.TokenloomError):  # it commits some shards before it meets the damage
            tl.prepare(source, out, tokenizer="bytes", shard_size="16kB")
        summary = tl.prepare(source, out, tokenizer="bytes", shard_size="16kB", on_error="skip")
        assert texts_of(out) == TEXTS[:100] and summary.bad == 1
        assert json.loads((out / "skipped.jsonl").read_text())["line"] == 101
        assert len(list(out.glob("*.bin"))) == summary.splits["train"]["shards"]


def test_what_precedes_a_cut_stays(tmp_path):
    packed = gzip.compress(lines(TEXTS))
    (tmp_path / "a.jsonl.gz").write_bytes(packed[: len(packed) // 2])
    summary = tl.prepare(tmp_path / "a.jsonl.gz", tmp_path / "out", tokenizer="bytes", on_error="skip")
    assert summary.documents > 300 and texts_of(tmp_path / "out") == TEXTS[: summary.documents]


def test_a_gzip_header_may_be_cut_anywhere(tmp_path):
    content = b"the second member"
    header = b"\x1f\x8b\x08\x1c" + bytes(6) + struct.pack("<H", 6) + b"BC\x02\0ab" + b"a name\0" + b"a comment\0"
    second = header + zlib.compress(content, wbits=-15) + struct.pack("<II", zlib.crc32(content), len(content))
    (tmp_path / "a").write_bytes(packed := gzip.compress(b"first ") + second * 2)
    for size in range(16, len(packed)):
        with open(tmp_path / "a", "rb") as file:
            assert b"".join(unpacked(file, size)) == gzip.decompress(packed)


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz"])
def test_a_failed_audit_redoes_what_was_committed_before_it(tmp_path, monkeypatch, suffix):
    real, commits = FastEncoder.encode, []

    def faulty(self, texts):
        documents, *others = real(self, texts)
        if len(commits) > 2:
            documents.tokens = documents.tokens + 1
        return documents, *others

    write = Ledger.write
    monkeypatch.setattr(Ledger, "write", lambda self, receipt: (commits.append(receipt.encoder), write(self, receipt)))
    monkeypatch.setattr(FastEncoder, "encode", faulty)
    texts = TEXTS[:500]
    (tmp_path / f"a.{suffix}").write_bytes(gzip.compress(lines(texts)) if "gz" in suffix else lines(texts))
    with pytest.warns(tl.TokenloomWarning, match="audit"):
        options = {"tokenizer": tokenizer_of(GPT2), "shard_size": "4kB", "eos": False, "workers": 1}
        summary = tl.prepare(tmp_path / f"a.{suffix}", tmp_path / "out", **options)
    assert documents_of(tl.load(tmp_path / "out")) == reference_ids(GPT2, texts)
    assert commits[0] != commits[-1] == summary.encoder


def replace_with_a_copy(path):
    shutil.copyfile(path, f"{path}.copy")
    os.replace(f"{path}.copy", path)


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz"])
@pytest.mark.parametrize(
    "touch", [lambda path: path.chmod(0o600), lambda path: os.link(path, f"{path}.link"), replace_with_a_copy]
)
def test_new_times_on_the_same_content_cost_no_work(tmp_path, touch, suffix):
    source, out = tmp_path / f"a.{suffix}", tmp_path / "out"
    source.write_bytes(gzip.compress(lines(TEXTS)) if "gz" in suffix else lines(TEXTS))
    options = {"tokenizer": "bytes", "shard_size": "32kB"}
    tl.prepare(source, out, **options)
    before, shards = contents(out), sorted(out.glob("*.bin"))
    touch(source)
    assert tl.prepare(source, out, **options).finished and contents(out) == before
    shards.pop().unlink()
    written = [each.stat().st_mtime_ns for each in shards]
    replace_with_a_copy(source)
    tl.prepare(source, out, **options)
    assert contents(out) == before and [each.stat().st_mtime_ns for each in shards] == written


def test_other_content_of_the_same_size_and_time_is_refused(tmp_path):
    sources = [write_jsonl(tmp_path / f"{name}.jsonl", TEXTS) for name in "ab"]
    tl.prepare(sources, tmp_path / "out", tokenizer="bytes", shard_size="32kB")
    status = sources[1].stat()
    sources[0].chmod(0o600)
    sources[1].write_bytes(sources[1].read_bytes().replace(b"899:", b"999:"))
    os.utime(sources[1], ns=(status.st_atime_ns, status.st_mtime_ns))
    for _ in range(2):
        with pytest.raises(tl.TokenloomError, match=r"b\.jsonl has changed"):
            tl.prepare(sources, tmp_path / "out", tokenizer="bytes", shard_size="32kB")


@pytest.mark.parametrize("lost", [".bin", ".idx"])
def test_a_copy_that_lacks_a_file_is_mended(tmp_path, lost):
    out = prepared(tmp_path / "out", TEXTS, shard_size="32kB")
    copy = shutil.copytree(out, tmp_path / "copy", ignore=shutil.ignore_patterns(".tokenloom", f"*1-00000{lost}"))
    tl.prepare(tmp_path / "out.jsonl", copy, tokenizer="bytes", shard_size="32kB")
    assert contents(copy) == contents(out)


@pytest.mark.parametrize("damage", [('"cursor"', '"cursos"'), ('"blocks": ', '"blocks": 1'), ("{", "[")])
def test_a_damaged_receipt_is_named_and_can_be_deleted(tmp_path, damage):
    out = prepared(tmp_path / "out", TEXTS, shard_size="32kB")
    before, receipt = contents(out), min((out / ".tokenloom").glob("0*.json"))
    receipt.write_text(receipt.read_text().replace(*damage))
    with pytest.raises(tl.TokenloomError, match=f"{receipt.name}: damaged.*Delete it"):
        tl.prepare(tmp_path / "out.jsonl", out, tokenizer="bytes", shard_size="32kB")
    receipt.unlink()
    tl.prepare(tmp_path / "out.jsonl", out, tokenizer="bytes", shard_size="32kB")
    assert contents(out) == before


def test_skipped_records_do_not_gather_in_memory(tmp_path):
    peaks = []
    for count in (10, 4000, 12000):
        source = write_jsonl(tmp_path / f"{count}.jsonl", ["good", *[{"other": "x" * 40}] * count])
        tracemalloc.start()
        tl.prepare(source, tmp_path / str(count), tokenizer="bytes", on_error="skip", shard_size="32kB", workers=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    listed = [json.loads(line)["line"] for line in (tmp_path / "12000/skipped.jsonl").read_text().splitlines()]
    assert listed == list(range(2, 12002)) and peaks[2] - peaks[1] < 8000 * 100


def test_each_skip_is_listed_with_its_own_line_and_words(tmp_path):
    keys = ["100%d", ', "row": 7,', "é\\", "plain"]
    records = ["good" if number % 5 == 0 else {keys[number % 7 % 4]: 1} for number in range(3000)]
    source = write_jsonl(tmp_path / '5%s, "row": 1,.jsonl', records)
    summary = tl.prepare(source, tmp_path / "out", tokenizer="bytes", on_error="skip", shard_size="32kB")
    listed = [json.loads(line) for line in (tmp_path / "out/skipped.jsonl").read_bytes().splitlines()]
    assert summary.bad == 2400 and {each["file"] for each in listed} == {str(source)}
    assert [(each["line"], each["reason"].partition(").")[0]) for each in listed] == [
        (line, f'no field "text" (found: {min(record)}') for line, record in enumerate(records, 1) if record != "good"
    ]


def test_records_with_the_same_keys_may_be_bad_in_different_ways(tmp_path):
    records = ["good", {"a": 1}, {"a": {"b": 1}}, {"a": [{"text": "x"}]}, {"a": 2}, {"text": 1}, {"text": "fine"}, {}]
    tl.prepare(write_jsonl(tmp_path / "in.jsonl", records), tmp_path / "out", tokenizer="bytes", on_error="skip")
    reasons = [json.loads(line)["reason"] for line in (tmp_path / "out/skipped.jsonl").read_bytes().splitlines()]
    words = ["found: a)", "found: a.b)", 'items of "a"', "found: a)", "is a number", "found: none"]
    assert all(each in reason for each, reason in zip(words, reasons, strict=True))


def test_a_field_flag_given_twice_is_refused(tmp_path, cli):
    outcome = cli("prepare", "a.jsonl", "--out", tmp_path, "--text-field", "title", "--text-field=body")
    assert outcome.code == 1 and "--text-field is given 2 times" in outcome.err
