"""`percentile`, `member` and `trained_tokens`, beside counts made one document at a time."""

import math
import random
from collections import Counter

import pytest
from helpers import prepared, some_texts, write_jsonl

import tokenloom as tl
from tokenloom.arrow_buffers import as_numbers
from tokenloom.datasets.dataset import node_of
from tokenloom.queries.expression import Expression
from tokenloom.queries.sql import connect
from tokenloom.selecting import steps
from tokenloom.tree import computed_columns, table

rng = random.Random(0)
SCORES = [None, math.nan, -math.inf, -1.5, -0.0, 0.0, 0.25, 0.25, 3.0, math.inf]
WEB = [
    {"text": text, "id": n, "score": rng.choice([*SCORES, rng.random()]), "lang": rng.choice(["en", "de", None])}
    for n, text in enumerate(some_texts(90))
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    prepared(root / "web", WEB, keep="id,score,lang", shard_size="2kB")
    pairs = [{"q": "q" * rng.randrange(1, 30), "a": "a" * n} for n in range(1, 25)]
    prepared(root / "chat", pairs, prompt_field="q", completion_field="a", shard_size="500B")
    return root


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(table, "BLOCK_DOCUMENTS", 64)
    monkeypatch.setattr(steps, "BLOCK_DOCUMENTS", 64)
    monkeypatch.setattr(computed_columns, "_MASK_TOKENS", 16)


def blend(*members, **settings):
    entries = [each if isinstance(each, dict | tl.Dataset) else {"type": "file", "path": each} for each in members]
    return tl.load({"type": "blended", "datasets": entries, "weights": [1] * len(members)} | settings)


@pytest.fixture(scope="module")
def mix(root):
    """It has repeats, a member without scores, and one that is listed twice."""
    repeated = tl.load(root / "web").select([rng.randrange(90) for _ in range(60)])
    return blend(root / "web", root / "chat", repeated, root / "web")


def percentiles(rows, value, group=lambda row: 0):
    known = [row for row in rows if value(row) is not None and value(row) == value(row)]

    def of(row):
        peers = [each for each in known if group(each) == group(row)]
        lower = sum(each["num_tokens"] for each in peers if value(each) < value(row))
        return lower / sum(each["num_tokens"] for each in peers)

    shares = {row["document"]: of(row) for row in known}
    return [shares.get(row["document"]) for row in rows]


def score(row):
    return row["score"]


@pytest.mark.parametrize(
    ("sql", "value", "group"),
    [
        ("percentile(score)", score, lambda row: 0),
        ("PERCENTILE(Score, lang)", score, lambda row: row["lang"]),
        ("percentile(score, lang, member)", score, lambda row: (row["lang"], row["member"])),
        ("percentile(percentile(score), id % 2)", score, lambda row: row["id"] % 2),
        ("{'p': percentile(-num_tokens, member)}.p", lambda row: -row["num_tokens"], lambda row: row["member"]),
        ("percentile(id / id, [lang])", lambda row: 1 if row["id"] else None, lambda row: row["lang"]),
    ],
)
def test_a_percentile_is_the_share_of_tokens_with_a_lower_value(mix, sql, value, group):
    rows = mix.table().to_pylist()
    with connect() as connection:
        expression = Expression(connection, table.DocumentTable(node_of(mix)), "where", sql)
        documents = as_numbers(mix.table(["document"])[0])
        expected = percentiles(rows, value, group)
        assert expression.evaluate(documents).to_pylist() == expected
        assert expression.evaluate(documents[5::7]).to_pylist() == expected[5::7]


def test_where_and_repeat_both_rank_among_all_documents_and_see_joined_columns(root, tmp_path):
    late = write_jsonl(tmp_path / "late.jsonl", [{"id": n, "late": n * 7 % 10} for n in range(80)])
    rules = {"where": "percentile(score, lang) >= 0.3", "repeat": "if(percentile(late) >= 0.5, 2, 1)"}
    chosen = tl.select(root / "web", tmp_path / "out", join=late, on="id", **rules)
    rows = tl.load(root / "web").table().to_pylist()
    by_score = percentiles(rows, score, lambda row: row["lang"])
    by_late = percentiles(rows, lambda row: row["id"] * 7 % 10 if row["id"] < 80 else None)
    expected = {n: 1 + ((by_late[n] or 0) >= 0.5) for n in range(90) if (by_score[n] or 0) >= 0.3}
    assert Counter(chosen.table()["id"].to_pylist()) == expected and set(expected.values()) == {1, 2}
    assert tl.select(chosen.select([]), where="percentile(score) > 0").num_documents == 0


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("score > percentile(score, 0.7)", r"as in: percentile\(score\) >= 0.7"),
        ("percentile() > 0", "write percentile"),
        ("percentile(distinct score) > 0", "write percentile"),
        ("percentile(score order by id) > 0", "write percentile"),
        ("percentile(score, by := lang) > 0", "write percentile"),
        ("score.percentile(id) > 0", "write percentile"),
        ("percentile(lang) > 0", r"percentile\(x, lang\).*try_cast\(lang as double\)"),
        ("percentile(scor) > 0", 'Did you mean "score"'),
        ("percentile(score + random()) > 0", "differs from run to run"),
        ("percentile(score - avg(score)) > 0", "one document only"),
    ],
)
def test_a_percentile_that_would_mislead_is_refused(root, sql, message):
    with pytest.raises(tl.TokenloomError, match=message):
        tl.select(root / "web", where=sql)


