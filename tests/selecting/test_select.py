"""`select` beside plain Python over the same records."""

import gzip
import itertools
import json
import random
import shlex
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from families import DATA, INTEROP
from helpers import documents_of, prepared, some_texts, texts_of, write_jsonl

import tokenloom as tl
from tokenloom.scanning import scan
from tokenloom.selecting import repeats as select_repeats
from tokenloom.selecting import steps as select_steps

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
    monkeypatch.setattr(select_steps, "BLOCK_DOCUMENTS", 128)
    monkeypatch.setattr(select_repeats, "_COPIES_AT_ONCE", 100)
    monkeypatch.setattr(select_repeats, "_BIN_BITS", 3)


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
    assert f"select {data} --where 'Score >= 3' --without {tmp_path}/german" in cli("info", tmp_path / "good").out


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


@pytest.mark.parametrize("repeated_by", ["select", "listing"])
def test_a_held_out_document_goes_with_all_its_repeats(data, repeated_by):
    listed = {"type": "concatenated", "datasets": [tl.load(data)] * 3}
    up = tl.select(data, repeat=3) if repeated_by == "select" else tl.load(listed)
    held = tl.select(up, tokens=500)
    rest = Counter({text: 3 for text in TEXTS if text not in texts_of(held)})
    assert len(rest) < 295 and Counter(texts_of(tl.select(up, without=held))) == rest
    run = tl.load({"type": "file", "path": up, "stages": [{"from_tokens": 0, "exclude": [held]}]})
    (batch,) = tl.Loader(run.samples(up.num_tokens - 1), 1)
    trained = bytes(token % 256 for token in batch.targets[0].tolist() if token >= 0).decode().split("\0")
    assert set(trained).isdisjoint(texts_of(held)) and set(trained) >= set(rest)


def test_of_equal_shards_in_a_copied_folder_only_the_copies_go(tmp_path):
    for name, texts in {"a": TEXTS[:50], "b": TEXTS[:50], "c": TEXTS[50:99]}.items():
        write_jsonl(tmp_path / f"raw/{name}.jsonl", texts)
    tl.prepare(tmp_path / "raw", tmp_path / "first", tokenizer="bytes", shard_size=3500)
    assert tl.info(tmp_path / "first")["shards"] == 3
    copies = tl.select(tmp_path / "first", where="source_name = 'b.jsonl'")
    moved = tl.select(shutil.copytree(tmp_path / "first", tmp_path / "second"), where="true")
    assert texts_of(tl.select(moved, without=copies)) == TEXTS[:99]


@pytest.mark.parametrize("again", ["the same input", "a moved input", "an input with a new first line"])
def test_a_source_that_was_prepared_again_is_not_skipped(data, tmp_path, again):
    code = some_texts(40, tag="code")
    found_in = tl.load([tl.load(data), tl.load(prepared(tmp_path / "code", code))])
    found = tl.select(found_in, tmp_path / "found", where="document in (3, 310)")
    name = "moved" if again == "a moved input" else "code"
    raw = write_jsonl(tmp_path / f"{name}.jsonl", ["new", *code] if "new" in again else code)
    tl.prepare(raw, tmp_path / "code2", tokenizer="bytes", shard_size=500)
    run = {"type": "concatenated", "datasets": [tl.load(data), tl.load(tmp_path / "code2")]}
    stage = {"from_tokens": 0, "exclude": [tmp_path / "found"]}
    with pytest.raises(tl.TokenloomError, match=r"`without`: .*code2 holds the data of .*code, prepared again"):
        tl.select(run, without=found)
    with pytest.raises(tl.TokenloomError, match=r"exclude: .*code2 holds the data of .*allow_unmatched"):
        tl.load(run | {"stages": [stage]})
    assert tl.load(run | {"stages": [stage | {"allow_unmatched": True}]}).num_documents >= 340
    assert TEXTS[3] not in texts_of(tl.select(run, without=found_in.select([3])))  # which has nothing of that source
    books = tl.load(prepared(tmp_path / "books", some_texts(9, tag="book")))
    assert tl.select([tl.load(data), books], without=found).num_documents == 308


