import bz2
import csv
import gzip
import io
import json
import lzma
import os

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from helpers import texts_of, write_jsonl
from hypothesis import example, given
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.inputs import blocks
from tokenloom.inputs.formats import json_files, plain_text
from tokenloom.inputs.formats.json_files import read_json_lines
from tokenloom.inputs.formats.json_values import json_values
from tokenloom.inputs.options import ReadOptions
from tokenloom.inputs.text_splitter import each_text
from tokenloom.storage.compression import unpacked, zstd
from tokenloom.storage.text import unix_newlines

TEXTS = ["first", 'a "quote", a; and\ta tab', "two\nlines", "é 中文 \u2028 😀", " padded ", "[1] {x}", "007"]
RECORDS = [{"id": [n, str(n), None, {"a": n}][n % 4], "text": text} for n, text in enumerate(TEXTS)]
COMPRESSORS = {".gz": gzip.compress, ".zst": zstd.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


def as_csv(delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([["id", "text"], *enumerate(TEXTS)])
    return text.getvalue()


def as_table(write, column=None):
    sink = io.BytesIO()
    write(pa.table({"id": range(len(TEXTS)), "text": column or TEXTS}), sink)
    return sink.getvalue()


def write_stream(table, sink):
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)


JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TEXT_FILES = {
    "lines.jsonl": JSON_LINES,
    "lines.json": JSON_LINES,
    "array.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "array_by_line.jsonl": "[" + ",\n".join(map(json.dumps, RECORDS)) + "]\n",
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "comma.csv": as_csv(","),
    "semicolon.csv": as_csv(";"),
    "hint.csv": "sep=|\n" + as_csv("|"),
    "tab.tsv": as_csv("\t"),
}
FILES = {name: text.encode() for name, text in TEXT_FILES.items()} | {
    "groups.parquet": as_table(lambda table, sink: pyarrow.parquet.write_table(table, sink, row_group_size=2)),
    "dictionary.parquet": as_table(pyarrow.parquet.write_table, pa.array(TEXTS).dictionary_encode()),
    "file.arrow": as_table(pyarrow.feather.write_feather),
    "stream.arrow": as_table(write_stream),
}
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank-lines": lambda text: ("\n" + text + "\n \n\r\n").encode(),
    "no-final-newline": lambda text: text.rstrip("\n").encode(),
}


@pytest.fixture
def read(tmp_path):
    """Prepare one file with this content, and return its documents."""

    def run(name, content, **options):
        (tmp_path / name).write_bytes(content)
        run.summary = tl.prepare(tmp_path / name, tmp_path / "out", tokenizer="bytes", overwrite=True, **options)
        assert run.summary.records == run.summary.documents + run.summary.skipped
        listing = tmp_path / "out/skipped.jsonl"
        run.skipped = [json.loads(line) for line in listing.read_bytes().splitlines()] if listing.exists() else []
        return texts_of(tmp_path / "out")

    return run


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents(read, name):
    assert read(name, FILES[name]) == TEXTS
    assert read(name.upper(), FILES[name], shard_size=23) == TEXTS
    for suffix, compress in COMPRESSORS.items():
        members = compress(FILES[name][:51]) + compress(b"") + compress(FILES[name][51:])
        assert read(name + suffix, members) == TEXTS


@pytest.mark.parametrize("way", SAVED_AS)
@pytest.mark.parametrize("name", TEXT_FILES)
def test_files_as_people_save_them(read, name, way):
    assert read(name, SAVED_AS[way](TEXT_FILES[name])) == TEXTS
    assert read(name, SAVED_AS[way](TEXT_FILES[name]), shard_size=101) == TEXTS


@pytest.mark.parametrize("way", ["bom", "utf-16", "crlf"])
def test_plain_text(read, way):
    content = SAVED_AS[way]("one\ntwo\n\n \nthree\n---\nfour\n---\n")
    assert read("a.txt", content) == ["one\ntwo\n\n \nthree\n---\nfour\n---\n"]
    assert read("a.txt", content, document_per="line") == ["one", "two", "three", "---", "four", "---"]
    assert read("a.txt", content, document_per="paragraph") == ["one\ntwo", "three\n---\nfour\n---"]
    assert read("a.txt", content, separator="\n---\n", shard_size=3) == ["one\ntwo\n\n \nthree", "four"]


