"""`--keep` and `--split-by`."""

import csv
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import contents, prepared, some_texts, texts_of, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.inputs.formats import json_columns
from tokenloom.inputs.options import Field
from tokenloom.inputs.records import pick
from tokenloom.preparation.kept_columns import kept_fields

RECORDS = [
    {"text": text, "url": f"https://site{n % 23}.example/", "score": n % 5 + 0.5 * (n > 150), "n": n, "ok": n % 2 > 0}
    for n, text in enumerate(some_texts(300))
]
NAMES = ["url", "score", "n", "ok"]


def kept(out, **options):
    """The columns as Arrow's own reader gives them."""
    files = sorted(out.glob(f"{options.get('split', 'train')}-*.columns.parquet"))
    return pa.concat_tables(map(pq.read_table, files), promote_options="permissive")


def saved(folder, kind):
    path = folder / f"records.{kind}"
    if kind == "jsonl":
        write_jsonl(path, RECORDS)
    elif kind == "json":
        path.write_text(json.dumps(RECORDS, indent=1))
    elif kind == "parquet":
        pq.write_table(pa.Table.from_pylist(RECORDS), path, row_group_size=70)
    elif kind == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(RECORDS[0]))
            writer.writeheader()
            writer.writerows(RECORDS)
    else:
        table = datasets.Dataset.from_list(RECORDS)
        return {"list": RECORDS, "dataset": table}[kind]
    return path


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet", "csv", "list", "dataset"])
def test_fields_of_every_format_are_kept_and_change_no_token(tmp_path, kind):
    source, options = saved(tmp_path, kind), {"tokenizer": "bytes", "shard_size": "2kB"}
    tl.prepare(source, tmp_path / "with", keep=",".join(NAMES), **options)
    tl.prepare(source, tmp_path / "without", **options)
    table = kept(tmp_path / "with")
    assert table.to_pylist() == [{name: record[name] for name in NAMES} for record in RECORDS]
    assert table.schema.types == [pa.string(), pa.float64(), pa.int64(), pa.bool_()]
    orders = [tl.load(tmp_path / name).samples(16)[:].tolist() for name in ("with", "without")]
    assert orders[0] == orders[1] and tl.verify(tmp_path / "with")["shards_with_checksums"] > 1


def test_nested_missing_and_late_fields_beside_skipped_records(tmp_path):
    records = [{"text": f"text {n} " * 9, "meta": {"language": "en", "tags": ["a"]}} for n in range(60)]
    records[3]["text"], records[4]["text"], records[5]["meta"], records[6]["meta"] = "", 7, None, {}
    records[59] |= {"late": 2**64 - 1, "when": "2020-01-01"}
    keep = ["lang=meta.language", "late,when", "meta"]
    out = prepared(tmp_path / "out", records, keep=keep, shard_size="1kB", on_error="skip")
    rows = kept(out).to_pylist()
    assert [row["lang"] for row in rows] == ["en"] * 3 + [None] * 2 + ["en"] * 53
    assert rows[-1] == {"lang": "en", "late": 2**64 - 1, "when": "2020-01-01", "meta": records[0]["meta"]}
    assert {row["late"] for row in rows[:-1]} == {None}


def test_the_bytes_do_not_depend_on_the_workers(tmp_path):
    source = saved(tmp_path, "jsonl")
    for workers in (1, 3):
        options = {"splits": "train=3,test=1", "shard_size": "4kB", "workers": workers}
        tl.prepare(source, tmp_path / str(workers), tokenizer="bytes", keep=NAMES, **options)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    by_number = [RECORDS[n]["text"] for n in kept(tmp_path / "1", split="test")["n"].to_pylist()]
    assert by_number == texts_of(tmp_path / "1", split="test")


@pytest.mark.parametrize("layout", ["one block", "two files", "two shards"])
def test_a_clash_names_its_line_and_its_remedy_works(tmp_path, cli, layout):
    records = [{"text": "some words " * 9, "score": n} for n in range(40)]
    if layout == "one block":
        files, line, size = [write_jsonl(tmp_path / "b.jsonl", [*records, {"text": "x", "score": "high"}])], 41, "1MB"
    else:
        late = [{"text": "x"}, {"text": "y" * 4000, "score": "high"}]
        files, line = [write_jsonl(tmp_path / "a.jsonl", records), write_jsonl(tmp_path / "b.jsonl", late)], 2
        size = "1MB" if layout == "two files" else "6kB"
    command = ["prepare", *files, "--out", tmp_path / "out", "--tokenizer", "bytes", "--shard-size", size]
    failed = cli(*command, "--keep", "score", "--on-error", "skip")
    assert f'b.jsonl, line {line}: field "score" is text here, but a number before' in failed.err
    assert "score:text" in failed.err and ("--overwrite" in failed.err) == (layout == "two shards")
    assert cli(*command, "--keep", "score:text", *["--overwrite"] * (layout == "two shards")).code == 0
    assert kept(tmp_path / "out")["score"].drop_null().to_pylist() == [*map(str, range(40)), "high"]


