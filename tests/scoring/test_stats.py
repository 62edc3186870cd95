"""Each column of `stats=True` against a naive version."""

import json
import math
import unicodedata
from collections import Counter

import pytest
from families import GPT2, HARD_TEXT, PROSE, random_texts, reference_ids, tokenizer_of
from helpers import prepared, some_texts
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.documents import Documents
from tokenloom.scanning import scan
from tokenloom.scoring import stats

TEXTS = [
    *filter(None, [*HARD_TEXT, *random_texts(100)]),
    PROSE,
    "हिन्दी भाषा " * 9,
    *["no line repeats in here, " * 2] * 2,
]


def naive_repeated(ids):
    seen, repeated = set(), set()
    for place in range(len(ids) - 7):
        if (gram := tuple(ids[place : place + 8])) in seen:
            repeated.update(range(place, place + 8))
        seen.add(gram)
    return [place in repeated for place in range(len(ids))]


@pytest.mark.parametrize("name", [GPT2, "bytes", "gemma"])
def test_each_column(name, tmp_path):
    texts = [text for text in TEXTS if "▁" not in text]
    ids = [list(text.encode()) for text in texts] if name == "bytes" else reference_ids(name, texts)
    data = prepared(tmp_path / "data", texts, tokenizer=tokenizer_of(name))
    counts = Counter(token for each in ids for token in each)
    total = counts.total()
    expected = {
        "bytes_per_token": [len(text.encode()) / len(each) for text, each in zip(texts, ids, strict=True)],
        "letter_share": [sum(unicodedata.category(c)[0] in "LM" for c in text) / len(text) for text in texts],
        "repeated_share": [sum(naive_repeated(each)) / len(each) for each in ids],
        "token_prior": [sum(math.log(counts[token] / total) for token in each) / len(each) for each in ids],
    }
    table = tl.score(data, stats=True).table()
    for column, values in expected.items():
        assert table[column].to_pylist() == pytest.approx(values, rel=1e-6), column
    assert max(expected["repeated_share"]) > 0.8


@given(st.lists(st.lists(st.sampled_from([0, 0, 0, 1]), max_size=30), min_size=1, max_size=6))
def test_no_repeat_reaches_across_documents(lists):
    documents = Documents.from_lists(lists)
    found = stats._is_repeated(documents.tokens.astype("int64"), documents.offsets)
    assert found.tolist() == [flag for ids in lists for flag in naive_repeated(ids)]


def test_a_document_of_more_bytes_than_a_field_can_count(tmp_path):
    data = prepared(tmp_path / "data", ["ab1" * 1_500_000, "é"])
    rows = tl.score(data, stats=True).table(["bytes_per_token", "letter_share"]).to_pydict()
    assert rows == {"bytes_per_token": [1, 1], "letter_share": [pytest.approx(2 / 3), 1]}


def test_a_document_of_markers_alone_has_nulls(tmp_path):
    data = prepared(tmp_path / "data", [{"input_ids": ids} for ids in ([97], [256], [98, 49])], ids_field="input_ids")
    for suffix in (".bin", ".idx"):  # without its description, it is taken to have the tokenizer's markers
        next(data.glob(f"*{suffix}")).rename(tmp_path / f"other{suffix}")
    scored = tl.score(tmp_path / "other.idx", stats=True, tokenizer="bytes")
    assert scored.table(["letter_share"])[0].to_pylist() == [1, None, 0.5]
    assert [each["nulls"] for each in scored.report["columns"]] == [1] * 4


def test_workers_parts_and_units_change_no_value(tmp_path, monkeypatch):
    data = prepared(tmp_path / "data", some_texts(300))
    monkeypatch.setattr(stats, "COUNTED_TOKENS", 3000)  # so the frequencies are those of a sample
    monkeypatch.setattr(stats, "_COUNTED_AT_ONCE", 5000)
    whole = tl.score(data, stats=True, workers=1).table()
    monkeypatch.setattr(scan, "UNIT_TOKENS", 20_000)
    assert tl.score(data, stats=True, workers=3).table() == whole
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stats, "TOKENS_FOR_PROCESSES", 0)
        assert tl.score(data, stats=True, workers=2).table() == whole
    assert tl.score(data, out=tmp_path / "out", stats=True, part="1/2") is None
    monkeypatch.setattr(stats.Stats, "fit", None)  # the first part has counted for all
    assert tl.score(data, out=tmp_path / "out", stats=True, part="0/2").table() == whole


def test_the_command_and_the_remedy_for_a_taken_name(tmp_path, cli):
    data = prepared(tmp_path / "data", ["abc1", "12"])
    done = cli("score", data, "--stats", "--out", tmp_path / "a")
    assert [line.split() for line in done.out.splitlines() if "letter" in line] == [
        ["letter_share", "0", "0.375", "0.75", "0"]
    ]
    refused = cli("score", tmp_path / "a", "--stats", "--out", tmp_path / "b")
    assert refused.code == 1 and '"bytes_per_token" already' in refused.err and "--name new" in refused.err
    assert not (tmp_path / "b").exists()
    again = cli("score", tmp_path / "a", "--stats", "--out", tmp_path / "b", "--name", "new", "--json")
    assert json.loads(again.out)["columns"][1]["name"] == "new_letter_share"
    assert tl.load(tmp_path / "b").table(["letter_share", "new_letter_share"]).to_pylist()[0] == {
        "letter_share": 0.75,
        "new_letter_share": 0.75,
    }
    assert "--stats" in cli("score", data, "--out", tmp_path / "c").err
