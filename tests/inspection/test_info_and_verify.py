import random
import shutil
from collections import Counter

import numpy as np
import pytest
from families import INTEROP
from helpers import prepared, some_texts

import tokenloom as tl
from tokenloom.inspection import breakdown
from tokenloom.tree import table

rng = random.Random(0)
RECORDS = [
    {
        "text": text,
        "lang": rng.choice(["en", "de", None]),
        "stars": n % 4,
        "loss": rng.lognormvariate(0, 2) if n % 9 else None,
    }
    for n, text in enumerate(some_texts(400))
]


def tokens_of(record):
    return len(record["text"].encode()) + 1


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("info") / "data", RECORDS, keep="lang,stars,loss", shard_size="16kB")


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(table, "BLOCK_DOCUMENTS", 150)


@pytest.mark.parametrize("column", ["lang", "stars"])
def test_by_value(data, column):
    tokens = Counter()
    for record in RECORDS:
        tokens[record[column]] += tokens_of(record)
    documents = Counter(record[column] for record in RECORDS)
    order = sorted(tokens, key=(lambda value: -tokens[value]) if column == "lang" else None)
    assert tl.info(data, by=column)["by"] == [
        {"value": v, "documents": documents[v], "tokens": tokens[v]} for v in order
    ]


def test_a_range_of_numbers_gives_the_threshold_for_select(data, cli):
    *ranges, nulls = tl.info(data, by="loss")["by"]
    assert nulls == {"value": None, "documents": 45, "tokens": sum(map(tokens_of, RECORDS[::9]))}
    assert len(ranges) > 14 and max(row["documents"] for row in ranges) < 50
    for row in ranges:
        inside = [
            each for each in RECORDS if each["loss"] and (row["from"] or 0) <= each["loss"] < (row["to"] or np.inf)
        ]
        assert (row["documents"], row["tokens"]) == (len(inside), sum(map(tokens_of, inside)))
    threshold = ranges[8]["from"]
    (line,) = [
        line for line in cli("info", data, "--by", "loss").out.splitlines() if line.startswith(f"{threshold} to")
    ]
    assert line.split()[-1] == f"{tl.select(data, where=f'loss >= {threshold}').num_tokens:,}"


def test_by_several_columns(data, cli):
    rows = tl.info(data, by="lang,loss")["by"]
    assert rows == tl.info(data, by=["lang", "loss"])["by"] and sum(row["documents"] for row in rows) == len(RECORDS)
    for row in rows:
        lang, loss = row["of"]["lang"], row["of"]["loss"]
        low, high = loss.get("from") or 0, loss.get("to") or np.inf
        inside = [
            each
            for each in RECORDS
            if each["lang"] == lang["value"]
            and (low <= (each["loss"] or np.nan) < high if "from" in loss else not (each["loss"] or 0) > 0)
        ]
        assert (row["documents"], row["tokens"]) == (len(inside), sum(map(tokens_of, inside)))
    assert "lang stars documents" in " ".join(cli("info", data, "--by", "lang,stars").out.split())
    assert "Join columns with commas" in cli("info", data, "--by", "lang", "--by", "stars").err


def test_many_values_no_values_and_a_wrong_name(data, monkeypatch):
    monkeypatch.setattr(breakdown, "_LISTED_VALUES", 1)
    first, rest = tl.info(data, by="lang")["by"]
    assert rest["other_values"] == 2 and first["documents"] + rest["documents"] == 400
    assert tl.info(tl.load(data).select([]), by="loss")["by"] == []
    assert tl.info(data)["columns"] == ["lang", "stars", "loss"]
    with pytest.raises(tl.TokenloomError, match='Did you mean "lang"'):
        tl.info(data, by="language")
    monkeypatch.setattr(breakdown, "MAX_DISTINCT", 2)
    with pytest.raises(tl.TokenloomError, match="over 2 different"):
        tl.info(data, by="lang")


def test_a_selection_counts_its_own_lengths_and_trained_tokens(tmp_path):
    pairs = [{"q": "q" * n, "a": "a" * 2 * n} for n in range(1, 9)]
    masked = prepared(tmp_path / "masked", pairs, prompt_field="q", completion_field="a")
    facts = tl.info(tl.load(masked).select([6, 1, 6]))
    assert (facts["tokens"], facts["trained_tokens"]) == (3 * 16 + 3, 2 * 16 + 3)
    assert [facts["lengths"][key] for key in ("min", "median", "max")] == [7, 22, 22]


@pytest.mark.parametrize(
    "name", ["best/selection-1.documents", "good/selection-1.tokens", "data/train-000001-00000.columns.parquet"]
)
def test_verify_finds_a_flipped_bit_in_a_selection_or_under_it(data, tmp_path, name):
    tl.select(shutil.copytree(data, tmp_path / "data"), tmp_path / "good", where="stars > 0")
    tl.select(tmp_path / "good", tmp_path / "best", where="stars > 1")
    assert tl.verify(tmp_path / "best")["selections"] == 2
    content = bytearray((tmp_path / name).read_bytes())
    content[40] ^= 1
    (tmp_path / name).write_bytes(content)
    with pytest.raises(tl.TokenloomError, match=f"{name}: its checksum differs"):
        tl.verify(tmp_path / "best")


def test_verify_finds_that_the_index_of_another_tools_shard_has_changed(tmp_path):
    shard = next(shutil.copytree(INTEROP / "datatrove/uint16", tmp_path / "theirs").glob("*.ds"))
    tl.select(shard, tmp_path / "some", where="document > 0")
    ends = np.fromfile(f"{shard}.index", np.uint64)
    ends[1] -= 1
    ends.tofile(f"{shard}.index")
    with pytest.raises(tl.TokenloomError, match="its document 0 has another length"):
        tl.verify(tmp_path / "some")