def test_a_field_found_nowhere_names_the_near_miss(tmp_path):
    records = [{"text": "a", "score": 1, "meta": {"language": "en"}, "blank": None}]
    for name, meant in [("scor", "score"), ("language", "meta.language")]:
        with pytest.raises(tl.TokenloomError, match=f'no record has the field "{name}".*Did you mean "{meant}"'):
            prepared(tmp_path / name, records, keep=name)
        assert len(kept(prepared(tmp_path / name, records, keep=f"{meant},blank", overwrite=True))) == 1
    with pytest.raises(tl.TokenloomError), pytest.warns(tl.TokenloomWarning, match='first records.*"score"'):
        prepared(tmp_path / "long", records * 100, keep="scor", shard_size="1kB")


@pytest.mark.parametrize("keep", ["num_tokens", "a,A", "a,,b", "a="])
def test_names_that_cannot_be_columns(keep):
    with pytest.raises(tl.TokenloomError, match="`keep`"):
        kept_fields(keep)


def test_cells_are_numbers_only_where_all_are_spelled_so(tmp_path):
    (tmp_path / "a.csv").write_text("text,zip,title,n\nx,01234,1984,\ny,99999,Emma,-3\n")
    tl.prepare(tmp_path / "a.csv", tmp_path / "out", tokenizer="bytes", keep="zip,title,n")
    assert kept(tmp_path / "out").to_pydict() == {"zip": ["01234", "99999"], "title": ["1984", "Emma"], "n": [None, -3]}


def test_records_in_memory_with_other_values_are_other_inputs(tmp_path):
    tl.prepare([{"text": "a", "n": 1}], tmp_path, tokenizer="bytes", keep="n")
    with pytest.raises(tl.TokenloomError, match="inputs differ"):
        tl.prepare([{"text": "a", "n": 2}], tmp_path, tokenizer="bytes", keep="n")


VALUES = st.one_of(
    st.none(),
    st.integers(-5, 5),
    st.sampled_from([2**53 + 1, 2**63, 0.1, 2.0, 1e300, "2020-01-01", "", True, [], ["a"], [1], {"b": 1}]),
)


@given(
    st.lists(st.fixed_dictionaries({}, optional={"a": VALUES, "m": st.fixed_dictionaries({"a": VALUES})}), max_size=3)
)
def test_arrow_gives_pythons_values_or_declines(records):
    fields = (Field.text("text"), *kept_fields("a,inner=m.a"))
    lines = "".join(json.dumps({"text": "x"} | record) + "\n" for record in [{}, *records]).encode()
    if arrays := json_columns.parse(lines, len(lines), fields):
        for field, array in zip(fields[1:], arrays[1:], strict=True):
            assert array.to_pylist() == [pick(record, field) for record in [{}, *records]]


def test_ordinary_fields_take_arrows_parser():
    lines = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
    assert json_columns.parse(lines, len(lines), (Field.text("text"), *kept_fields([*NAMES, "absent"]))) is not None


def test_split_by_keeps_a_value_on_one_side_in_any_format(tmp_path):
    sides = []
    for kind in ("jsonl", "csv", "parquet"):
        out = tmp_path / kind
        tl.prepare(saved(tmp_path, kind), out, tokenizer="bytes", splits="train=1,test=1", split_by="url", keep="url")
        train, test = (set(kept(out, split=split)["url"].to_pylist()) for split in ("train", "test"))
        assert not train & test and len(train | test) == 23
        tl.prepare(saved(tmp_path, kind), out / "2", tokenizer="bytes", splits="train=1,test=1", split_by="n")
        sides.append((sorted(test), texts_of(out / "2", split="test")))
    assert sides[0] == sides[1] == sides[2]
    assert [int(url[12:-9]) for url in sides[0][0]] == [10, 11, 12, 13, 16, 19, 2, 21, 22, 3, 7, 9]


def test_split_by_needs_splits_and_a_value(tmp_path):
    with pytest.raises(tl.TokenloomError, match="`splits="):
        prepared(tmp_path / "one", RECORDS, split_by="url")
    options = {"split_by": "url", "splits": "train=1,test=1"}
    with pytest.raises(tl.TokenloomError, match='line 301: field "url"'):
        prepared(tmp_path / "out", [*RECORDS, "no site"], **options)
    summary = tl.prepare(tmp_path / "out.jsonl", tmp_path / "out", tokenizer="bytes", on_error="skip", **options)
    assert (summary.records, summary.documents, summary.bad) == (301, 300, 1)


def test_a_wrong_field_to_split_by_gets_the_near_miss(tmp_path):
    with pytest.raises(tl.TokenloomError, match=r'`split_by`: .* Did you mean "meta\.site"'):
        prepared(tmp_path / "data", [{"text": "a", "meta": {"site": "x"}}], split_by="site", splits="train=1,test=1")
