"""`select` beside plain Python over the same records."""

import gzip
import itertools
import json
import random
import shlex
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from families import INTEROP
from helpers import documents_of, prepared, some_texts, texts_of, write_jsonl

import tokenloom as tl
from tokenloom.curation import select as select_module
from tokenloom.curation import select_copies

rng = random.Random(0)
RECORDS = [
    {"text": text, "id": n, "url": f"0{n}", "score": rng.choice([None, 1, 2.5, 3, 4]), "lang": rng.choice(["en", "de"])}
    for n, text in enumerate(some_texts(300))
]
TEXTS = [record["text"] for record in RECORDS]


def tokens_in(texts):
    return sum(len(text.encode()) + 1 for text in texts)


def at_least(score, records=RECORDS):
    return [each["text"] for each in records if (each["score"] or 0) >= score]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("select") / "data", RECORDS, keep="id,url,score,lang", shard_size="8kB")


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(select_module, "BLOCK_DOCUMENTS", 128)
    monkeypatch.setattr(select_copies, "_COPIES_AT_ONCE", 100)
    monkeypatch.setattr(select_copies, "_BIN_BITS", 3)


def test_the_summary_accounts_for_every_document(data, tmp_path, cli):
    tl.select(data, tmp_path / "german", where="lang = 'de'")
    flags = ["--where", "Score >= 3", "--without", tmp_path / "german", "--out", tmp_path / "good"]
    summary = json.loads(cli("select", data, *flags, "--json").out)
    assert texts_of(tmp_path / "good") == at_least(3, [each for each in RECORDS if each["lang"] == "en"])
    dropped = {
        "--where": [each["text"] for each in RECORDS if each["score"] in (1, 2.5)],
        "--where is null": [each["text"] for each in RECORDS if each["score"] is None],
        "--without german": at_least(3, [each for each in RECORDS if each["lang"] == "de"]),
    }
    expected = [
        {"cause": cause, "documents": -len(each), "tokens": -tokens_in(each)} for cause, each in dropped.items()
    ]
    assert summary["steps"] == expected and summary == tl.info(tmp_path / "good")["selection"]
    assert "--overwrite" in cli("select", data, *flags).err
    assert f"{-tokens_in(dropped['--where']):,}" in cli("select", data, *flags, "--overwrite").out
    assert "select --where 'Score >= 3' --without german" in cli("info", tmp_path / "good").out


def test_fractional_repeats_are_drawn_by_seed_and_copies_stand_apart(data):
    repeat = "case when id = 7 then 9 when score >= 3 then 2.5 else 0.5 end"
    texts = texts_of(tl.select(data, repeat=repeat))
    counts, best = Counter(texts), set(at_least(3)) - {TEXTS[7]}
    assert counts[TEXTS[7]] == 9 and {counts[text] for text in best} == {2, 3}
    assert np.mean([counts[text] for text in best]) == pytest.approx(2.5, abs=0.15)
    assert np.mean([counts[text] for text in set(TEXTS) - best - {TEXTS[7]}]) == pytest.approx(0.5, abs=0.15)
    places = sorted((text, place) for place, text in enumerate(texts))
    assert min(b[1] - a[1] for a, b in itertools.pairwise(places) if a[0] == b[0]) >= len(counts) // 9
    assert texts == texts_of(tl.select(data, repeat=repeat)) != texts_of(tl.select(data, repeat=repeat, seed=1))
    assert texts_of(tl.select(data, where="id < 2", repeat=3)) == TEXTS[:2] * 3


@pytest.mark.parametrize("repeat", [None, 2.5])
def test_a_subset_just_reaches_its_size_and_holds_the_smaller_ones(data, repeat):
    earlier = Counter()
    for size in (1, 700, 3000, 3001):
        texts = texts_of(tl.select(data, where="score >= 3", repeat=repeat, tokens=size))
        assert size <= tokens_in(texts) < size + max(tokens_in([text]) for text in texts)
        assert earlier <= Counter(texts) and set(texts) <= set(at_least(3))
        earlier = Counter(texts)
    assert 100 < np.mean(list(map(TEXTS.index, texts))) < 200
    with pytest.warns(tl.TokenloomWarning, match="there are only"):
        assert texts_of(tl.select(data, tokens="1B")) == TEXTS


def test_draws_never_change(data, monkeypatch):
    golden = [11, 71, 74, 84, 92, 107, 132, 136, 155, 197]

    def chosen():
        return tl.select(data, repeat=1.5, tokens=400, seed=5).table()["parent_document"].to_pylist()

    assert chosen() == golden
    monkeypatch.undo()
    assert chosen() == golden


