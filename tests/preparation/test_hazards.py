"""A hazard stops a run, `allow` goes on, and a stored result remembers."""

import pickle
import re
from collections import Counter
from pathlib import Path

import pytest
from helpers import contents, some_texts, texts_of, write_jsonl

import tokenloom as tl
from tokenloom.hazards import HAZARDS, Allowed, Hazard

PAIRS = {"tokenizer": "bytes", "prompt_field": "prompt", "completion_field": "answer"}


@pytest.fixture
def risky(tmp_path):
    """A file whose line 41 has a system prompt that no flag names, and the texts without it."""
    records = [{"prompt": "Q", "answer": text} for text in some_texts(42)]
    records[40]["system"] = "Be brief."
    return write_jsonl(tmp_path / "in.jsonl", records), [f"Q{record['answer']}" for record in records]


def test_a_hazard_is_not_skipped_and_allowing_it_resumes_the_folder(risky, tmp_path):
    (path, texts), out = risky, tmp_path / "out"
    settings = PAIRS | {"shard_size": 500, "workers": 1, "on_error": "skip"}
    with pytest.raises(tl.TokenloomError, match=r'in\.jsonl, line 41: .*`system_field=.* `allow="unused-fields"`,'):
        tl.prepare(path, out, **settings)
    done = {shard: shard.stat().st_mtime_ns for shard in out.glob("*.bin")}
    assert done
    tl.prepare(path, out, **settings, allow="unused-fields")
    assert {shard: shard.stat().st_mtime_ns for shard in done} == done
    assert texts_of(out) == texts
    tl.prepare(path, tmp_path / "at-once", **settings, allow=["compressed-copies", "unused-fields"])
    assert contents(out) == contents(tmp_path / "at-once")
    with pytest.raises(tl.TokenloomError, match=r'despite a hazard.* `allow="unused-fields"`,'):
        tl.prepare(path, out, **settings)


def test_the_cache_answers_only_those_who_allow_what_it_holds(risky):
    path, texts = risky
    entry = {"type": "text", "source": str(path), **PAIRS}
    assert texts_of(entry | {"allow": ["unused-fields"]}) == texts
    with pytest.raises(tl.TokenloomError, match="`allow: unused-fields`"):
        tl.load(entry)
    (table := path.with_suffix(".csv")).write_text("Report, Q3\nid,text\n1,enough for a chunk\n")
    assert len(tl.load_chunks(table, tokenizer="bytes", n_ctx=8, allow="title-rows")) == 2
    with pytest.raises(tl.TokenloomError, match=r'despite a hazard.* `allow="title-rows"`'):
        tl.load_chunks(table, tokenizer="bytes", n_ctx=8)


def test_the_manual_has_the_table():
    manual = (Path(__file__).parents[2] / "docs/preparing.md").read_text()
    section = manual.partition("## Hazards")[2].partition("\n## ")[0]
    assert dict(re.findall(r"^\| `(.*?)` \| (.*) \|$", section, re.MULTILINE)) == HAZARDS


def test_an_unknown_name_gets_a_suggestion(tmp_path):
    with pytest.raises(tl.TokenloomError, match='Did you mean "held-out-files"'):
        tl.prepare([{"text": "a"}], tmp_path / "out", tokenizer="bytes", allow=["held-out"])


def test_a_hazard_comes_back_from_a_worker_process():
    hazard = pickle.loads(pickle.dumps(Hazard("unused-fields", "why.")))
    with pytest.raises(Hazard, match=r'^why\. To go on as it is, pass `allow="unused-fields"`,'):
        pickle.loads(pickle.dumps(Allowed("unknown-files"))).check_record(hazard, Counter())
