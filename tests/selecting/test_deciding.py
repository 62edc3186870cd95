"""Which copy stays, how many it had, and joins that need no shared name: each beside plain Python."""

import json
import pickle
import random
import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import prepared, texts_of, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.deduplication import copy_rules, exact_stages
from tokenloom.inputs.formats import json_columns
from tokenloom.inputs.options import Field
from tokenloom.inputs.stored_values import from_values
from tokenloom.queries import join as table_join
from tokenloom.scanning import scan
from tokenloom.selecting import clusters

rng = random.Random(0)


def prose(count):
    return " ".join("".join(rng.choices("abcdefgh", k=rng.randrange(3, 8))) for _ in range(count))


PAGES = [prose(100) for _ in range(20)]
RECORDS = [
    {
        "text": PAGES[page] + rng.choice(["", "", " one", " two"]),
        "page": page,
        "url": rng.choice([None, *"abcdefghijkl"]),
        "score": rng.choice([None, 1, 2, 3.5]),
        "crawl": rng.choice([None, "2023-40", "2024-10"]),
    }
    for page in rng.choices(range(20), k=70)
]
KEPT = "page,url,score,crawl"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("deciding") / "data", RECORDS, keep=KEPT, shard_size="12kB")


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    for module in (clusters, copy_rules, table_join):
        monkeypatch.setattr(module, "BLOCK_DOCUMENTS", 32)


def staying_for(records, key, best=()):
    """For each record, the number of the one that stays."""

    def merit(number):
        return [(records[number][name] is not None, records[number][name]) for name in best], -number

    keys = [[record[name] for name in key] for record in records]
    return [
        number if None in own else max((n for n, other in enumerate(keys) if other == own), key=merit)
        for number, own in enumerate(keys)
    ]


def found_in(copies):
    table = copies.table(["parent_document", "duplicate_of"]).to_pydict()
    return dict(zip(*table.values(), strict=True))


def copies_among(staying):
    return {number: stays for number, stays in enumerate(staying) if stays != number}


@pytest.mark.parametrize(
    ("options", "key", "best"),
    [
        ({}, ["page"], ["score"]),
        ({"exact": True}, ["text"], ["crawl", "score"]),
        ({"key": "url"}, ["url"], []),
        ({"key": "url, crawl"}, ["url", "crawl"], ["score"]),
    ],
)
def test_the_best_copy_stays_nulls_come_last_and_a_tie_goes_to_the_first(data, options, key, best):
    found = tl.duplicates(data, best=", ".join(best) or None, **options)
    assert found_in(found) == copies_among(staying_for(RECORDS, key, best))


@pytest.mark.parametrize("options", [{"key": "page"}, {}])
def test_parts_of_a_blend_with_repeats_go_on_after_a_kill(data, tmp_path, monkeypatch, options):
    more = [record | {"score": 9} for record in RECORDS[:3]]
    members = [tl.load(data).select([*range(70), *range(70)]), tl.load(prepared(tmp_path / "more", more, keep=KEPT))]
    blend = tl.load({"type": "blended", "datasets": members, "weights": [1, 1]})
    monkeypatch.setattr(scan, "UNIT_TOKENS", 40_000)
    options = options | {"best": "score", "out": tmp_path / "copies"}
    assert tl.duplicates(blend, part="1/2", **options) is None

    def kill(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(exact_stages, "are_one_stored", kill)
        tl.duplicates(blend, part="0/2", **options)
    found = tl.duplicates(blend, part="0/2", **options)
    staying = staying_for(RECORDS * 2 + more, ["page"], ["score"])
    assert found_in(found) == {n: stays for n, stays in copies_among(staying).items() if n - 70 != stays or stays >= 70}
    sizes = Counter(record["page"] for record in RECORDS + more)
    left = tl.select(blend, without=found).table(["page", "copies"]).to_pylist()
    assert {row["page"]: row["copies"] for row in left} == sizes
    with pytest.raises(tl.TokenloomError, match="overwrite"):
        tl.duplicates(blend, **options | {"best": "-score"})


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--best", "scroe"], '"score"'), (["--key", "url", "--exact"], "no text"), (["--best", "[score]"], "single")],
)
def test_a_slip_is_reported_before_the_scan(data, tmp_path, cli, flags, message):
    assert message in cli("duplicates", data, *flags, "--out", tmp_path / "out").err
    assert not (tmp_path / "out").exists()


def test_the_turns_of_one_conversation_share_a_key_and_all_stay(tmp_path):
    messages = [{"role": role, "content": "Hm."} for role in ["user", "assistant"] * 2]
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    options = {"messages_field": "messages", "train_on": "each", "chat_template": tmp_path / "t.jinja", "keep": "id"}
    chats = prepared(tmp_path / "data", [{"messages": messages, "id": 1}] * 2, **options)
    assert found_in(tl.duplicates(chats, key="id")) == {2: 0, 3: 0}


