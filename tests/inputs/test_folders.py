"""A folder is not all data, and a file is not always what its name says."""

import gzip
import io
import lzma
import os
import random
import tarfile
import zipfile
from collections import Counter

import datasets
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
import pytest
from helpers import prepared, texts_of, write_jsonl
from reading import read, saved

import tokenloom as tl
from tokenloom.inputs import file_search
from tokenloom.inputs.file_search import find_inputs
from tokenloom.inputs.options import ReadOptions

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


def test_held_out_files_stop_the_run_and_the_advice_keeps_them_out(tmp_path, prepare):
    for split in ("train", "validation", "test"):
        write_jsonl(tmp_path / f"repo/data/{split}-00000-of-00001.jsonl", [split])
    with pytest.raises(tl.TokenloomError, match=r"test-00000.*validation-00000.*name only the other.*train-00000"):
        tl.load_chunks(tmp_path / "repo", tokenizer="bytes", n_ctx=2)
    assert prepare(f"{tmp_path}/repo/data/train-*") == ["train"]
    tl.prepare(tmp_path / "repo", tmp_path / "by-split", tokenizer="bytes", split="train")
    assert tl.load(tmp_path / "by-split").table()["source_name"].to_pylist() == ["repo (train)"]
    assert prepare(tmp_path / "repo", allow="held-out-files") == ["test", "train", "validation"]
    with pytest.raises(tl.TokenloomError, match=r'name only the other files.*`allow="held-out-files"`'):
        tl.vocab(sorted(tmp_path.glob("repo/data/*")))
    assert "v" in tl.vocab(tmp_path / "repo", allow=["held-out-files"])
    write_jsonl(tmp_path / "repo/data/train-eval.jsonl", ["held out, though it says train"])
    with pytest.raises(tl.TokenloomError, match="name only the other files"):
        read(tmp_path / "repo")


def found_among(folder, names, **settings):
    for name in names.split():
        saved(folder / name, "some text")
    return find_inputs(folder, ReadOptions(**settings))


SOURCE = "setup.py a/x.py a/y.py a/z.py train.py test.py tests/test_x.py test/y.py docs/training.md docs/testing.md"


@pytest.mark.parametrize(
    ("names", "held_out"),
    [
        ("train/00.jsonl.zst val.jsonl.zst", "val.jsonl.zst"),
        ("c4-train.00000-of-01024.json.gz c4-validation.00000-of-00008.json.gz", "c4-validation"),
        ("train_sft-0.parquet test_gen-0.parquet", "test_gen"),
        ("web/0.jsonl math/train.csv math/test.csv", "math/test.csv"),
        ("split=train/0.parquet split=test/0.parquet", "split=test"),
        ("reviewsTrain.csv reviewsTest.csv", "reviewsTest"),
        ("trainset.json devset.json", "devset"),
        ("part-0.jsonl part-1.jsonl validation.jsonl", "validation"),
        ("news.jsonl news_test.jsonl", "news_test"),
        ("wiki.train.raw wiki.valid.raw notes.md", "wiki.valid"),
        ("train/pos/1.txt test/pos/2.txt urls.txt", "test/pos"),
        ("train.de train.en test.de", "test.de"),
        (f"{SOURCE} data/train.jsonl data/test.jsonl", "data/test.jsonl"),
    ],
)
def test_layouts_of_splits(tmp_path, names, held_out):
    with pytest.raises(tl.TokenloomError, match=rf"with the rest: \S*{held_out}[^ ,]*\. To"):
        found_among(tmp_path, names, unknown_as_text=True)


@pytest.mark.parametrize(
    "names",
    [
        "test/a.jsonl test/b.jsonl",
        "test.jsonl validation.jsonl",
        "train.jsonl contest.jsonl devices.jsonl Testament.jsonl",
        "dev.to.jsonl unit-test-guides.jsonl wiki.jsonl",
        "Turing_test.txt The_Great_Train_Robbery.txt Val_Kilmer.txt Loom.txt",
        "index.md training.md evaluation.md",
        SOURCE,
        f"{SOURCE} requirements/train.txt requirements/dev.txt test/a.json test/tips.csv test/tips.csv.gz",
    ],
)
def test_an_ordinary_corpus_has_no_hazard(tmp_path, names):
    assert len(found_among(tmp_path, names, unknown_as_text=True).inputs) == len(names.split())


def test_a_file_beside_its_compressed_copy(tmp_path):
    saved(tmp_path / "a.jsonl.gz", gzip.compress(write_jsonl(tmp_path / "a.jsonl", ["a"]).read_bytes()))
    with pytest.raises(tl.TokenloomError, match=r'Both \S*a.jsonl and \S*a.jsonl.gz.*`allow="compressed-copies"`'):
        read(tmp_path)
    assert read(tmp_path, allow="compressed-copies") == (["a", "a"], [])


