"""`prepare` of a dataset, beside `prepare` of the raw text and beside the reference tokenizer."""

import functools
import json
import pickle

import pytest
import tokenizers
from families import BERT, GPT2, HARD_TEXT, PROSE, PYTHIA, SMOLLM, T5, TRAINED, tokenizer_of, train
from helpers import contents, documents_of, prepared, texts_of, write_jsonl

import tokenloom as tl
from tokenloom.preparation.worker import UnitWork
from tokenloom.tokenization.losses import first_loss
from tokenloom.tokenization.tokenizer_files import from_definition

TEXTS = [text for text in HARD_TEXT if 0 < len(text) < 300][:90]
RECORDS = [{"text": f"{text} mail{n}@x.org", "id": n, "site": f"s{n % 9}"} for n, text in enumerate(TEXTS)]
HOW = {"keep": "id,site", "splits": "train=3,validation=1", "shard_size": 3000}
KEPT = ["id", "site", "source_file", "source_row", "source_name"]


@functools.cache
def small(name):
    """Of that family, and quick to train."""
    if name not in TRAINED:
        return tokenizer_of(name)
    return from_definition(name, train(name, [PROSE[:2000]], 500).to_str(), {"bos_token": "<s>", "eos_token": "</s>"})


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The same files with two tokenizers."""
    root = tmp_path_factory.mktemp("retokenize")
    (root / "raw/deep").mkdir(parents=True)
    write_jsonl(root / "raw/deep/a.jsonl", RECORDS[::2])
    write_jsonl(root / "raw/deep/b.jsonl", RECORDS[1::2])
    tl.prepare(root / "raw", root / "bytes", tokenizer="bytes", **HOW)
    tl.prepare(root / "raw", root / "llama", tokenizer=small("llama3"), **HOW)
    return root


def assert_same(one, other, columns=KEPT):
    for split in ("train", "validation"):
        ours, theirs = tl.load(one, split=split), tl.load(other, split=split)
        assert documents_of(ours) == documents_of(theirs) != []
        assert ours.table(columns).to_pylist() == theirs.table(columns).to_pylist()


def test_a_folder_equals_the_one_from_raw_text(root, tmp_path, cli, monkeypatch):
    summary = json.loads(cli("prepare", root / "llama", "--out", tmp_path / "a", "--tokenizer", "bytes", "--json").out)
    assert summary["records"] == summary["documents"] == len(RECORDS)
    assert_same(tmp_path / "a", root / "bytes")
    how, out = {"tokenizer": small("llama3"), "shard_size": 2000}, tmp_path / "in-parts"
    tl.prepare(root / "bytes", tmp_path / "whole", workers=1, **how)
    run_unit = UnitWork.__call__  # each unit travels, as it does to another process
    monkeypatch.setattr(
        UnitWork, "__call__", lambda work, unit, *more: run_unit(work, pickle.loads(pickle.dumps(unit)), *more)
    )
    assert [tl.prepare(root / "bytes", out, part=f"{n}/2", **how).finished for n in (1, 0)] == [False, True]
    assert_same(out, root / "llama")
    assert contents(out) == contents(tmp_path / "whole") and tl.verify(out)["shards"] > 4
    reference = tokenizers.Tokenizer.from_str(small("llama3").definition)
    reference.encode_special_tokens = True
    expected = [each.ids for each in reference.encode_batch(texts_of(root / "bytes"))]
    assert [ids[:-1] for ids in documents_of(tl.load(out))] == expected


@pytest.mark.parametrize("group_by", [pytest.param(None, marks=pytest.mark.slow), "site"])
def test_a_selection_equals_the_same_selection_of_the_raw_text(root, tmp_path, group_by):
    for name in ("bytes", "llama"):
        hits = tl.find(root / name, regex=r"mail\d+@x\.org", split="all", out=tmp_path / f"hits-{name}")
        steps = {"where": "id % 5 > 0", "repeat": "1 + id % 2", "order_by": "id desc", "group_by": group_by}
        tl.select(root / name, tmp_path / name, replace=[(hits, "<MAIL>")], **steps)
    if group_by:
        with pytest.raises(tl.TokenloomError, match=r'joined documents.*allow="lost-origins"'):
            tl.prepare(tmp_path / "bytes", tmp_path / "new", tokenizer=small("llama3"))
    tl.prepare(tmp_path / "bytes", tmp_path / "new", tokenizer=small("llama3"), allow=group_by and "lost-origins")
    assert_same(tmp_path / "new", tmp_path / "llama")
    for split in ("train", "validation"):
        assert all(text.endswith(" <MAIL>") for text in tl.load(tmp_path / "new", split=split).texts([0, 1, 2]))


def test_a_blend_keeps_its_members_and_leaves_out_what_it_excludes(root, tmp_path):
    other = prepared(tmp_path / "other", [{"text": f"other {n}", "year": n} for n in range(9)], keep="year")
    tl.select(root / "bytes", tmp_path / "bad", where="id < 20")
    members = [{"type": "file", "path": each} for each in (root / "bytes", other)]
    mix = {"type": "blended", "datasets": members, "stages": [{"from_tokens": 99, "exclude": [tmp_path / "bad"]}]}
    for more in ({"weights": [1, 1]}, {"overlong": "drop"}):
        with pytest.raises(tl.TokenloomError, match='allow="ignored-weights"'):
            tl.prepare(mix | more, tmp_path / "new", tokenizer="bytes", split="train")
    with pytest.warns(tl.TokenloomWarning, match='does not have the split "validation"'):
        summary = tl.prepare(mix | {"weights": [1, 1]}, tmp_path / "new", tokenizer="bytes", allow="ignored-weights")
    expected, columns = tl.select(mix, without=tmp_path / "bad"), [*KEPT, "year", "member"]
    assert texts_of(tmp_path / "new") == texts_of(expected)
    assert tl.load(tmp_path / "new").table(columns).to_pylist() == expected.table(columns).to_pylist()
    assert list(summary.left_out) == [f'{tl.load(tmp_path / "bad").num_documents} documents of "train"']


def test_one_split_can_be_taken_or_divided_anew(root, tmp_path):
    tl.prepare(root / "llama", tmp_path / "held", tokenizer="bytes", split="val")
    assert list(tl.info(tmp_path / "held")["splits"]) == ["validation"]
    tl.prepare(root / "raw", tmp_path / "whole", tokenizer=small("llama3"), keep="id,site")
    for number, by in enumerate([None, "id"]):
        how = {"tokenizer": "bytes", "splits": HOW["splits"], "split_by": by}
        tl.prepare(tl.load(tmp_path / "whole"), tmp_path / f"again-{number}", **how)
        tl.prepare(root / "raw", tmp_path / f"raw-{number}", keep="id,site", **how)
        assert_same(tmp_path / f"again-{number}", tmp_path / f"raw-{number}")
    with pytest.raises(tl.TokenloomError, match="has splits, which are kept"):
        tl.prepare(root / "llama", tmp_path / "no", tokenizer="bytes", splits=HOW["splits"])


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("llama3", "bytes", None),
        ("qwen2", "bytes", "cafe\u0301"),
        ("mistral", "bytes", " one"),
        ("llama2", "bytes", "one▁two"),
        ("qwen2", "qwen3.5", None),  # both compose accents
        pytest.param(BERT, "bytes", "The Cat", marks=pytest.mark.slow),
        pytest.param(GPT2, "bytes", None, marks=pytest.mark.slow),
        pytest.param(T5, "bytes", "one\ntwo", marks=pytest.mark.slow),
        pytest.param(SMOLLM, "bytes", "one\x04two", marks=pytest.mark.slow),
        pytest.param(PYTHIA, "qwen2", None, marks=pytest.mark.slow),
    ],
)
def test_what_a_tokenizer_loses_counts_unless_the_new_one_loses_it_too(old, new, lost):
    loss = first_loss(small(old), small(new))
    assert (loss and loss.text) == lost


@pytest.mark.filterwarnings("ignore:1 characters")
def test_hazards_stop_it_until_they_are_allowed(tmp_path):
    letters, llama = tl.Vocabulary(["<unk>", "a", "\n"]), small("llama3")
    pair = {"prompt_field": "q", "completion_field": "a", "tokenizer": "bytes"}
    cases = [
        (
            "lost-text",
            r"turns 'cafe\\u0301' into.*perhaps nothing was lost",
            ["e\u0301"],
            {"tokenizer": small("qwen2")},
            "é",
        ),
        ("lost-text", "row 2: .* stored <unk>", ["aa", "ab"], {"tokenizer": letters}, "a<unk>"),
        ("lost-text", "not valid UTF-8", [{"ids": [97, 195]}], {"tokenizer": "bytes", "ids_field": "ids"}, "a\ufffd"),
        ("control-tokens", "token <s>", ["a<s>b"], {"tokenizer": llama, "parse_special_tokens": True}, "a<s>b"),
        ("ignored-masks", "has a loss mask", [{"q": "Q", "a": "A"}], pair, "QA"),
    ]
    for number, (name, message, records, how, text) in enumerate(cases):
        old, new = tmp_path / f"old-{number}", tmp_path / f"new-{number}"
        tl.prepare([each if isinstance(each, dict) else {"text": each} for each in records], old, **how)
        for _ in range(2):  # the finished folder must be allowed too
            with pytest.raises(tl.TokenloomError, match=f'({message}|despite a hazard).*allow="{name}"'):
                tl.prepare(old, new, tokenizer="bytes", on_error="skip")
            tl.prepare(old, new, tokenizer="bytes", allow=name)
        assert texts_of(new)[-1] == text
    tl.prepare(tmp_path / "old-3", tmp_path / "parsed", tokenizer=llama, parse_special_tokens=True)
    assert documents_of(tl.load(tmp_path / "parsed")) == documents_of(tl.load(tmp_path / "old-3"))


def test_nothing_allows_conversations_or_pairs(tmp_path):
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}")
    record = {"chat": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}], "a": "A", "b": "B"}
    ways = [
        {"messages_field": "chat", "chat_template": tmp_path / "chat.jinja"},
        {"prompt_field": "a", "chosen_field": "a", "rejected_field": "b"},
    ]
    for number, how in enumerate(ways):
        tl.prepare([record], tmp_path / str(number), tokenizer=small("llama3"), **how)
        with pytest.raises(tl.TokenloomError, match="prepare the raw records instead"):
            tl.prepare(
                tmp_path / str(number), tmp_path / "new", tokenizer="bytes", allow="ignored-masks,control-tokens"
            )


def test_spans_are_kept_only_where_the_new_tokenizer_leaves_the_text_as_it_is(tmp_path):
    hits = tl.find(prepared(tmp_path / "data", ["cafe\u0301 for ann."]), "ann")
    tl.prepare(hits, tmp_path / "same", tokenizer=small("llama3"))
    assert tl.select(tmp_path / "same", cut=tmp_path / "same").texts([0]) == ["cafe\u0301 for ."]
    with pytest.warns(tl.TokenloomWarning, match="no column spans"):
        tl.prepare(hits, tmp_path / "composed", tokenizer=small("qwen2"))
    assert "spans" not in tl.load(tmp_path / "composed").table().column_names