def test_copies_are_counted_used_and_added_up_by_a_later_search(data, tmp_path):
    sizes = Counter(staying_for(RECORDS, ["text"]))
    exact = tl.duplicates(data, exact=True, out=tmp_path / "exact")
    repeated = tl.select(data, without=exact, where="copies > 1", repeat="copies")
    assert Counter(texts_of(repeated)) == {RECORDS[n]["text"]: size for n, size in sizes.items() if size > 1}
    assert all(row["copies"] == sizes[row["parent_document"]] for row in repeated.table().to_pylist())

    unique, by_page = tl.select(data, tmp_path / "unique", without=exact), Counter(r["page"] for r in RECORDS)
    for rest in (
        tl.select(unique, without=tl.duplicates(unique, key="page", best="score")),
        tl.select(data, without=[exact, tl.duplicates(data, key="page")]),
    ):
        assert {row["page"]: row["copies"] for row in rest.table().to_pylist()} == by_page
    assert tl.select(unique, without=exact).table()["copies"] == unique.table()["copies"]


def test_a_kept_column_called_copies_stays_as_it_is(tmp_path):
    books = prepared(tmp_path / "data", [{"text": "a", "Copies": 500}] * 2, keep="Copies")
    assert tl.select(books, without=tl.duplicates(books), where="copies = 500").table()["Copies"].to_pylist() == [500]


def test_pages_that_lose_all_their_copies_are_counted(data, tmp_path, cli):
    staying, passes = staying_for(RECORDS, ["page"]), [(record["score"] or 0) >= 2 for record in RECORDS]
    lost = {stays for n, stays in enumerate(staying) if passes[n] and not passes[stays]}
    copies = tl.duplicates(data, key="page", out=tmp_path / "copies")
    shown = cli("select", data, "--without", tmp_path / "copies", "--where", "score >= 2", "--out", tmp_path / "a").out
    assert lost and f"left out too: {len(lost)}." in shown

    def summary(*given, **options):
        return tl.info(tl.select(*given, **options))["selection"]

    good = tl.select(data, where="score >= 2")
    assert summary(good, without=copies)["lost_pages"] == len(lost)
    assert summary(good, without=tl.duplicates(good, key="page"))["lost_pages"] == 0
    assert summary(data, where="score >= 2", without=tl.duplicates(data, key="page", best="score"))["lost_pages"] == 0
    with_copies = [n for n, size in Counter(staying).items() if size > 1 and not passes[n]]
    assert summary(tl.select(data, without=copies), where="score >= 2")["dropped_with_copies"] == len(with_copies)
    # Each of two searches keeps what the other removes.
    last = tl.duplicates(data, key="page", best="document")
    assert summary(data, without=[copies, last])["lost_pages"] == len(set(copies_among(staying).values()))


@pytest.mark.parametrize("on", ["all", "prompt"])
@pytest.mark.parametrize("layout", ["{passage} {question}", "{question} {passage}", "{passage} {question} {rules}"])
@pytest.mark.parametrize("passages", [2, 10])  # of 10, each question is text that many documents share
def test_other_questions_about_one_passage_are_no_copies(tmp_path, on, layout, passages):
    questions = ["Is the mill open on Sundays?", "Is the mill open on Mondays?", "Is the mill open on Sundays too?"]
    questions = [questions[0], "Did a carter offer any oak?"] if "rules" in layout else questions
    parts = [{"passage": prose(300), "rules": prose(60)} for _ in range(passages)]
    prompts = [layout.format(question=question, **each) for each in parts for question in questions]
    words = prompts[0].split()
    edited = [prompts[1].upper(), " ".join([*words[:150], "slip", *words[151:]])]
    records = [{"p": prompt, "c": " Yes."} for prompt in prompts + edited]
    data = prepared(tmp_path / "data", records, prompt_field="p", completion_field="c")
    assert found_in(tl.duplicates(data, on=on)) == {len(prompts): 1, len(prompts) + 1: 0}


@pytest.mark.parametrize("options", [{"key": "page"}, {}])
def test_the_stages_can_be_sent_to_other_processes_with_a_selection_s_columns(data, tmp_path, monkeypatch, options):
    scored, run_unit = tl.score(data, lambda texts: [1] * len(texts), tmp_path / "s", name="one"), scan._Work.__call__
    monkeypatch.setattr(scan._Work, "__call__", lambda work, *rest: run_unit(pickle.loads(pickle.dumps(work)), *rest))
    found = tl.duplicates(scored, best="one * score", **options)
    assert found_in(found) == copies_among(staying_for(RECORDS, ["page"], ["score"]))


