"""A folder is not all data, and a file is not always what its name says."""

import gzip
import io
import lzma
import os
import random
import tarfile
import warnings
import zipfile

import datasets
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import prepared, texts_of, write_jsonl
from reading import read, saved

import tokenloom as tl

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'ab' * 32}\nsize 734003200\n"
NOISE = random.Random(0).randbytes(5000)


def tar_bytes():
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w") as archive:
        member = tarfile.TarInfo("a.txt")
        member.size = 5
        archive.addfile(member, io.BytesIO(b"hello"))
    return sink.getvalue()


def zip_bytes():
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("a.txt", "hello")
    return sink.getvalue()


@pytest.fixture
def prepare(tmp_path):
    def run(inputs, **options):
        run.summary = tl.prepare(inputs, tmp_path / "out", tokenizer="bytes", overwrite=True, **options)
        return texts_of(tmp_path / "out")

    return run


def test_what_is_left_out_of_a_folder_is_listed(tmp_path, prepare):
    data = tmp_path / "data"
    write_jsonl(data / "job/part-0.json", ["a"])
    write_jsonl(data / "job/_temporary/0/part-0.json", ["a"])
    datasets.Dataset.from_dict({"text": ["b"]}).save_to_disk(data / "saved")
    datasets.load_from_disk(data / "saved").map(lambda row: {"text": "mapped"})
    prepared(data / "tokens", ["c"])
    os.mkfifo(data / "pipe.jsonl")
    assert prepare(data) == ["a", "b", "c"]
    (cache,) = data.glob("saved/cache-*.arrow")
    assert {str(data / name) for name in ("job/_temporary", cache, "tokens", "pipe.jsonl")} <= set(
        prepare.summary.left_out
    )
    assert read(f"{data}/**/*.json") == (["a"], [])
    with pytest.raises(tl.TokenloomError, match="written by tokenloom, and is not raw text"):
        read(data / "tokens")


@pytest.mark.parametrize(
    ("log", "kind"), [("_delta_log/0.json", "Delta"), (".hoodie/a", "Hudi"), ("metadata/snap-1.avro", "Iceberg")]
)
def test_a_versioned_table_is_refused(tmp_path, log, kind):
    write_jsonl(tmp_path / "table/part-0.jsonl", ["deleted"])
    saved(tmp_path / "table" / log, "{}")
    for given in (tmp_path, tmp_path / "table", f"{tmp_path}/**/*.jsonl"):
        with pytest.raises(tl.TokenloomError, match=f"table is an? {kind} table"):
            read(given)


def test_held_out_files_are_warned_of_and_the_advice_keeps_them_out(tmp_path, prepare):
    for split in ("train", "validation", "test"):
        write_jsonl(tmp_path / f"repo/data/{split}-00000-of-00001.jsonl", [split])
    with pytest.warns(tl.TokenloomWarning, match=r"test-00000.*validation-00000.*pass --split train"):
        tl.load_chunks(tmp_path / "repo", tokenizer="bytes", n_ctx=2)
    assert prepare(tmp_path / "repo", split="train") == ["train"]
    files = [write_jsonl(tmp_path / f"test/{name}.jsonl", [name]) for name in ("contest", "devices", "dev")]
    with pytest.warns(tl.TokenloomWarning, match=r"rest: \S*dev.jsonl\. .*name only the other files"):
        read(files)
    with warnings.catch_warnings(action="error"):
        assert read(files[:2])[0] == ["contest", "devices"] and read(files[2])[0] == ["dev"]


def test_a_file_beside_its_compressed_copy(tmp_path):
    saved(tmp_path / "a.jsonl.gz", gzip.compress(write_jsonl(tmp_path / "a.jsonl", ["a"]).read_bytes()))
    with pytest.warns(tl.TokenloomWarning, match=r"Both \S*a.jsonl and \S*a.jsonl.gz"):
        read(tmp_path)


def test_a_code_repository(tmp_path, prepare):
    files = {"Makefile": "all:", "logo.bin": NOISE, "notes.txt": "hi", "src/a.py": "x = 1", "test/a.py": "assert x"}
    for name, content in files.items():
        saved(tmp_path / "repo" / name, content)
    with pytest.warns(tl.TokenloomWarning, match="Most of the input .* --unknown-as-text"):
        assert prepare(tmp_path / "repo") == ["hi"]
    with warnings.catch_warnings(action="error", category=tl.TokenloomWarning):
        assert prepare(tmp_path / "repo", unknown_as_text=True) == ["all:", "hi", "x = 1", "assert x"]
    assert prepare.summary.left_out == {str(tmp_path / "repo/logo.bin"): "binary"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (POINTER, "Git LFS pointer.*git lfs pull"),
        (tar_bytes(), "tar archive. Unpack"),
        (lzma.compress(tar_bytes()), "tar archive. Unpack"),
        (zip_bytes(), "zip archive. Unpack"),
    ],
    ids=["pointer", "tar", "packed tar", "zip"],
)
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet", "a.arrow", "a.xz"])
def test_a_file_of_another_kind_is_named_and_never_skipped(tmp_path, prepare, name, content, cause):
    with pytest.raises(tl.TokenloomError, match=f"{name} is a {cause}"):
        prepare(saved(tmp_path / name, content), on_error="skip", shard_size=100)


def test_binary_content(tmp_path):
    for content in (NOISE, bytes(1000), NOISE[:200], gzip.compress(gzip.compress(b"a"))):
        with pytest.raises(tl.TokenloomError, match=r"binary, not text|compressed twice"):
            read(saved(tmp_path / "a.txt", content))
    assert read(saved(tmp_path / "a.txt", "a stray \0 in \x1b[1mtext"))[0] == ["a stray \0 in \x1b[1mtext"]
    assert read(saved(tmp_path / "a.txt", "a\0" * 500), separator="\0")[0] == ["a"] * 500
    pyarrow.parquet.write_table(pa.table({"text": ["a"]}), tmp_path / "000000_0")
    with pytest.raises(tl.TokenloomError, match=r"is Parquet. Pass --input-format parquet"):
        read(tmp_path / "000000_0")
    assert read(tmp_path / "000000_0", input_format="parquet") == (["a"], [])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ["hello", "some text\n" * 900, "Привет, мир"], ids=["short", "long", "cyrillic"])
def test_wide_text_without_a_mark(tmp_path, text, encoding):
    file = saved(tmp_path / "a.txt", text.encode(encoding))
    with pytest.raises(tl.TokenloomError, match=f"pass --encoding .*{encoding}"):
        read(file)
    assert read(file, encoding=encoding) == ([text], [])


def test_globs_under_folders_with_brackets(tmp_path, monkeypatch):
    for name in ("set [old]/a/x[1]/a.jsonl", "set [old]/b.jsonl", "set o/c.jsonl"):
        write_jsonl(tmp_path / name, [name[-7]])
    monkeypatch.chdir(tmp_path / "set [old]")
    assert [read(pattern)[0] for pattern in ("*.jsonl", "*/x[1]/*.jsonl", "[bc].jsonl")] == [["b"], ["a"], ["b"]]


def test_standard_input_is_refused_by_name(tmp_path, cli):
    assert "standard input" in cli("prepare", "-", "--out", tmp_path / "out", "--tokenizer", "bytes").err