def test_csv_as_people_type_it(read):
    assert read("a.csv", b'ID, Text\n1, plain\n2, " a, b"\n') == ["plain", " a, b"]
    assert read("a.tsv", b'id\ttext\n1\t"Yes," she said\n') == ['"Yes," she said']


def test_a_fault_never_swallows_its_neighbours(read):
    lines = [json.dumps({"text": f"doc {n}"}) for n in range(9)]
    array = "[" + ",\n".join([*lines[:3], '{"text": "5" tall"}', *lines[3:]]) + "]"
    for name, text in [("a.json", array), ("a.tsv", 'id\ttext\n1\t"Hello\n2\tb\n3\t6 ft 2"\n')]:
        with pytest.raises(tl.TokenloomError, match=f"{name}, line [24]: "):
            read(name, text.encode(), on_error="skip")
    for first in ("[INFO] started", '{"text": "two\nlines"}'):
        assert len(read("a.jsonl", "\n".join([first, *lines]).encode(), on_error="skip")) == 9
    with pytest.raises(tl.TokenloomError, match="cut off"):
        read("a.jsonl.gz", b"")
    assert read("a.csv", b'id,text,"a, b"\n1,  indented,x\n') == ["  indented"]
    assert read("a.txt", "é".encode("utf-16-le"), encoding="utf-16") == ["é"]


def test_other_encodings(read):
    content = '{"text": "café"}\n'.encode("cp1252")
    assert read("a.jsonl", content, encoding="cp1252") == ["café"]
    with pytest.raises(tl.TokenloomError, match=r"a.jsonl, line 1: .* not valid UTF-8.* `encoding`"):
        read("a.jsonl", content)
    assert read("a.txt", b"ok\n\x81\nfine", encoding="cp1252", document_per="line", on_error="skip") == ["ok", "fine"]


def test_nested_fields(read):
    records = [{"meta": {"text": text, "n": 1}} for text in TEXTS]
    assert read("a.jsonl", "\n".join(map(json.dumps, records)).encode(), text_field="meta.text") == TEXTS
    assert read("a.jsonl", b'{"meta.text": "flat"}', text_field="meta.text") == ["flat"]
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pa.Table.from_pylist(records), sink)
    assert read("a.parquet", sink.getvalue(), text_field="meta.text") == TEXTS
    for name, content in [("a.parquet", sink.getvalue()), ("a.json", json.dumps(records).encode())]:
        with pytest.raises(tl.TokenloomError, match=r'no field "text" \(found: .*Pass `text_field="meta.text"`'):
            read(name, content)


BAD_LINES = {
    b'{"text": "cut': "malformed JSON",
    b'{"text": "a"}{"text": "b"}': "malformed JSON",
    b'{"text": "a" "b"}': "malformed JSON",
    b'{"text": "\xff"}': "not valid UTF-8",
    b'{"text": "a", "other": "\xff"}': "not valid UTF-8",
    b'{"text": "\\ud800"}': "lone surrogate",
    b'{"text": "\\udc00"}': "lone surrogate",
    b'{"content": "a", "url": 1}': r'no field "text" \(found: content, url\). To leave out',
    b'{"text": null}': "is null",
    b'{"text": 5}': "is a number",
    b'{"text": ["a"]}': "is a list",
    b"null": "the record is null",
    b'{"text":' + b"[" * 100_000 + b"}": "malformed JSON",
}


@pytest.mark.parametrize("line", BAD_LINES, ids=range(len(BAD_LINES)))
@pytest.mark.parametrize("shard_size", ["1MB", 170])
def test_a_bad_line_is_named_or_skipped_alone(read, line, shard_size):
    good = [f"document {n}" for n in range(30)]
    lines = [json.dumps({"text": text}).encode() for text in good]
    content = b"\n".join([*lines[:20], b"", line, *lines[20:]])
    shard_size = "40kB" if len(line) > 1000 else shard_size
    with pytest.raises(tl.TokenloomError, match=f"a.jsonl, line 22: .*{BAD_LINES[line]}"):
        read("a.jsonl", content, shard_size=shard_size)
    assert read("a.jsonl", content, on_error="skip", shard_size=shard_size) == good
    assert [each["line"] for each in read.skipped] == [22]