def test_keys_are_equal_where_sql_says_so(tmp_path):
    values = [("a", "bc", 0.0, [1, None]), ("ab", "c", -0.0, [1]), ("A", "bc", 1.5, [1, None]), ("a", "bc", 2.0, [])]
    records = [{"text": "x", **dict(zip("abxl", each, strict=True))} for each in values]
    data = prepared(tmp_path / "data", records, keep="a,b,x,l")
    keys = {"a, b": {3: 0}, "x": {1: 0}, "l": {2: 0}, "nullif(a, a)": {}, "upper(a)": {2: 0, 3: 0}}
    assert {key: found_in(tl.duplicates(data, key=key)) for key in keys} == keys


def test_keys_of_different_names(data, tmp_path):
    rows = [{"n": page, "when": "2024-10", "url": "theirs", "quality": page / 2} for page in range(20)]
    write_jsonl(tmp_path / "scores.jsonl", rows)
    table = tl.select(data, join=tmp_path / "scores.jsonl", on="page=n, crawl = when").table()
    assert table["quality"].to_pylist() == [r["page"] / 2 if r["crawl"] == "2024-10" else None for r in RECORDS]
    with pytest.raises(tl.TokenloomError, match="page=NAME"):
        tl.select(data, join=tmp_path / "scores.jsonl", on="page")


def write_lines(path, rows):
    """Blank lines, a header and cells of two lines all set a record's line apart from its number."""
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        lines = [",".join(rows[0]), *(",".join(f'"{value}"' for value in row.values()) for row in rows)]
        path.write_text("\n".join(lines) + "\n")
    else:
        path.write_text("".join(json.dumps(row) + "\n" * (1 + (n % 7 == 3)) for n, row in enumerate(rows)))


@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_line_by_line_through_skips_splits_files_and_selections(tmp_path, suffix, skips):
    files = {"b": range(30), "a": range(30, 60), "c": range(60, 61)}
    for name, numbers in files.items():
        rows = [{"text": "" if skips and n % 10 in (0, 9) else f"page\n{n}", "n": n} for n in numbers]
        write_lines(tmp_path / f"in/{name}{suffix}", rows)
        write_lines(tmp_path / f"each/{name}.scores.csv", [{"q": n} for n in numbers])
    write_lines(tmp_path / "all.jsonl", [{"q": n} for n in range(61)])
    inputs = [tmp_path / f"in/{name}{suffix}" for name in files]
    tl.prepare(inputs, tmp_path / "data", tokenizer="bytes", keep="n", splits="train=2,validation=1", shard_size=400)
    held_out = tl.load(tmp_path / "data", split="validation")
    chosen = tl.load({"type": "concatenated", "datasets": [held_out.select([3, 1, 3]), tl.load(tmp_path / "data")]})
    for join in ("each", "all.jsonl"):
        table = tl.select(chosen, join=tmp_path / join).table()
        assert table["q"].to_pylist() == table["n"].to_pylist() and len(table) > 20
    write_lines(tmp_path / "each/a.scores.csv", [{"q": n} for n in range(29)])
    write_lines(tmp_path / "each/b.scores.csv", [{"q": n} for n in range(31)])
    with pytest.raises(tl.TokenloomError, match=r"a\.scores\.csv has 29 rows, and .* 30 records"):
        tl.select(chosen, join=tmp_path / "each")
    shutil.rmtree(tmp_path / "in")
    if skips:
        with pytest.raises(tl.TokenloomError, match="records were skipped"):
            tl.select(chosen, join=tmp_path / "all.jsonl")
    else:
        assert tl.select(chosen, join=tmp_path / "all.jsonl", where="q <> n").num_documents == 0