def test_a_code_repository(tmp_path, prepare):
    files = {"Makefile": "all:", "logo.bin": NOISE, "notes.txt": "hi", "src/a.py": "x = 1", "test/a.py": "assert x"}
    for name, content in files.items():
        saved(tmp_path / "repo" / name, content)
    with pytest.raises(
        tl.TokenloomError, match=r'Most of the input .* `unknown_as_text=True`.*`allow="unknown-files"`'
    ):
        prepare(tmp_path / "repo")
    assert prepare(tmp_path / "repo", allow="unknown-files") == ["hi"]
    assert prepare(tmp_path / "repo", unknown_as_text=True) == ["all:", "hi", "x = 1", "assert x"]
    assert prepare.summary.left_out == {str(tmp_path / "repo/logo.bin"): "binary"}


def test_pictures_may_be_most_of_a_folder_but_archives_may_not(tmp_path):
    saved(tmp_path / "a.md", "page")
    saved(tmp_path / "a.png", NOISE)
    assert read(tmp_path) == (["page"], [])
    saved(tmp_path / "more.zip", zip_bytes())
    for unknown_as_text in (False, True):
        with pytest.raises(tl.TokenloomError, match=r"more.zip\. Unpack"):
            read(tmp_path, unknown_as_text=unknown_as_text)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_hive_partitions_are_read_as_pyarrow_reads_them(tmp_path, prepare, suffix):
    columns = {"lang": ["en", "a/b é", None, "7" if suffix == "parquet" else "fr"], "month": ["01", "12", "-3", None]}
    table, data = pa.table({"text": list("abcd"), **columns}), tmp_path / "data"
    pyarrow.dataset.write_dataset(table, data, format=suffix, partitioning=list(columns), partitioning_flavor="hive")
    expected = pyarrow.dataset.dataset(data, format=suffix, partitioning="hive").to_table()
    assert prepare(data, keep="lang,month,spelled=month:text", shard_size=20) == expected["text"].to_pylist()
    kept = tl.load(tmp_path / "out").table()
    assert kept.select(list(columns)).to_pylist() == expected.select(list(columns)).to_pylist()
    assert set(kept["spelled"].to_pylist()) == set(columns["month"])


def test_a_records_own_value_comes_before_its_folders(tmp_path, prepare):
    write_jsonl(tmp_path / "data/lang=en/a.jsonl", [{"text": "a", "lang": "eng"}, {"text": "b"}])
    saved(tmp_path / "data/lang=fr/a.txt", "c")
    prepare(tmp_path / "data", keep="lang")
    assert tl.load(tmp_path / "out").table()["lang"].to_pylist() == ["eng", "en", "fr"]


def test_splits_by_a_partition(tmp_path, prepare):
    for site in range(12):
        write_jsonl(tmp_path / f"data/site={site}/a.jsonl", [f"{site} {page}" for page in range(3)])
    train = prepare(tmp_path / "data", splits="train=1,validation=1", split_by="site")
    assert set(Counter(text.split()[0] for text in train).values()) == {3} and len(train) < 36


def test_shards_that_were_made_without_their_partition_are_refused(tmp_path, monkeypatch):
    file = write_jsonl(tmp_path / "lang=en/a.jsonl", ["a"])
    with monkeypatch.context() as patch, pytest.raises(tl.TokenloomError, match="no record has"):
        patch.setattr(file_search, "partitions_of", lambda paths: [{}])
        tl.prepare(file, tmp_path / "out", tokenizer="bytes", keep="lang")
    with pytest.raises(tl.TokenloomError, match=r"names of folders\. Pass `overwrite=True`"):
        tl.prepare(file, tmp_path / "out", tokenizer="bytes", keep="lang")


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
    with pytest.raises(tl.TokenloomError, match=r'is Parquet. Pass `input_format="parquet"`'):
        read(tmp_path / "000000_0")
    assert read(tmp_path / "000000_0", input_format="parquet") == (["a"], [])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ["hello", "some text\n" * 900, "Привет, мир"], ids=["short", "long", "cyrillic"])
def test_wide_text_without_a_mark(tmp_path, text, encoding):
    file = saved(tmp_path / "a.txt", text.encode(encoding))
    with pytest.raises(tl.TokenloomError, match=f"pass `encoding=.*{encoding}"):
        read(file)
    assert read(file, encoding=encoding) == ([text], [])


def test_globs_under_folders_with_brackets(tmp_path, monkeypatch):
    for name in ("set [old]/a/x[1]/a.jsonl", "set [old]/b.jsonl", "set o/c.jsonl"):
        write_jsonl(tmp_path / name, [name[-7]])
    monkeypatch.chdir(tmp_path / "set [old]")
    assert [read(pattern)[0] for pattern in ("*.jsonl", "*/x[1]/*.jsonl", "[bc].jsonl")] == [["b"], ["a"], ["b"]]


def test_standard_input_is_refused_by_name(tmp_path, cli):
    assert "standard input" in cli("prepare", "-", "--out", tmp_path / "out", "--tokenizer", "bytes").err
