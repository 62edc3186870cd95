"""JSON that wraps its records, Parquet that expands, and datasets that pass through Arrow."""

import json
import subprocess
import sys

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from helpers import texts_of
from reading import blocks_of, read, saved

import tokenloom as tl
from tokenloom.inputs.formats import parquet
from tokenloom.inputs.options import Field

RECORDS = [{"id": 1, "text": "one"}, {"id": 2, "text": "two"}]


@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize(
    ("content", "field"),
    [({"version": "1", "data": RECORDS, "more": [[1], "]"]}, "data"), ({"a": {"b": 1, "rows": RECORDS}}, "a.rows")],
)
def test_records_inside_an_object(tmp_path, content, field, indent):
    file = saved(tmp_path / "a.json", json.dumps(content, indent=indent))
    assert read(file)[1][0].flag_advice == f'Pass `records_field="{field}"`.'
    tl.prepare(file, tmp_path / "out", tokenizer="bytes", records_field=field, shard_size=9)
    assert texts_of(tmp_path / "out") == ["one", "two"]
    (bad,) = read(file, records_field="nope")[1]
    assert 'no list "nope" (fields found: ' in bad.reason and not bad.skippable
    texts, (bad,) = read(saved(file, file.read_text().rstrip()[:-1]), records_field=field)
    assert texts == ["one", "two"] and "ends before its closing" in bad.reason


@pytest.mark.parametrize("orient", ["columns", "index", "split"])
def test_other_layouts_of_pandas(tmp_path, orient):
    texts, (bad,) = read(saved(tmp_path / "a.json", pd.DataFrame(RECORDS).to_json(orient=orient)))
    assert not texts and 'orient="records"' in bad.message and "text_field" not in bad.message


def test_an_array_with_a_brace_at_the_edge_of_what_is_sniffed(tmp_path):
    texts = ["}" * 70_000, "b"]
    file = saved(tmp_path / "a.json", "[\n" + ",\n".join(json.dumps({"text": text}) for text in texts) + "\n]")
    assert read(file) == (texts, [])


def test_a_footer_that_says_no_rows(tmp_path):
    file = tmp_path / "a.parquet"
    pyarrow.parquet.write_table(pa.table({"text": ["a", "b", "c"]}), file)
    content, three_rows_then_the_row_groups = file.read_bytes(), b"\x16\x06\x19\x1c\x19"
    saved(file, content.replace(three_rows_then_the_row_groups, b"\x16\x00\x19\x1c\x19"))
    assert pyarrow.parquet.read_metadata(file).num_rows == 0 and read(file) == (["a", "b", "c"], [])


COLUMNS = {
    "texts": [f"text {n % 7} " * (n % 90) for n in range(700)],
    "nulls": [None if n % 300 == 5 else f"text {n} " * 9 for n in range(700)],
    "ids": [[n % 3] * (n % 50) for n in range(700)],
    "turns": [[{"role": "user", "content": "hi " * (n % 40), "name": None}] for n in range(700)],
}


@pytest.mark.parametrize("name", COLUMNS)
def test_parquet_that_is_read_in_pieces_gives_the_blocks_of_whole_batches(tmp_path, monkeypatch, name):
    pyarrow.parquet.write_table(pa.table({"a": COLUMNS[name]}), tmp_path / "a.parquet")

    def blocks(largest):
        monkeypatch.setattr(parquet, "LARGEST_BATCH_BYTES", largest)
        found = blocks_of(tmp_path / "a.parquet", fields=(Field("a", "a"),), block_bytes=10_000)
        return [(raw.size, block.columns["a"].values) for raw, block in found]

    whole = blocks(10**12)
    assert len(whole) > 1 and blocks(300_000) == whole
    assert [values for _, values in blocks(1)] == [values for _, values in whole]


@pytest.mark.parametrize("keep_type", [False, True])
def test_equal_rows_are_not_all_expanded_at_once(tmp_path, keep_type):
    column = pa.DictionaryArray.from_arrays([0] * 3000, ["x" * 100_000])
    pyarrow.parquet.write_table(pa.table({"text": column}), tmp_path / "a.parquet", store_schema=keep_type)
    script = f"""
import pyarrow as pa
from tokenloom.inputs.base import read_blocks
from tokenloom.inputs.file_search import find_inputs
from tokenloom.inputs.options import ReadOptions
inputs = find_inputs({str(tmp_path)!r}, ReadOptions()).inputs
print(sum(len(block) for _, block in read_blocks(inputs, ReadOptions())), pa.default_memory_pool().max_memory())
"""
    rows, peak = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert rows == 3000 and peak < 150e6


def test_datasets_put_no_null_keys_into_records(tmp_path):
    calls = [[{"arguments": {"city": "Paris"}}], [{"arguments": {"a": 1}}]]
    table = pa.Table.from_pylist([{"calls": each} for each in calls])
    (tmp_path / "repo").mkdir()
    pyarrow.parquet.write_table(table, tmp_path / "repo/train.parquet")

    def values(source):
        blocks = blocks_of(source, fields=(Field("calls", "calls"),))
        return [value for _, block in blocks for value in block.columns["calls"].values]

    dataset = datasets.Dataset(table)
    streamed = dataset.to_iterable_dataset()
    for source in (tmp_path / "repo", f"hf://{tmp_path}/repo", dataset, streamed, streamed.map(dict)):
        assert values(source) == calls
    assert values([{"calls": {"meant": None}}]) == [{"meant": None}]
    if hasattr(datasets, "Json"):
        stored = datasets.Dataset.from_list([{"calls": {"meant": None}}], datasets.Features(calls=datasets.Json()))
        assert values(stored.to_iterable_dataset()) == [{"meant": None}]


def test_whole_records_and_images_that_are_only_counted(tmp_path):
    pyarrow.parquet.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    ((_, block),) = blocks_of(tmp_path / "a.parquet", fields=(Field.whole_record(),))
    assert block.columns["record"].values == RECORDS
    table = pa.table({"text": ["a"], "images": [[{"bytes": b"no picture", "path": "a.png"}]]})
    features = datasets.Features(text=datasets.Value("string"), images=datasets.List(datasets.Image()))
    streamed = datasets.Dataset(table, datasets.DatasetInfo(features=features)).to_iterable_dataset()
    ((_, block),) = blocks_of(streamed, fields=(Field.text("text"), Field("images", "images", False, True, True)))
    assert block.columns["images"].values == [[{"bytes": b"no picture", "path": "a.png"}]]