def test_each_source_of_a_weighted_blend_is_selected_as_if_alone(data, tmp_path):
    other = prepared(tmp_path / "other", [each | {"text": "x" + each["text"]} for each in RECORDS[:90]], keep="score")

    def blend(first, second):
        stages = [{"from_tokens": 900, "weights": [0, 1, 1]}]
        return {"type": "blended", "datasets": [first, second, first], "weights": [2, 1, 1], "stages": stages}

    rule = {"where": "score >= 3", "repeat": "score / 2"}
    selected = tl.select(blend(tl.load(data), tl.load(other)), tmp_path / "good", **rule)
    alone = tl.load(blend(tl.select(data, **rule), tl.select(other, **rule)))
    assert np.array_equal(*(each.samples(16, num_samples=300)[:] for each in (selected, alone)))
    assert tl.load(tmp_path / "good").samples(16).source_names == ["data", "other"]
    with pytest.warns(tl.TokenloomWarning, match="Nothing is left of other"):
        tl.select(blend(tl.load(data), tl.load(other)), where="lang = 'en'")


def test_without_takes_what_was_found_in_a_larger_dataset(data, tmp_path):
    other = prepared(tmp_path / "other", some_texts(20, tag="other"))
    larger = tl.load([tl.load(other), tl.load(data)])
    tl.select(larger, tmp_path / "found", where="document in (3, 20, 319)")
    none = tl.select(data, tmp_path / "none", where="false")
    assert texts_of(tl.select(data, without=[tmp_path / "found", none])) == TEXTS[1:-1]
    assert (
        texts_of(tl.select(tl.select(data, where="id < 3", repeat=2), without=tmp_path / "found")).count(TEXTS[0]) == 0
    )
    with pytest.raises(tl.TokenloomError, match="no shard in common"):
        tl.select(other, without=none)


def test_of_a_folder_that_is_listed_twice_the_later_copies_can_go(data):
    twice = tl.load({"type": "concatenated", "datasets": [tl.load(data)] * 2})
    assert texts_of(tl.select(twice, without=twice.select(range(300, 600)))) == TEXTS


def test_other_tools_shards_have_the_built_in_columns(tmp_path):
    shard = INTEROP / "megatron/uint16_text_document"
    selected = tl.select(shard, tmp_path / "long", where="num_tokens > 20 and source_file is null")
    expected = [ids for ids in documents_of(tl.load(shard)) if len(ids) > 20]
    assert documents_of(selected) == expected and 0 < len(expected) < tl.load(shard).num_documents


SCORES = [{"url": f"0{n}", "quality": n % 7 / 2} for n in range(299, 9, -1)]
ROWS = [f"{row['url']},{row['quality']}" for row in SCORES]
CSV = "\n".join(["url,quality", *ROWS]) + "\n"
JOIN_FILES = {
    "plain.csv": CSV.encode(),
    "windows [1].csv": CSV.replace(",", ";").replace("\n", "\r\n").encode("utf-16"),
    "titled.csv": ("\ufeffScores of May\n\n" + CSV + ",\n\n" + ROWS[0]).encode(),
    "it's.jsonl.gz": gzip.compress("".join(json.dumps(row) + "\n" for row in SCORES).encode()),
    "scores.parquet": None,
}


@pytest.mark.parametrize("name", JOIN_FILES)
def test_joined_columns_are_used_and_kept(data, tmp_path, name):
    if JOIN_FILES[name]:
        (tmp_path / name).write_bytes(JOIN_FILES[name])
    else:
        pq.write_table(pa.Table.from_pylist(SCORES), tmp_path / name)
    good = tl.select(data, tmp_path / "good", where="quality >= 2", join=tmp_path / name, on="url")
    wanted = [n for n in range(10, 300) if n % 7 >= 4]
    assert good.table(["id", "quality"]).to_pydict() == {"id": wanted, "quality": [n % 7 / 2 for n in wanted]}
    assert tl.info(good)["selection"]["unmatched_documents"] == 10


def test_a_join_on_several_columns_from_several_files_with_repeats(data, tmp_path):
    rows = [{"source_file": str(data) + ".jsonl", "source_row": n + 1, "times": n % 3} for n in range(300)]
    write_jsonl(tmp_path / "scores/a.jsonl", rows[:100]), write_jsonl(tmp_path / "scores/b.jsonl", rows[100:])
    selected = tl.select(data, repeat="times", join=tmp_path / "scores", on="source_file,source_row")
    assert Counter(texts_of(selected)) == {text: n % 3 for n, text in enumerate(TEXTS) if n % 3}
    assert all(row["times"] == row["id"] % 3 for row in selected.table().to_pylist())


