"""Spans from a function and from a joined file, and `show` marking them."""

import csv
import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from families import BERT, GPT2, tokenizer_of
from helpers import prepared, write_jsonl

import tokenloom as tl
from tokenloom.scanning import text_batches

TEXTS = ["Zoé lives in Köln.", "Nobody.", "中文😀 Ann"]
GIVEN = [[(13, 17), (0, 2), (1, 3), (5, 5)], [], [(4, 7)]]
MERGED = [[[0, 3], [13, 17]], [], [[4, 7]]]
AS_OBJECTS = [[{"label": "PER", "start": begin, "end": end} for begin, end in each] or None for each in GIVEN]
LABELLED = [[(*pair, "PER") for pair in each] for each in GIVEN]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tl.load(prepared(tmp_path_factory.mktemp("spans") / "data", TEXTS))


def spans_of(dataset):
    return dataset.table(["spans"])["spans"].to_pylist()


@pytest.mark.parametrize(
    "given", [GIVEN, AS_OBJECTS, LABELLED, [np.array(each, np.int32) for each in GIVEN], pa.array(GIVEN)]
)
def test_a_function_gives_spans(data, given):
    assert spans_of(tl.score(data, lambda texts: given, name="spans")) == MERGED


def test_new_spans_take_the_place_of_earlier_ones(data, tmp_path):
    found = tl.find(data, regex=".")
    for _ in range(2):  # the second call checks the stored result
        scored = tl.score(found, lambda texts: {"spans": GIVEN, "n": [2, 0, 1]}, name="pii", out=tmp_path / "pii")
        assert spans_of(scored) == MERGED and "pii_n" in scored.table().column_names
    file = write_jsonl(tmp_path / "a.jsonl", [{"document": 2, "Spans": [[4, 7]]}])
    assert spans_of(tl.select(found, join=file, on="document", where="len(spans) > 0")) == MERGED[2:]
    with pytest.raises(tl.TokenloomError, match='takes="texts"'):
        tl.score(data, lambda ids: GIVEN, name="spans", takes="tokens")


def write(path, cells):
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"spans": cells}), path)
    elif path.suffix == ".jsonl":
        write_jsonl(path, [{"spans": each} for each in cells])
    else:
        with open(path, "w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file).writerows([("n", "spans"), *enumerate(cells)])
    return path


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("a.jsonl", GIVEN),
        ("a.jsonl", AS_OBJECTS),
        ("a.jsonl", LABELLED),
        ("a.parquet", pa.array(GIVEN, pa.large_list(pa.list_(pa.float32(), 2)))),
        ("a.csv", GIVEN),  # as Python prints them
        ("a.csv", [each and json.dumps(each) for each in AS_OBJECTS]),
    ],
)
def test_a_file_gives_spans(data, name, cells, tmp_path):
    assert spans_of(tl.select(data, tmp_path / "out", join=write(tmp_path / name, cells))) == MERGED


@pytest.mark.parametrize("cells", [[[], [], []], [None, None, None]])
def test_a_file_without_any_span(data, cells, tmp_path):
    assert spans_of(tl.select(data, join=write(tmp_path / "a.jsonl", cells))) == [[], [], []]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ([[4, 8]], "outside its 7 characters"),
        ([4, 7], "4 is not a span"),
        ([[4, 6.5]], "not a span"),
        ("4-7", "a list"),
    ],
)
def test_a_wrong_span_names_its_document(data, wrong, message, tmp_path):
    with pytest.raises(tl.TokenloomError, match=rf"for document 2 \(.*line 3\): .*{message}"):
        tl.score(data, lambda texts: [*GIVEN[:2], wrong], name="spans")
    with pytest.raises(tl.TokenloomError, match=rf"a.csv, for document 2 \(.*line 3\): .*{message}"):
        tl.select(data, join=write(tmp_path / "a.csv", [*GIVEN[:2], wrong]))


@pytest.mark.parametrize("name", [GPT2, "llama2", BERT])
def test_show_marks_spans_in_a_document_and_in_rows(name, tmp_path, cli, monkeypatch):
    markers = {"eos_token": "[SEP]"} if name == BERT else {}
    text = "licensing the 中文 license, and unlicensed work " * 3
    data = prepared(tmp_path / "data", [text], tokenizer=tokenizer_of(name), **markers)
    pattern = "^lic|censed wo|中|nse,"
    found = tl.find(data, regex=pattern, out=tmp_path / "found")
    (text,) = found.texts([0])
    for size in (1000, 5):
        monkeypatch.setattr(text_batches, "EXCERPT_TOKENS", size)
        assert re.sub(pattern, r"⟪\g<0>⟫", text) in cli("show", tmp_path / "found", "--document", 0).out
    by_tokens = cli("show", tmp_path / "found", "--document", 0, "--mark-tokens").out.splitlines()[-1]
    assert by_tokens.count("⟪") == by_tokens.count("│⟫") == len(re.findall(pattern, text))

    rows = tl.show(tl.find(data, regex="[a-z]+"), seq_len=3, global_batch_size=9, shuffle=False)
    for stretch in (each for row in rows for piece in row["pieces"] for each in piece["text"]):
        words = [list(each.span()) for each in re.finditer(r"(?<![<a-z])#*[a-z]+", stretch["text"])]
        assert stretch.get("spans", []) == words


def test_show_takes_a_kept_column_that_only_has_the_name(tmp_path, cli):
    tl.prepare([{"text": "A bridge.", "spans": "river"}], tmp_path / "data", tokenizer="bytes", keep="spans")
    assert '   spans: "river"\nA bridge.' in cli("show", tmp_path / "data", "--document", 0).out


@pytest.mark.parametrize("key", ["", "NaN", "1.5"])
def test_spans_without_a_key_are_not_lost_in_silence(data, tmp_path, key):
    (file := tmp_path / "a.csv").write_text(f'document,spans\n0,"[[0, 1]]"\n,[]\n{key},"[[0, 1]]"\n')
    with pytest.raises(tl.TokenloomError, match='record 3 has spans, but its "document" is missing'):
        tl.select(data, join=file, on="document")