def test_an_exclusion_must_share_a_shard_with_the_run(data, tmp_path):
    other = tl.load(prepared(tmp_path / "other", some_texts(9, tag="other")))
    entry = {"type": "file", "path": data, "stages": [{"from_tokens": 0, "exclude": [other.select([1])]}]}
    with pytest.raises(tl.TokenloomError, match=r'"other \(selection\)" has no shard in common'):
        tl.load(entry)
    assert tl.load({"type": "concatenated", "datasets": [entry, other]}).num_documents == 309


def test_columns_that_differ_in_case_are_one(tmp_path):
    members = [
        tl.load(prepared(tmp_path / text, [{"text": text + str(n), name: n} for n in range(2)], keep=name))
        for text, name in [("a", "Score"), ("b", "score")]
    ]
    both = tl.load({"type": "concatenated", "datasets": members})
    assert texts_of(tl.select(both, where="score >= 1")) == ["a1", "b1"]
    assert tl.info(both)["columns"] == ["Score"] and both.table(["score"])[0].to_pylist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("named", "names"),
    [
        ("raw", ["web/en/a.jsonl", "web/en/b.jsonl"]),
        ("raw/web/*/*.jsonl", ["en/a.jsonl", "en/b.jsonl"]),
        ("raw/web/en/a.jsonl", ["a.jsonl"]),
        (["raw/web/en", "more/a.jsonl"], ["raw/web/en/a.jsonl", "raw/web/en/b.jsonl", "more/a.jsonl"]),
    ],
)
def test_source_name_is_relative_to_what_was_named(tmp_path, monkeypatch, named, names):
    monkeypatch.chdir(tmp_path)
    for path in ("raw/web/en/a.jsonl", "raw/web/en/b.jsonl", "more/a.jsonl"):
        write_jsonl(tmp_path / path, [path])
    tl.prepare(named, "out", tokenizer="bytes", shard_size=40)
    assert tl.load("out").table()["source_name"].to_pylist() == names


def test_source_name_of_older_folders_and_of_records_that_have_one(tmp_path):
    assert set(tl.load(DATA / "formats/v1/megatron").table()["source_name"].to_pylist()) == {"sums.jsonl"}
    own = prepared(tmp_path / "own", [{"text": "a", "source_name": 7}], keep="source_name")
    assert tl.select(own, where="source_name = 7").table()["source_name"].to_pylist() == [7]
    tl.convert(own, tmp_path / "converted")
    assert tl.info(tmp_path / "converted")["columns"] == ["source_name"]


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


def test_rows_of_one_input_are_not_joined_to_another_of_the_same_name(tmp_path):
    for month in ("june", "july"):
        (tmp_path / month).mkdir()
        tl.prepare(
            write_jsonl(tmp_path / month / "0.jsonl", [{"text": month}]), tmp_path / month / "out", tokenizer="bytes"
        )
    both = {"type": "concatenated", "datasets": [tl.load(tmp_path / month / "out") for month in ("june", "july")]}
    row = {"source_name": "0.jsonl", "source_file": str(tmp_path / "june/0.jsonl"), "source_row": 1, "mark": 5}
    marks = write_jsonl(tmp_path / "marks.jsonl", [row])
    with pytest.raises(tl.TokenloomError, match=r"is that of both .*july/0.jsonl and .*june/0.jsonl"):
        tl.select(both, join=marks, on="source_name,source_row")
    assert tl.select(both, join=marks, on="source_file,source_row").table()["mark"].to_pylist() == [5, None]
    assert tl.select(tmp_path / "june/out", join=marks, on="source_row,source_name").table()["mark"].to_pylist() == [5]