def test_a_score_that_is_not_a_number_passes_no_threshold(data, tmp_path):
    pq.write_table(pa.table({"document": [0, 1], "quality": [float("nan"), 5]}), tmp_path / "scores.parquet")
    assert texts_of(tl.select(data, where="quality >= 3", join=tmp_path / "scores.parquet", on="document")) == [
        TEXTS[1]
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("url,quality\n01,1\n01,2\n", "rows that differ for \"url\" = '01'"),
        ("url,quality\n1,1\n", "No row .* first is '00', and the file's is '1'"),
        ("urls,quality\n01,1\n", r'line 1: no field "url" \(found: urls, quality\)'),
        ("url,quality\n01,1\n02,1,5\n", "line 3: the row has 3 cells"),
        ("url;quality\n01;1\n02;1,5\n", "quality is text, as it holds '1,5'"),
        ("url,score,quality\n01,1,1\n", 'Both .* have a column "score"'),
        ("", "no rows to join"),
    ],
)
def test_faults_in_a_joined_file_are_named(data, tmp_path, content, message):
    (tmp_path / "scores.csv").write_text(content)
    with pytest.raises(tl.TokenloomError, match=message):
        tl.select(data, tmp_path / "out", where="score > 1 and quality > 1", join=tmp_path / "scores.csv", on="url")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--where 'scroe >= 3'", 'Did you mean "score"'),
        ("--where 'lang = en'", "single quotes: 'en'"),
        ("--where 'score >='", "syntax error"),
        ("--where 'true; select 1'", "--where"),
        ("--where score", "true or false"),
        ("--where 'lang > 3'", "lang is"),
        ("--where 'score > avg(score)'", "one document only"),
        ("--repeat 'row_number() over ()'", "one document only"),
        ("--where 'score > 1' --where 'id > 1'", 'given 2 times. Give it once. Join conditions with "and"'),
        ("--where 'RANDOM() < 0.5'", "--repeat 0.5"),
        ("--repeat lang", "one number"),
        ("--repeat score", "coalesce(score, 1)"),
        ("--repeat 1e12", "0 to 10,000"),
        ("--repeat 'id - 1'", "-1.0 for document 0"),
        ("--tokens lots", "Write it like"),
        ("--on url", "go together"),
    ],
)
def test_slips_get_advice_and_write_nothing(data, tmp_path, cli, flags, message):
    outcome = cli("select", data, "--out", tmp_path / "out", *shlex.split(flags))
    assert outcome.code == 1 and message in outcome.err and not (tmp_path / "out").exists()


def test_an_expression_cannot_read_files(data):
    with pytest.raises(tl.TokenloomError, match="disabled"):
        tl.select(data, where=f"(select count(*) from read_text('{data}.jsonl')) > 0")


def test_a_bad_line_of_a_joined_json_file_is_named(data, tmp_path):
    (tmp_path / "scores.jsonl").write_text('{"id": 1, "quality": 2}\n{"id": two}\n')
    with pytest.raises(tl.TokenloomError, match="line 2: malformed JSON"):
        tl.select(data, join=tmp_path / "scores.jsonl", on="id")


@pytest.mark.parametrize("name", ["group", "meta.lang"])
def test_a_name_that_needs_quotes_is_given_in_quotes(tmp_path, name):
    odd = prepared(tmp_path / "odd", [{"text": "a", "group": 1, "meta": {"lang": 1}}, {"text": "b"}], keep=name)
    with pytest.raises(tl.TokenloomError, match=f'needs quotes.* "{name}"'):
        tl.select(odd, where=f"{name} = 1")
    assert texts_of(tl.select(odd, where=f'"{name}" = 1')) == ["a"]


def test_a_joined_column_of_mixed_types_is_plain_text(data, tmp_path):
    write_jsonl(tmp_path / "labels.jsonl", [{"id": 0, "label": "good"}, {"id": 1, "label": 7}])
    selected = tl.select(data, where="label in ('good', '7')", join=tmp_path / "labels.jsonl", on="id")
    assert selected.table()["label"].to_pylist() == ["good", "7"]


def test_a_joined_file_in_another_encoding_is_refused(data, tmp_path):
    (tmp_path / "labels.csv").write_bytes("id,label\n0,tea\n1,café\n".encode("cp1252"))
    with pytest.raises(tl.TokenloomError, match=r"line 3: .* Save the file as UTF-8"):
        tl.select(data, join=tmp_path / "labels.csv", on="id")
