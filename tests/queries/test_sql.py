"""Users' SQL beside a Python function of one record, on a table that DuckDB cuts into many batches."""

import datetime
import math
import operator
import os
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.datasets.dataset import node_of
from tokenloom.queries.expression import Expression
from tokenloom.queries.sql import connect
from tokenloom.tree.table import DocumentTable

COUNT = 130_000  # DuckDB works on 2,048 rows at a time, and gives a thread 122,880
rng = random.Random(0)
KINDS = [
    {
        "good": rng.choice([0, 0, 1, 3, None]),
        "total": rng.choice([0, 2, 4]),
        "score": rng.choice([None, math.nan, -1.0, 0.25, 4.0]),
        "tags": rng.sample("abc", rng.randrange(3)),
        "parts": [rng.choice([math.nan, 0.0, 2.0])],
    }
    for _ in range(97)
]
KIND_OF = np.random.default_rng(0).integers(len(KINDS), size=COUNT)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sql")
    table = pa.Table.from_pylist([kind | {"text": "x"} for kind in KINDS]).take(KIND_OF)
    seen = pa.array(np.arange(COUNT) * 3600, pa.timestamp("s", "UTC"))
    pq.write_table(table.append_column("seen", seen), folder / "in.parquet")
    tl.prepare(folder / "in.parquet", folder / "data", tokenizer="bytes", keep=[*KINDS[0], "seen"], shard_size="200kB")
    return folder / "data"


def applied(template, function, *parts):
    """SQL and its oracle, from those of the parts. A null or a NaN among them gives null."""

    def oracle(record):
        values = [part(record) for _, part in parts]
        value = None if None in values else function(*values)
        return None if value != value else value

    return template.format(*(sql for sql, _ in parts)), oracle


def divide(above, below):
    with np.errstate(all="ignore"):
        return float(np.float64(above) / below)


def either(one, other):
    def oracle(record):
        values = one[1](record), other[1](record)
        return True if True in values else None if None in values else False

    return f"({one[0]} or {other[0]})", oracle


def coalesced(one, other):
    return f"coalesce({one[0]}, {other[0]})", lambda row: other[1](row) if (value := one[1](row)) is None else value


def column(sql, function):
    return applied("{}", lambda value: value, (sql, function))


GOOD, TOTAL, SCORE = (column(name, operator.itemgetter(name)) for name in ("good", "total", "score"))
HALF = column("0.5", lambda row: 0.5)
HAS_A = column("('a' = any(tags))", lambda row: "a" in row["tags"])
LEAVES = [
    *(GOOD, TOTAL, SCORE, HALF),
    column("parts[1]", lambda row: row["parts"][0]),
    column("(select count(*) from unnest(tags) t(tag) where tag > 'a')", lambda row: len({*row["tags"]} - {"a"})),
    column("try_cast('nan' as double)", lambda row: math.nan),
]
NUMBERS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.one_of(
        st.builds(applied, st.just("({} / {})"), st.just(divide), inner, inner),
        st.builds(applied, st.just("({} - {})"), st.just(operator.sub), inner, inner),
        st.builds(applied, st.just("(select abs({}))"), st.just(abs), inner),
        st.builds(coalesced, inner, inner),
    ),
    max_leaves=3,
)
CONDITIONS = st.recursive(
    st.one_of(
        st.builds(applied, st.just("({} > {})"), st.just(operator.gt), NUMBERS, NUMBERS),
        st.sampled_from([HAS_A, column("('b' != all(tags))", lambda row: "b" not in row["tags"])]),
    ),
    lambda inner: (
        st.builds(either, inner, inner) | st.builds(applied, st.just("(not {})"), st.just(operator.not_), inner)
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def evaluate(data):
    table = DocumentTable(node_of(tl.load(data)))
    with connect() as connection:
        yield lambda sql, documents: Expression(connection, table, "where", sql).evaluate(documents)


@settings(max_examples=20)
@given(CONDITIONS | NUMBERS, st.sampled_from([1, 7]))
@example(HAS_A, 1)
@example(applied("{} > {}", operator.gt, applied("{} / {}", divide, GOOD, TOTAL), HALF), 1)
def test_each_document_gets_its_own_value(evaluate, expression, step):
    sql, oracle = expression
    documents = np.arange(0, COUNT, step)
    expected = np.array(list(map(oracle, KINDS)), float)[KIND_OF[documents]]
    found = evaluate(sql, documents).cast(pa.float64())
    assert found.null_count == np.isnan(expected).sum()
    np.testing.assert_allclose(found.to_numpy(zero_copy_only=False), expected)


def test_where_repeat_and_join_keep_each_value_with_its_document(data, tmp_path):
    shuffled = np.random.default_rng(1).permutation(COUNT)
    pq.write_table(pa.table({"document": shuffled, "marks": [[n % 3] for n in shuffled]}), tmp_path / "marks.parquet")
    rules = {"where": "'a' = any(tags)", "repeat": "if(1 = any(marks), 2, 1)"}
    table = tl.select(data, join=tmp_path / "marks.parquet", on="document", **rules).table(["parent_document", "marks"])
    numbers = table["parent_document"].to_pylist()
    assert Counter(numbers) == {n: 1 + (n % 3 == 1) for n, kind in enumerate(KIND_OF) if "a" in KINDS[kind]["tags"]}
    assert table["marks"].to_pylist() == [[n % 3] for n in numbers]


@pytest.mark.parametrize(
    "sql",
    [
        "uuid()",
        "gen_random_uuid()",
        '"random"()',
        "main.Random /* */ ()",
        "[random() for tag in tags]",
        "now()",
        "current_date",
        "age(seen)",
        "(select * from range(9) using sample 1)",
    ],
)
def test_what_differs_between_runs_is_refused(evaluate, sql):
    with pytest.raises(tl.TokenloomError, match="differs from run to run"):
        evaluate(sql, np.arange(1))


@pytest.mark.parametrize(
    ("sql", "value"),
    [
        ("'random()' -- now()", "random()"),
        ("year(seen + interval 400 day)", 1971),
        ("(seen + age(seen, seen))::date", datetime.date(1970, 1, 1)),
        ("if(isnan(0 / 0), 1, error('no'));", 1),
        ("[x / x for x in [0, 2]]", [None, 1]),
        ("'nan'::varchar", "nan"),
        ("-(2 - 3) * 1e-7 - -1", 1 + 1e-7),
        (" + ".join(["0 / 1"] * 40), 0),
    ],
)
def test_what_only_looks_doubtful_is_evaluated(evaluate, sql, value):
    assert evaluate(sql, np.arange(1)).to_pylist() == [value]


def test_times_are_in_utc_on_any_machine(data):
    code = f"import tokenloom as tl; print(tl.select({str(data)!r}, where=\"seen < '1970-01-02'\").num_documents)"
    assert subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"TZ": "Asia/Tokyo"}).strip() == b"24"
