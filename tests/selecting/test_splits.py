"""Selections and scores keep the splits of a prepared folder, and searches compare across them."""

import shutil

import pytest
from families import DATA
from helpers import prepared, texts_of, write_jsonl

import tokenloom as tl

SPLITS = ("train", "validation", "test")
RECORDS = [{"text": f"page {n} " + "x" * (n % 7), "id": n, "score": n * 37 % 101, "site": n % 60} for n in range(150)]
BY_TEXT = {record["text"]: record for record in RECORDS}


def records_of(data, split):
    return [BY_TEXT[text] for text in texts_of(data, split=split)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("splits") / "data"
    return prepared(folder, RECORDS, keep="id,score,site", splits="train=4,validation=1,test=1", shard_size="1kB")


def test_filters_reach_every_split_and_amounts_only_training(data, tmp_path, cli):
    late = write_jsonl(tmp_path / "late.jsonl", [{"id": n, "odd": n % 2} for n in range(150)])
    tl.select(data, tmp_path / "low", where="score < 20")
    steps = {"where": "odd = 1", "without": tmp_path / "low", "join": late, "on": "id", "repeat": 2, "tokens": 300}
    good = tl.select(data, tmp_path / "good", order_by="score", **steps)
    alone = tl.select(data, tmp_path / "alone", split="train", order_by="score", **steps)
    assert (good.samples(8)[:20] == alone.samples(8)[:20]).all() and good.table() == alone.table()
    tl.select(good, tmp_path / "best", where="odd = 1 and score > 50")
    for split in SPLITS[1:]:
        passing = [each for each in records_of(data, split) if each["id"] % 2 and each["score"] >= 20]
        passing.sort(key=lambda each: each["score"])
        assert records_of(tmp_path / "good", split) == passing
        assert records_of(tmp_path / "best", split) == [each for each in passing if each["score"] > 50] != []
        assert tl.info(tmp_path / "good")["selection"]["splits"][split]["documents"] == len(passing)
    assert tl.load(tmp_path / "best", split="val").name == "best" and "held out" in cli("info", tmp_path / "best").out
    with pytest.raises(tl.TokenloomError, match="has no splits"):
        tl.load(tmp_path / "alone", split="test")


def test_a_held_out_document_is_ranked_among_the_training_tokens(data, tmp_path):
    tl.select(data, tmp_path / "best", where="percentile(score, id % 2) >= 0.6")

    def percentile(record):
        group = [each for each in records_of(data, "train") if each["id"] % 2 == record["id"] % 2]
        lower = [each for each in group if each["score"] < record["score"]]
        return sum(len(each["text"]) + 1 for each in lower) / sum(len(each["text"]) + 1 for each in group)

    assert records_of(tmp_path / "best", "test") == [
        each for each in records_of(data, "test") if percentile(each) >= 0.6
    ]


def test_scores_reach_every_split_through_a_blend(data, tmp_path):
    other = prepared(tmp_path / "other", [f"other {n}" for n in range(30)], splits="train=1,validation=1")
    mix = {"type": "blended", "datasets": [{"type": "file", "path": each} for each in (data, other)], "weights": [1, 1]}
    for _ in range(2):  # the second time, it is there
        scored = tl.score(mix, lambda texts: list(map(len, texts)), tmp_path / "scored", name="size")
    assert scored.report["columns"][0]["nulls"] == 0
    tl.select(scored, tmp_path / "even", where="size % 2 = 0")
    for split in SPLITS[:2]:
        expected = [text for text in texts_of(mix, split=split) if len(text) % 2 == 0]
        assert texts_of(tmp_path / "even", split=split) == expected
    with pytest.raises(tl.TokenloomError, match=r'without the split "test".*other: there is no split'):
        tl.load(tmp_path / "even", split="test")


@pytest.mark.parametrize("best", [pytest.param(None, marks=pytest.mark.slow), "id"])
def test_a_copy_across_splits_leaves_training(data, tmp_path, cli, best):
    flags = ["--key", "site", "--out", tmp_path / "copies", *(["--best", best] if best else [])]
    advice = cli("duplicates", data, "--split", "all", *flags).out
    assert "tokenloom select" in advice and "--split" not in advice
    tl.select(data, tmp_path / "clean", without=tmp_path / "copies")
    sites = {split: [each["site"] for each in records_of(tmp_path / "clean", split)] for split in SPLITS}
    assert sorted(sites["train"] + sites["validation"] + sites["test"]) == list(range(60))
    assert {*sites["validation"], *sites["test"]} == {each["site"] for s in SPLITS[1:] for each in records_of(data, s)}
    assert tl.duplicates(tmp_path / "clean", split="all", key="site").num_documents == 0


def test_what_was_searched_in_training_alone_says_so(data, tmp_path, cli):
    tl.find(data, "page 1", out=tmp_path / "hits")
    printed = cli("select", data, "--without", tmp_path / "hits", "--out", tmp_path / "rest").out
    assert 'The split "test" was not searched for hits' in printed
    assert texts_of(tmp_path / "rest", split="test") == texts_of(data, split="test")
    tl.select(data, tmp_path / "cut", cut=[tmp_path / "hits"])
    with pytest.raises(tl.TokenloomError, match="would still hold that text"):
        tl.load(tmp_path / "cut", split="test")


def test_a_split_of_which_only_one_member_was_searched_is_not_taken_for_clean(data, tmp_path):
    other = prepared(tmp_path / "other", RECORDS[:30], splits="train=4,validation=1,test=1")
    hits = [tl.find(data, "page", split="all"), tl.find(other, "page")]
    both = {"type": "concatenated", "datasets": [{"type": "file", "path": path} for path in (data, other)]}
    tl.select(both, tmp_path / "cut", cut={"type": "concatenated", "datasets": hits})
    assert not any("page" in text for text in texts_of(tmp_path / "cut"))
    with pytest.raises(tl.TokenloomError, match="would still hold that text"):
        tl.load(tmp_path / "cut", split="test")


def test_the_sample_of_a_selection_with_splits_opens_whole():
    parent = DATA / "formats/v1/megatron"
    for split in ("train", "test"):
        expected = sorted(texts_of(parent, split=split), key=len, reverse=True)
        assert texts_of(DATA / "formats/selection-v2-splits", split=split) == expected


def test_numbers_of_documents_and_faults_leave_a_split_out_with_the_reason(data, tmp_path):
    late = write_jsonl(tmp_path / "late.jsonl", [{"document": n, "x": 1} for n in range(200)])
    held = records_of(data, "test")[0]["id"]
    for name, steps, reason in [
        ("numbered", {"join": late, "on": "document"}, "by the column document"),
        ("failing", {"where": f"if(id = {held}, error('bad row'), true)"}, "bad row"),
    ]:
        assert texts_of(tl.select(data, tmp_path / name, **steps)) == texts_of(data)
        with pytest.raises(tl.TokenloomError, match=reason):
            tl.load(tmp_path / name, split="test")


def test_splits_are_replaced_moved_and_verified_with_the_selection(data, tmp_path):
    shutil.copytree(data, tmp_path / "here/data")
    for where in ("score > 10", "score > 50"):
        tl.select(tmp_path / "here/data", tmp_path / "here/good", where=where, overwrite=True)
    moved = (tmp_path / "here").rename(tmp_path / "there") / "good"
    assert records_of(moved, "test") == [each for each in records_of(data, "test") if each["score"] > 50]
    assert tl.verify(moved)["selections"] == 3 == len(list(moved.glob("**/*.documents")))
    listed = next(moved.glob("split-*/*.documents"))
    listed.write_bytes(listed.read_bytes()[::-1])
    with pytest.raises(tl.TokenloomError, match="checksum differs"):
        tl.verify(moved)


def test_all_splits_are_for_searches_only(data, tmp_path):
    for refused, message in [
        (lambda: tl.select(data, split="all"), "for searches only"),
        (lambda: tl.score(data, stats=True, split="all"), "for searches only"),
        (lambda: tl.convert(data, tmp_path / "out", format="megatron", split="all"), "for searches only"),
        (lambda: tl.load(data / "train.yaml", split="all"), "only one split"),
        (lambda: tl.leaks(data, data, split="all", against_split="test"), "would find itself"),
        (
            lambda: tl.load({"type": "slice", "end": 0.5, "dataset": {"type": "file", "path": data}}, split="all"),
            "slice",
        ),
    ]:
        with pytest.raises(tl.TokenloomError, match=message):
            refused()
