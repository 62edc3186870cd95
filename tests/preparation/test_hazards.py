"""A hazard stops a run, `allow` goes on, and a stored result remembers."""

import pickle
from collections import Counter

import pytest
from helpers import contents, some_texts, texts_of, write_jsonl

import tokenloom as tl
from tokenloom.hazards import Allowed, Hazard
from tokenloom.recipes.text import TextRecipe


@pytest.fixture
def risky(tmp_path, monkeypatch):
    """A file whose line 41 has a hazard."""
    tokenize, start = TextRecipe.tokenize, TextRecipe.__init__

    def remember(self, settings):
        start(self, settings)
        self.allowed = Allowed(settings.allow)

    def watch(self, block):
        tokenized = tokenize(self, block)
        if "risky" in (texts := block.texts().to_pylist()):
            try:
                self.allowed.check_record(Hazard("unused-fields", "it is risky."), tokenized.counts)
            except Hazard as hazard:
                tokenized.refused[texts.index("risky")] = hazard
        return tokenized

    monkeypatch.setattr(TextRecipe, "__init__", remember)
    monkeypatch.setattr(TextRecipe, "tokenize", watch)
    texts = [*some_texts(40), "risky", "last"]
    return write_jsonl(tmp_path / "in.jsonl", texts), texts


def test_a_hazard_is_not_skipped_and_allowing_it_resumes_the_folder(risky, tmp_path):
    (path, texts), out = risky, tmp_path / "out"
    settings = {"tokenizer": "bytes", "shard_size": 500, "workers": 1, "on_error": "skip"}
    with pytest.raises(tl.TokenloomError, match=r"in\.jsonl, line 41: it is risky\. .* --allow unused-fields,"):
        tl.prepare(path, out, **settings)
    done = {shard: shard.stat().st_mtime_ns for shard in out.glob("*.bin")}
    assert done
    tl.prepare(path, out, **settings, allow="unused-fields")
    assert {shard: shard.stat().st_mtime_ns for shard in done} == done
    assert texts_of(out) == texts
    tl.prepare(path, tmp_path / "at-once", **settings, allow=["compressed-copies", "unused-fields"])
    assert contents(out) == contents(tmp_path / "at-once")
    with pytest.raises(tl.TokenloomError, match=r"despite a hazard.* --allow unused-fields,"):
        tl.prepare(path, out, **settings)


def test_the_cache_answers_only_those_who_allow_what_it_holds(risky):
    path, texts = risky
    entry = {"type": "text", "source": str(path), "tokenizer": "bytes"}
    assert texts_of(entry | {"allow": ["unused-fields"]}) == texts
    with pytest.raises(tl.TokenloomError, match="--allow unused-fields"):
        tl.load(entry)
    assert len(tl.load_chunks(path, tokenizer="bytes", n_ctx=8, allow="unused-fields"))
    with pytest.raises(tl.TokenloomError, match="--allow unused-fields"):
        tl.load_chunks(path, tokenizer="bytes", n_ctx=8)


def test_an_unknown_name_gets_a_suggestion(tmp_path):
    with pytest.raises(tl.TokenloomError, match='Did you mean "held-out-files"'):
        tl.prepare([{"text": "a"}], tmp_path / "out", tokenizer="bytes", allow=["held-out"])


def test_a_hazard_comes_back_from_a_worker_process():
    hazard = pickle.loads(pickle.dumps(Hazard("unused-fields", "why.")))
    with pytest.raises(Hazard, match=r"^why\. To go on as it is, pass --allow unused-fields,"):
        pickle.loads(pickle.dumps(Allowed("unknown-files"))).check_record(hazard, Counter())