def test_keys_in_the_wrong_order_are_turned_round(root, tmp_path):
    first = tl.load(root / "web").table(["id"])[0][0].as_py()
    (tmp_path / "more.csv").write_text(f"doc_id,extra\n{first},1\n")
    with pytest.raises(tl.TokenloomError, match='on="id=doc_id"'):
        tl.select(root / "web", join=tmp_path / "more.csv", on="doc_id=id", where="extra = 1")


def members(dataset):
    return Counter(dataset.table(["member"])[0].to_pylist())


def test_members_are_named_as_weights_name_them_and_keep_their_names_in_selections(root, mix, tmp_path):
    assert members(mix) == {"web": 90, "chat": 24, "web (selection)": 60, "web (2)": 90}
    assert members(tl.select(mix, tmp_path / "even", where="document % 2 = 0", repeat=2)) == members(mix)
    assert members(tl.select(root / "web", tmp_path / "few", where="id < 5")) == {"web": 5}
    both = {"type": "concatenated", "name": "both", "datasets": [tl.load(root / "chat"), tl.load(tmp_path / "few")]}
    assert members(blend(both, tmp_path / "few")) == {"both": 29, "few": 5}
    assert members(tl.load({"type": "slice", "begin": 0.75, "dataset": both})) == {"chat": 2, "few": 5}


def test_bare_shards_keep_their_names_in_a_stored_selection(root, tmp_path, monkeypatch):
    monkeypatch.chdir(root)
    first, second = (next((root / name).glob("*.bin")).relative_to(root).with_suffix("") for name in ("web", "chat"))
    data = f"1 {first} 1 {second}"
    tl.select(data, tmp_path / "all")
    assert members(tl.load(tmp_path / "all")) == members(tl.load(data)) and len(members(tl.load(data))) == 2


@pytest.mark.filterwarnings("ignore:Nothing is left")
def test_trained_tokens_are_those_of_the_mask(mix):
    chosen = mix.select(sorted(rng.choices(range(60, 140), k=99)))
    expected = [int(chosen.loss_mask(n).sum()) for n in range(99)]
    assert chosen.table()["trained_tokens"].to_pylist() == expected
    assert tl.info(chosen)["trained_tokens"] == sum(expected) < chosen.num_tokens
    assert members(tl.select(mix, where="trained_tokens < num_tokens and trained_tokens > 20")) == {"chat": 5}


def test_a_kept_or_joined_column_takes_the_place_of_a_built_in_one(root, tmp_path):
    records = [{"text": "ab", "id": n, "Member": n, "trained_tokens": f"{n}k"} for n in range(3)]
    own = prepared(tmp_path / "own", records, keep="Member,trained_tokens")
    found = tl.select(own, where="member = 1").table()
    assert (found["Member"].to_pylist(), found["trained_tokens"].to_pylist()) == ([1], ["1k"])
    assert "member" not in found.column_names and tl.info(own)["trained_tokens"] == 9
    joined = tl.select(root / "web", where="member = 2", join=tmp_path / "own.jsonl", on="id")
    assert joined.table(["id", "member"]).to_pylist() == [{"id": 2, "member": 2}]