def test_a_folder_that_holds_another_result_names_what_differs(data, tmp_path, cli, monkeypatch):
    out = tmp_path / "hits"
    tl.find(data, regex="a", out=out)
    with pytest.raises(tl.TokenloomError, match='made with `regex="a"` and without `ignore_case`'):
        tl.find(data, regex="b", ignore_case=True, out=out)
    with pytest.raises(tl.TokenloomError, match=r"made with other data\."):
        tl.find(tl.load(data).select([0]), regex="a", out=out)
    monkeypatch.setattr(scan, "UNIT_TOKENS", 50_000)
    assert tl.find(data, "a", ignore_case=True, out=tmp_path / "half", part="0/2") is None
    assert "work that was begun with --ignore-case." in cli("find", data, "a", "--out", tmp_path / "half").err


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
        ("url,quality,quality\n01,1,2\n", 'two columns are named "quality"'),
        ("url,quality,Quality\n01,1,2\n", 'both call "quality"'),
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
        ("--seed 1 --seed 2", "--seed is given 2 times"),
        ("--where 'score > 1 limit 5'", "syntax error"),
        ("--where 'true), (false'", "not one expression"),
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


def joined(data, folder, parts, on="id"):
    """The joined columns of the first three documents."""
    folder.mkdir()
    for name, content in parts.items():
        (folder / name).write_text(content)
    table = tl.select(data, where="id < 3", join=folder, on=on).table()
    return {
        name: table[name].to_pylist() for name in table.column_names[table.column_names.index("parent_document") + 1 :]
    }


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["01/02/2024", "13/02/2024", "02/13/2024"], None),
        (["no", "no", "no"], None),
        (["0x1F", "7", "8"], None),
        (["1", "2", "true"], None),
        (["", "9", "10"], [None, 9, 10]),
        (["1", "2", "2.5"], [1.0, 2.0, 2.5]),
        (["NaN", "inf", "-Infinity"], [np.nan, np.inf, -np.inf]),
        (["True", "", "false"], [True, None, False]),
        (["x" * 3_000_000, "a", "b"], None),
    ],
)
def test_cells_of_all_files_have_the_one_type_that_keep_gives_them(data, tmp_path, cells, values):
    parts = {f"{n}.csv": f"id,value\n{n},{cell}\n" for n, cell in enumerate(cells)}
    found = joined(data, tmp_path / "parts", parts | {"header only.csv": "id,value\n"})["value"]
    tl.prepare(tmp_path / "parts", tmp_path / "kept", tokenizer="bytes", text_field="id", keep="value")
    assert repr(found) == repr(values or cells) == repr(tl.load(tmp_path / "kept").table()["value"].to_pylist())


def test_files_of_several_formats_make_one_table(data, tmp_path):
    wide = json.dumps({"ID": 2, "q": 0.5, "tags": ["a"]} | {f"key{n}": n for n in range(300)})
    parts = {"train.csv": "id,Q,note\n0,1,7\n", "test.jsonl": '{"id": "1", "q": null, "note": "x"}', "c.jsonl": wide}
    found = joined(data, tmp_path / "parts", parts)
    assert [found[name] for name in ("q", "note", "tags", "key299")] == [
        [1.0, None, 0.5],
        ["7", "x", None],
        [None, None, ["a"]],
        [None, None, 299],
    ]


@pytest.mark.parametrize("name", ["keys.csv", "keys.jsonl"])
def test_a_key_matches_only_the_number_that_it_is(data, tmp_path, name):
    lines = {"keys.csv": "id,q\n1.6,1\n0x2,2\n1.0,3\n", "keys.jsonl": '{"id": 1.6, "q": 1}\n{"id": 1.0, "q": 3}'}
    assert joined(data, tmp_path / "parts", {name: lines[name]}) == {"q": [None, 3, None]}


def test_a_part_of_unknown_suffix_is_not_passed_over(data, tmp_path):
    with pytest.raises(tl.TokenloomError, match=r"b\.scores is not joined.* 299 documents have no row"):
        joined(data, tmp_path / "parts", {"a.csv": "id,q\n0,1\n", "b.scores": "id,q\n1,1\n"})
    assert tl.select(data, where="q = 1", join=tmp_path / "parts/*.csv", on="id").num_documents == 1
