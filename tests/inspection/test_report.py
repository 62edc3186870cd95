"""The report's figures beside naive counts, and its page as a parser sees it. `browser_check.py` renders it."""

import datetime
import json
import math
import random
from html.parser import HTMLParser

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from families import INTEROP
from helpers import prepared, some_texts
from hypothesis import given
from hypothesis import strategies as st
from marked_up import COLUMN, MARKUP, MEMBER, SPELLED, marked_up

import tokenloom as tl
from tokenloom.datasets.dataset import node_of
from tokenloom.display import label_of
from tokenloom.inspection import breakdown, report
from tokenloom.inspection.breakdown import breakdown_figure
from tokenloom.tree import table

rng = random.Random(0)
RECORDS = [
    {
        "text": text,
        "stars": n % 4,
        "site": f"site {rng.randrange(40)}",
        "score": rng.choice([rng.gauss(0, 1), rng.gauss(9, 0.1)]) if n % 9 else None,
    }
    for n, text in enumerate(some_texts(300, longest=200))
]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.rows, self.text = set(), [], [], ""
        self._is_shown = self._is_in_row = False
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        self._is_shown = ("class", "short") not in attributes
        self._is_in_row |= tag == "tr"
        if tag == "tr":
            self.rows.append([])
        elif tag in ("th", "td"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self._is_in_row &= tag != "tr"

    def handle_data(self, data):
        self.text += data
        if self._is_in_row and self._is_shown and self.rows[-1]:
            self.rows[-1][-1] += data.strip()


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(table, "BLOCK_DOCUMENTS", 150)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A selection of a blend, of which one member is a selection with repeats, and the other has masks."""
    root = tmp_path_factory.mktemp("report")
    prepared(root / "web", RECORDS, keep="stars,site,score", shard_size="16kB")
    prepared(root / "chat", [{"q": "q" * n, "a": "a"} for n in range(1, 31)], prompt_field="q", completion_field="a")
    good = tl.select(root / "web", root / "good", where="stars > 0", repeat="if(stars = 3, 2, 1)")
    mix = tl.load({"type": "blended", "datasets": [good, tl.load(root / "chat")], "weights": [3, 1]})
    return tl.select(mix, root / "long", where="num_tokens > 10")


def counts(rows):
    return len(rows), sum(row["num_tokens"] for row in rows)


def is_in(value, bar):
    if "value" in bar or value is None:
        return "value" in bar and value == bar["value"]
    return (bar["from"] is None or bar["from"] <= value) and (bar["to"] is None or value < bar["to"])


def test_every_bar_is_a_naive_count(data, tmp_path):
    facts, rows, page = tl.report(data, tmp_path / "r.html"), data.table().to_pylist(), Page(tmp_path / "r.html")
    assert json.loads(json.dumps(facts)) == facts and (facts["documents"], facts["tokens"]) == counts(rows)
    charts = {each["name"]: each["rows"] for each in facts["columns"]} | {"num_tokens": facts["lengths"]["histogram"]}
    assert list(charts) == ["score", "stars", "site", "source_name", "num_tokens"]
    for column, bars in charts.items():
        for bar in bars:
            if "other_values" in bar:
                inside = [row for row in rows if not any(is_in(row[column], each) for each in bars[:-1])]
                assert bar["other_values"] == len({row[column] for row in inside})
            else:
                inside = [row for row in rows if is_in(row[column], bar)]
            documents, tokens = counts(inside)
            assert (bar["documents"], bar["tokens"]) == (documents, tokens)
            assert [
                label_of(bar),
                f"{documents:,}",
                f"{tokens:,}",
                f"{tokens / data.num_tokens:.2%}",
            ] in page.rows
        assert sum(bar["documents"] for bar in bars) == len(rows)
    assert "other_values" in charts["site"][-1] and any(not bar["tokens"] for bar in charts["score"])
    for member, name, weight in zip(facts["members"], ["good", "chat"], [0.75, 0.25], strict=True):
        own = [row for row in rows if row["source_name"] == {"good": "web.jsonl", "chat": "chat.jsonl"}[name]]
        assert tuple(member.values()) == (name, *counts(own), weight)


def test_each_selection_shows_what_its_steps_removed(data, tmp_path):
    assert [each["name"] for each in tl.report(data, tmp_path / "r.html")["selections"]] == ["good", "long"]
    dropped, added = (sum(len(each["text"].encode()) + 1 for each in RECORDS[first::4]) for first in (0, 3))
    steps = [row[1:3] for row in Page(tmp_path / "r.html").rows]
    assert ["\N{MINUS SIGN}75", f"\N{MINUS SIGN}{dropped:,}"] in steps and ["+75", f"+{added:,}"] in steps


@pytest.mark.parametrize(("sampled", "slack"), [(10**6, 0.01), (150, 0.12)])
def test_examples_come_from_the_ends_and_the_middle(data, tmp_path, monkeypatch, sampled, slack):
    monkeypatch.setattr(breakdown, "_SAMPLED", sampled)
    monkeypatch.setattr(report, "_EXAMPLE_TOKENS", 50)
    [column] = tl.report(data, tmp_path / "r.html", columns="score", examples=4)["columns"]
    rows, text = data.table().to_pylist(), Page(tmp_path / "r.html").text
    known = [row for row in rows if row["score"] is not None]
    for level, centre in {"low": 0.05, "middle": 0.5, "high": 0.95}.items():
        assert len({each["text"] for each in column["examples"][level]}) == 4
        for each in column["examples"][level]:
            assert each["value"] == rows[each["document"]]["score"] and each["text"] in text
            assert each["text"] == data.decode(data.document(each["document"])[:50])
            lower = counts([row for row in known if row["score"] < each["value"]])[1] / counts(known)[1]
            assert abs(lower - centre) <= 0.05 + slack + 400 / counts(known)[1]
    assert not any(each["examples"] for each in tl.report(data, tmp_path / "r.html", examples=0)["columns"])


def test_markup_and_control_characters_stay_text(tmp_path):
    tl.report(marked_up(tmp_path), tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert page.tags.isdisjoint({"script", "img", "i", "u", "s", "em", "link"})
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))
    for text in (f"{MARKUP}{SPELLED} 39 ", COLUMN, MEMBER, "<u>data.jsonl", "<s>kept", "<script>alert(2)</script>"):
        assert text in page.text
    assert any(row[0].startswith(MARKUP) for row in page.rows)
    assert not set((tmp_path / "r.html").read_bytes().decode()) & set("\x00\x1b\r\u202e")


def test_columns_of_every_kind(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "MAX_DRAWN", 50)
    columns = {
        "url": [f"page {n}" for n in range(60)],
        "tags": [["a"]] * 60,
        "day": [datetime.date(2020, 1, 1)] * 60,
        "ok": [True, False, None] * 20,
        "unscored": pa.array([math.nan, None] * 30),
        "wild": [math.inf, -math.inf, 1e308, -1e308, *range(56)],
        "tenths": pa.array([0.7, 0.1] * 30, pa.float32()),
        "hash": pa.array([2**64 - 1 - n * 2**57 for n in range(60)], pa.uint64()),
        "mixed": [1] * 60,
    }
    pq.write_table(pa.table({"text": ["ab"] * 60} | columns), tmp_path / "in.parquet")
    tl.prepare(tmp_path / "in.parquet", tmp_path / "one", tokenizer="bytes", keep=list(columns))
    other = prepared(tmp_path / "other", [{"text": "ab", "mixed": "x"}], keep="mixed")
    both = {"type": "concatenated", "datasets": [tl.load(tmp_path / "one"), tl.load(other)]}
    found = {each["name"]: each for each in tl.report(both, tmp_path / "r.html")["columns"]}
    assert {name for name in found if "left_out" in found[name]} == {"url", "tags", "mixed"}
    assert all(sum(row["tokens"] for row in each["rows"]) == 183 for each in found.values() if "rows" in each)
    assert [row["value"] for row in found["tenths"]["rows"]] == [0.1, 0.7, None] and not found["unscored"]["examples"]


def test_no_documents_no_tokenizer_and_slips(data, tmp_path):
    assert tl.report(data.select([]), tmp_path / "r.html")["documents"] == 0
    theirs = next((INTEROP / "datatrove/uint16").glob("*.ds"))
    assert not tl.report(theirs, tmp_path / "r.html", columns="num_tokens")["columns"][0]["examples"]
    assert "record no tokenizer" in Page(tmp_path / "r.html").text
    for slip, message in [({"out": tmp_path / "data.jsonl"}, "ends in .html"), ({"columns": "scor"}, "Did you mean")]:
        with pytest.raises(tl.TokenloomError, match=message):
            tl.report(data, **{"out": tmp_path / "other.html"} | slip)
    assert [each.name for each in tmp_path.iterdir()] == ["r.html"]


@given(
    st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1)
    | st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1)
)
def test_any_numbers_get_a_few_ascending_ranges(numbers):
    edges = breakdown._even_edges(np.sort(numbers), np.ones(len(numbers), np.int64))
    assert len(edges) <= 21 and edges == sorted(set(edges)) and all(map(math.isfinite, edges))


def test_the_plot_draws_the_tokens_of_each_combination(data):
    rows, figure = data.table().to_pylist(), breakdown_figure(node_of(data), "site,stars")
    sites = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    assert len(sites) == 31 and sites[-1] == "(11 other values)"
    assert [text.get_text() for text in figure.legends[0].texts] == ["1", "2", "3", "(null)"]
    for stars, bars in zip([1, 2, 3, None], figure.axes[0].containers, strict=True):
        own = [row for row in rows if row["stars"] == stars]
        expected = [counts([row for row in own if (row["site"] or "(null)") == site])[1] for site in sites[:-1]]
        assert [bar.get_width() for bar in bars] == [*expected, counts(own)[1] - sum(expected)]


def test_the_commands(data, tmp_path, cli):
    odd = prepared(tmp_path / "odd", [{"text": "a", "_tag": "$\\nope$\x00"}], keep="_tag")
    assert cli("info", odd, "--by", "_tag,_tag,member", "--plot", tmp_path / "p.svg").code == 0
    assert r"$\nope$\x00" in (tmp_path / "p.svg").read_text()
    assert cli("report", odd, "--out", tmp_path / "r.html").out == f"Wrote {tmp_path / 'r.html'}\n"
    assert "--out" in cli("report", odd, "--out", tmp_path / "r.pdf").err


@pytest.mark.parametrize("count", [0, 10, 40])
def test_excluded_documents_are_counted_and_never_shown(tmp_path, cli, count):
    words = ["secret" if n < count else "public" for n in range(40)]
    records = [{"text": f"{word} {n:02}", "url": f"{word}.org", "q": n / 2} for n, word in enumerate(words)]
    data = prepared(tmp_path / "data", records, keep="url,q")
    tl.select(data, where=f"document < {count}", out=tmp_path / "taken")
    run = tmp_path / "run.yaml"
    run.write_text("{type: file, path: data, stages: [{from_tokens: 0, exclude: [taken]}]}")
    facts = tl.report(run, tmp_path / "r.html")
    page = Page(tmp_path / "r.html").text
    assert "secret" not in page + json.dumps(facts) and f"Excluded documents{count}" in page
    assert facts["trained_tokens"] == facts["tokens"] * (40 - count) // 40
    quoted = [each for level in facts["columns"][0]["examples"].values() for each in level]
    assert bool(quoted) == (count < 40) and all(f"public {each['document']:02}" in each["text"] for each in quoted)
    for command in (["info", run], ["select", run, "--out", tmp_path / "all"]):
        assert f" {count} of these documents (" in cli(*command).out


def test_a_score_step_is_described_and_an_id_is_not_quoted(tmp_path, cli):
    pytest.importorskip("sklearn")
    kinds = {True: ["sea", "ship", "wave"], False: ["oak", "leaf", "root"]}
    records = [
        {"text": " ".join(f"{word}{n}" for word in kinds[n % 2 == 0] * 3), "id": n, "q": n / 2, "wet": n % 2 == 0}
        for n in range(300)
    ]
    tl.score(prepared(tmp_path / "data", records, keep="id,q,wet"), learn="wet", name="guess", out=tmp_path / "scored")
    facts = tl.report(tmp_path / "scored", tmp_path / "r.html")
    assert [each["name"] for each in facts["columns"] if each["examples"]] == ["guess", "q"]
    for shown in (Page(tmp_path / "r.html").text, cli("info", tmp_path / "scored").out):
        assert "learned for them: guess." in shown and "held out: AUC 1" in shown and "telling n-grams" in shown
    assert tl.report(tmp_path / "scored", tmp_path / "r.html", columns="id")["columns"][0]["examples"]
    assert "n-grams" not in json.dumps(tl.report(tmp_path / "scored", tmp_path / "r.html", examples=0))