@pytest.mark.parametrize(
    ("name", "content", "place"),
    [
        ("a.json", b'[{"text": "a"},\n{"text": oops},\n{"text": "b"}]', "line 2"),
        ("a.json", b'[{"text": "a"},\n{"text": "\xff"},\n{"text": "b"}]', "line 2"),
        ("a.json", b'[{"text": "a"},\n7,\n{"text": "b"}]', "line 2"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"},\n{"text": "c', "line 3"),
        ("a.csv", b'id,text\n1,"a"\n2,x,y\n3,b\n', "line 3"),
        ("a.csv", b'id,text\n"1\n",a\n2,"x"y\n3,b\n', "line 4"),
        ("a.csv", b"id,text\n1,a\n2,\xff\n3,b\n", "line 3"),
        ("a.jsonl", b'{"text": "cut\n{"text": "a"}\n{"text": "b"}\n', "line 1"),
        ("a.parquet", as_table(pyarrow.parquet.write_table, ["a", None, "b", "", "", "", ""]), "row 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_in_any_format(read, name, content, place):
    with pytest.raises(tl.TokenloomError, match=f"{name}, {place}: "):
        read(name, content)
    assert read(name, content, on_error="skip", allow="stray-quotes") == ["a", "b"]
    assert read.summary.bad == 1


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.json", b'[{"text": "a",\n{"text": "b"},\n{"text": "c"}, {"text": "d"}'), ("a.csv", b'text\n"a\nb\nc\n')],
)
def test_a_fault_that_hides_the_next_records_is_never_skipped(read, name, content):
    with pytest.raises(tl.TokenloomError, match=f"{name}, line 2: malformed"):
        read(name, content, on_error="skip")


@pytest.mark.parametrize("suffix", COMPRESSORS)
@pytest.mark.parametrize("damage", ["cut", "second member"])
def test_a_damaged_archive(read, suffix, damage):
    whole, second = (COMPRESSORS[suffix](JSON_LINES.encode()) for _ in range(2))
    content = whole + (second[:12] if damage == "cut" else b"junk" + second[4:])
    with pytest.raises(tl.TokenloomError, match="line 8: the archive is cut off or damaged"):
        read("a.jsonl" + suffix, content)
    assert read("a.jsonl" + suffix, content, on_error="skip") == TEXTS
    assert read.summary.bad == 1


@pytest.mark.parametrize("name", ["groups.parquet", "file.arrow", "stream.arrow"])
def test_a_cut_off_table(read, name):
    with pytest.raises(tl.TokenloomError, match="cut off or damaged"):
        read(name, FILES[name][:-30])


def test_empty_documents_are_counted_and_none_at_all_is_an_error(read):
    assert read("a.jsonl", b'{"text": ""}\n{"text": "a"}') == ["a"]
    assert (read.summary.records, read.summary.empty) == (2, 1)
    for content in (b"", b'{"text": ""}'):
        with pytest.raises(tl.TokenloomError, match="No documents"):
            read("a.jsonl", content)


@pytest.mark.parametrize(
    ("name", "template", "options"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "%s"}\n{"text": "b"}\n', {}),
        ("a.txt", "a\n%s\nb\n", {"document_per": "line"}),
        ("a.txt", "a\n\n%s\nmore\n\nb\n", {"document_per": "paragraph"}),
    ],
)
@pytest.mark.parametrize("shard_size", [64, "1kB"])
def test_a_record_past_the_limit(read, monkeypatch, name, template, options, shard_size):
    monkeypatch.setattr(blocks, "MAX_RECORD_BYTES", 2000)
    content = gzip.compress((template % ("x" * 9000)).encode())
    with pytest.raises(tl.TokenloomError, match=r"line [23]: the record is over the limit"):
        read(name + ".gz", content, shard_size=shard_size, **options)
    assert read(name + ".gz", content, shard_size=shard_size, on_error="skip", **options) == ["a", "b"]
    assert read.summary.bad == 1


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_an_endless_record_is_refused_without_reading_on(read, monkeypatch, name):
    def endless(path, file, options):
        yield from [b"x" * 1000] * 100
        pytest.fail("the reader went on far past the limit")

    monkeypatch.setattr(blocks, "MAX_RECORD_BYTES", 80_000)
    monkeypatch.setattr(json_files if name == "a.jsonl" else plain_text, "utf8_buffers", endless)
    with pytest.raises(tl.TokenloomError, match="line 1: the record is over the limit"):
        read(name, b"")


def test_folders_and_globs(tmp_path, cli):
    data = tmp_path / "data"
    for name in ("b.jsonl", "a/z.jsonl", "a/deep/y.JSONL", "c[1].jsonl", ".hidden.jsonl", ".git/x.jsonl"):
        write_jsonl(data / name, [name])
    (data / "README.md").write_text("about")
    (data / "README.zh-CN.md").write_text("about")
    (data / "image.png").write_bytes(b"\x89PNG")
    os.symlink(data, data / "a/loop")
    os.symlink(data / "b.jsonl", data / "same.jsonl")
    outcome = cli("prepare", data, "--out", data / "out", "--tokenizer", "bytes")
    assert texts_of(data / "out") == ["a/deep/y.JSONL", "a/z.jsonl", "b.jsonl", "c[1].jsonl"]
    for name in (".git", ".hidden.jsonl", "README.md", "image.png", "same.jsonl"):
        assert f"Left out {data / name} (" in outcome.out
    assert tl.prepare(data, data / "out", tokenizer="bytes").documents == 4
    inputs = [data / "c[1].jsonl", f"{data}/a/*/y.jsonl", f"{data}/**/z.*", data / "README.md"]
    tl.prepare(inputs, tmp_path / "globbed", tokenizer="bytes")
    assert texts_of(tmp_path / "globbed") == ["c[1].jsonl", "a/deep/y.JSONL", "a/z.jsonl", "about"]
    for given_, message in [("nope", "no such file"), ("*.nope", "no file matches"), ("image.png", "`input_format`")]:
        with pytest.raises(tl.TokenloomError, match=message):
            tl.prepare([data / "b.jsonl", f"{data}/{given_}"], tmp_path / "never", tokenizer="bytes")
    assert not (tmp_path / "never").exists()


def in_buffers(data, size):
    return iter([data[start : start + size] for start in range(0, len(data), size)])


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(JSON, max_size=6), st.sampled_from([None, 1]), st.booleans(), st.integers(1, 30))
@example([0.0, 1e30], None, False, 1)
def test_arrays_stream_as_json_loads_reads_them(values, indent, ascii_only, size):
    data = json.dumps(values, indent=indent, ensure_ascii=ascii_only).encode()
    assert [value for _, value, _ in json_values(in_buffers(data, size))] == json.loads(data)


@given(st.lists(st.tuples(JSON, st.text() | JSON, st.booleans()), max_size=6), st.integers(1, 400))
def test_json_lines_agree_with_json_loads(rows, size):
    data = "\n".join(json.dumps({"a": other, "text": text}, ensure_ascii=flag) for other, text, flag in rows).encode()
    parsed = [raw.parse() for raw in read_json_lines(in_buffers(data, size), ReadOptions(), int)]
    texts = [text for _, text, _ in rows if isinstance(text, str)]
    assert [text for block in parsed for text in block.texts().to_pylist()] == texts
    assert sum(len(block.bad) for block in parsed) == len(rows) - len(texts)


@given(st.text("ab\n\r", max_size=40), st.text("ab\n", min_size=1, max_size=3), st.integers(1, 9))
def test_splitting_a_stream_is_splitting_the_whole(text, separator, size):
    pieces = each_text(unix_newlines(in_buffers(text.encode(), size)), separator.encode())
    expected = io.StringIO(text, newline=None).read().split(separator)
    lines = [1 + separator.join([*expected[:n], ""]).count("\n") for n in range(len(expected))]
    assert [(line, piece.decode()) for line, piece in pieces] == list(zip(lines, expected, strict=True))


@given(
    st.lists(st.binary(max_size=200), min_size=1, max_size=4), st.sampled_from(list(COMPRESSORS)), st.integers(1, 99)
)
def test_members_are_all_read_whatever_the_buffer_size(parts, suffix, size):
    packed = b"".join(map(COMPRESSORS[suffix], parts))
    assert b"".join(unpacked(io.BytesIO(packed), size)) == b"".join(parts)


def test_one_record_without_the_field_is_not_told_to_use_another(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "day": "Monday"}, {"day": "Tuesday"}])
    with pytest.raises(tl.TokenloomError, match=r'line 2: no field "text" \(found: day\)\. [^`]*`on_error="skip"`'):
        tl.prepare(file, tmp_path / "out", tokenizer="bytes")