def test_line_by_line_in_a_blend_counts_bad_records_and_checks_shared_columns(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a", "id": "x"}\n{broken\n{"text": "b", "id": "x"}\n')
    tl.prepare(tmp_path / "a.jsonl", tmp_path / "a", tokenizer="bytes", keep="id", on_error="skip")
    tl.prepare([{"text": ""}, {"text": "c", "id": "y"}], tmp_path / "b", tokenizer="bytes", keep="id")
    blend = tl.load({"type": "blended", "datasets": [tl.load(tmp_path / name) for name in "ab"], "weights": [1, 3]})
    rows = [{"id": "x", "q": [[0, 1, 0.5]]}, {}, {"id": "x", "q": [[0, 1, 0.1]]}, {}, {"id": "y", "q": [[0, 1, 0.9]]}]
    path = tmp_path / "attributes.jsonl"
    write_jsonl(path, rows)
    assert texts_of(tl.select(blend, join=path, where="q[1][3] >= 0.5")) == ["a", "c"]
    for wrong, message in ((rows[::-1], "in record 1, \"id\" is 'y'"), (rows[1:], "4 rows, and the input 5 records")):
        write_jsonl(path, wrong)
        with pytest.raises(tl.TokenloomError, match=message):
            tl.select(blend, join=path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("s.csv", b"page,q\n1,2,3\n"),
        ("s.csv", b'page,q\n1,"a"b\n'),
        ("s.csv", b'page,q\n1,"a\\"b"\n'),
        ("s.csv", b'page,q\n1,"a\n2,b\n'),
        ("s.csv", b"1,2\n3,4\n"),
        ("s.csv", b"page,q\n\xff,1\n"),
        ("s.csv", "page,q\n1,2\n".encode("utf-16-le") * 9),
        ("s.tsv", b'page\tq\n1\t"a\n2\tb"\n'),
        ("s.jsonl", b'{"page": "\xff"}\n'),
        ("s.scores", b"page,q\n1,2\n"),
    ],
)
def test_advice_about_a_joined_file_names_only_what_select_has(data, tmp_path, cli, name, content):
    (tmp_path / name).write_bytes(content)
    message = cli("select", data, "--join", tmp_path / name, "--on", "page", "--out", tmp_path / "out").err
    assert name in message and "Save the file as UTF-8" in message
    assert {word for word in message.split() if word.startswith(("--", "`"))} <= {"--join", "--on"}


VALUES = st.recursive(
    st.sampled_from([None, True, 1, -7, 2**53 + 1, 2**63, 2**64, 0.5, 1.0, "", "é", "7", "2024-01-02", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=3,
)


@given(st.lists(st.dictionaries(st.sampled_from("ab"), VALUES, min_size=1), min_size=1, max_size=3))
def test_whole_records_from_arrow_are_those_from_python(records):
    lines = [json.dumps(record).encode() + b"\n" for record in records]
    parsed = json_columns.parse_records(b"".join(lines), sum(map(len, lines)), lines[:1])
    if parsed is not None:
        assert parsed.to_pylist() == from_values(records, Field.whole_record()).to_pylist()
        ours, pythons = pa.schema(parsed.type), pa.schema(from_values(records, Field.whole_record()).type)
        # Equal but for the order of their fields, which older versions of Arrow sort.
        assert pa.unify_schemas([ours, pythons]) == ours and pa.unify_schemas([pythons, ours]) == pythons


@pytest.mark.parametrize("best", [None, "score"])
@pytest.mark.parametrize(("options", "key"), [({}, "page"), ({"exact": True}, "text"), ({"key": "page"}, "page")])
def test_an_excluded_copy_does_not_stay_in_place_of_another(data, tmp_path, options, key, best):
    records = [each | {"is_in": each["score"] != 3.5 and n > 9} for n, each in enumerate(RECORDS)]
    taken_down = tl.load(data).select([n for n, each in enumerate(records) if not each["is_in"]])
    run = {"type": "file", "path": data, "stages": [{"from_tokens": 0, "exclude": [taken_down]}]}
    tl.duplicates(data, best=best, out=tmp_path / "copies", **options)
    with pytest.raises(tl.TokenloomError, match="overwrite"):  # what was found without exclusions is no answer
        tl.duplicates(run, best=best, out=tmp_path / "copies", **options)
    staying = staying_for(records, [key], ["is_in", best] if best else ["is_in"])
    assert found_in(tl.duplicates(run, best=best, **options)) == copies_among(staying)


def test_a_dropped_page_counts_once_and_only_if_a_copy_may_have_passed(data):
    def dropped(given, where):
        return tl.info(tl.select(given, where=where))["selection"].get("dropped_with_copies", 0)

    best = tl.select(data, without=tl.duplicates(data, key="page", best="score, crawl"))
    assert dropped(best, "score > 3") == dropped(best, "percentile(score) >= 0.9") == 0
    expected = sum(row["copies"] > 1 and (row["score"] or 9) >= 3 for row in best.table().to_pylist())
    assert dropped(best, "score < 3") == dropped(tl.select(best, repeat="3"), "score < 3") == expected > 0


def test_a_percentile_in_percent_gets_a_hint(data, recwarn):
    assert tl.select(data, where="100 * percentile(page) >= 70").num_documents and not recwarn
    for where in ("percentile(score)>=70", "percentile(score, url) < 70"):
        with pytest.warns(Warning, match="from 0 to 1, so write 0.7 for 70%"):
            tl.select(data, where=where)
