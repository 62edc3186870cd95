"""`tl.Vocabulary`: building, storing, and serving as a tokenizer."""

import json
import os
import pickle
import re
import sys
from collections import Counter
from pathlib import Path

import pytest
from helpers import documents_of, some_texts, write_jsonl

import tokenloom as tl

DATA = Path(__file__).parents[1] / "data"
FLAIR = DATA / "flair"
EXPECTED = json.loads((FLAIR / "expected.json").read_text("utf-8"))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("a" * 10 + "b" * 5 + "ccd\x1b\n")
    return tmp_path / "text.txt"


@pytest.mark.parametrize("name", EXPECTED["dictionaries"])
def test_flair_pickles_load_and_are_written_back(tmp_path, name):
    vocabulary, expected = tl.Vocabulary.load(FLAIR / name), EXPECTED["dictionaries"][name]
    assert (vocabulary.items, vocabulary.unknown_id) == (expected["items"], 0 if expected["add_unk"] else None)
    vocabulary.save(tmp_path / "copy.json")
    tl.Vocabulary.load(tmp_path / "copy.json").save(tmp_path / "copy.PKL")
    assert (tmp_path / "copy.PKL").read_bytes() == (FLAIR / name).read_bytes()


def test_the_stored_format_never_changes(tmp_path):
    sample = DATA / "formats/vocabulary-v1.json"
    tl.vocab(FLAIR / "text.txt", tmp_path / "new.json", min_count=4)
    assert (tmp_path / "new.json").read_bytes() == sample.read_bytes()
    (tmp_path / "edited").write_text(json.dumps(json.loads(sample.read_bytes()), sort_keys=True) + "\r\n", "utf-8-sig")
    for path in (sample, tmp_path / "edited"):
        assert tl.Vocabulary.load(path).decode(range(4)) == "<unk> o\n"


def test_flair_ids_come_from_item2idx_and_unknowns_are_zero(tmp_path):
    ids = {b"a": 0, b"<unk>": 1, b"c": 300}  # as after `remove_item`
    (tmp_path / "gaps").write_bytes(pickle.dumps({"idx2item": list(ids), "item2idx": ids}))
    tl.Vocabulary.load(tmp_path / "gaps").save(tmp_path / "gaps.json")
    vocabulary = tl.Vocabulary.load(tmp_path / "gaps.json")
    assert (vocabulary.encode("acx").tolist(), len(vocabulary)) == ([0, 300, 0], 301)
    with pytest.raises(tl.TokenloomError, match="Put <unk> first"):
        tl.Vocabulary(["a", "<unk>"]).save(tmp_path / "moved.pkl")


def test_a_pickle_runs_no_code(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"item2idx": Maker()}))
    with pytest.raises(tl.TokenloomError, match="mkdir"):
        tl.Vocabulary.load(tmp_path / "a.pkl")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "content,complaint",
    [
        (b"", "neither JSON nor"),
        ((FLAIR / "chars.pkl").read_bytes()[:99], "neither JSON nor"),
        (pickle.dumps([1]), "no item2idx"),
        (pickle.dumps({"item2idx": {b"\xff": 0}}), "UTF-8"),
        (pickle.dumps({"item2idx": {b"a": -1}}), "id of 'a'"),
        (b'{"type": "tokenloom-vocab', "damaged"),
        (b'{"a": 0}', "not a vocabulary"),
        (b'{"type": "tokenloom-vocabulary", "version": 2}', "Upgrade"),
        (b'{"type": "tokenloom-vocabulary", "version": 1, "ids": ["a"]}', "must map"),
    ],
)
def test_wrong_files_are_named(tmp_path, content, complaint):
    (tmp_path / "wrong").write_bytes(content)
    with pytest.raises(tl.TokenloomError, match=f"wrong: .*{complaint}"):
        tl.Vocabulary.load(tmp_path / "wrong")


def test_encoding_and_decoding():
    vocabulary = tl.Vocabulary(["<unk>", "a", "猫", "cat"])
    assert vocabulary.decode(vocabulary.encode("a猫🙂b🙂")) == "a猫<unk><unk><unk>"
    assert vocabulary.decode(vocabulary.encode(" cat\tdog a", False), False) == "cat <unk> a"
    assert vocabulary.unknowns == {"🙂": 2, "b": 1, "dog": 1}
    assert vocabulary.encode("").tolist() == vocabulary.encode(" ", False).tolist() == []
    with pytest.raises(tl.TokenloomError, match="id -1"):
        vocabulary.decode([-1])
    with pytest.raises(tl.TokenloomError, match=re.escape("line 2: the character 'x' (U+0078)")):
        tl.Vocabulary("a\n").encode("a\nax\nb")


def test_words_end_at_the_same_characters_as_in_python():
    every = [chr(point) for point in range(sys.maxunicode + 1) if not 0xD800 <= point < 0xE000]
    text = "".join(every)
    vocabulary = tl.Vocabulary(text.split())
    assert vocabulary.encode(text, split_on_char=False).tolist() == list(range(len(vocabulary)))
    spaces = [each for each in every if each.isspace()]
    assert len(tl.Vocabulary("a").encode("a".join(spaces), split_on_char=False)) == len(spaces) - 1


@pytest.mark.parametrize("split_on_char", [True, False])
def test_counts_are_those_of_the_text(tmp_path, split_on_char):
    texts = some_texts(50_000)
    whole = "\n".join(texts) + "\n"
    vocabulary = tl.vocab(write_jsonl(tmp_path / "a.jsonl", texts), split_on_char=split_on_char)
    assert vocabulary.counts == Counter(whole if split_on_char else whole.split())
    assert (len(vocabulary), vocabulary.coverage) == (len(vocabulary.counts) + 1, 1)


@pytest.mark.parametrize(
    "limits,items,coverage",
    [
        ({"unk": False}, "abc\n\x1bd", 1),
        ({"min_count": 2}, "<unk>abc\n", 0.9),
        ({"max_size": 3}, "<unk>a\n", 0.55),
        ({"coverage": 0.8}, "<unk>ab\n", 0.8),
        ({"coverage": 0.81}, "<unk>abc\n", 0.9),
    ],
)
def test_limits_keep_the_commonest_and_the_delimiter(text, limits, items, coverage):
    vocabulary = tl.vocab(text, **limits)
    assert ("".join(vocabulary.items), vocabulary.coverage) == (items, coverage)


@pytest.mark.parametrize("wrong", [{"max_size": 1}, {"coverage": 99}, {"min_count": 0}, {"format": "yaml"}])
def test_wrong_limits_are_named(text, wrong):
    with pytest.raises(tl.TokenloomError, match=next(iter(wrong))):
        tl.vocab(text, **wrong)


def test_the_command(cli, text, tmp_path):
    shown = cli("vocab", text, "--min-count", 2, "--out", tmp_path / "chars", "--format", "flair").out
    assert "90.0000% of 20 characters (2 unknown)" in shown
    assert re.search(r"rarest kept.*letter c +2.*commonest dropped.*U\+001B", shown, re.DOTALL)
    assert "\x1b" not in shown + cli("vocab", text, "--no-split-on-char").out
    assert pickle.loads((tmp_path / "chars").read_bytes())["idx2item"] == [b"<unk>", b"a", b"b", b"c", b"\n"]
    report = json.loads(cli("vocab", text, "--max-size", 3, "--json").out)
    assert (report["coverage"], report["commonest_dropped"][0]) == (0.55, {"item": "b", "count": 5})
    assert "both an input and --out" in cli("vocab", text, "--out", text).err


def test_prepare_gives_the_ids_of_flair_from_every_form(cli, tmp_path):
    vocabulary, expected = tl.Vocabulary.load(FLAIR / "chars.pkl"), EXPECTED["cases"]["forward"]["ids"]
    vocabulary.save(tmp_path / "chars.json")
    for number, form in enumerate([vocabulary, tmp_path / "chars.json", FLAIR / "chars.pkl"]):
        with pytest.warns(tl.TokenloomWarning, match="<unk>"):
            summary = tl.prepare(FLAIR / "text.txt", tmp_path / str(number), tokenizer=form, document_per="line")
        dataset = tl.load(tmp_path / str(number))
        assert [token for document in documents_of(dataset) for token in document] == expected
        assert summary.unknown_characters == expected.count(0)
        assert dataset.decode(dataset.document(0)) == "The cat sat.\n"
    members = [{"type": "file", "path": str(tmp_path / f"{number}/train.yaml")} for number in range(3)]
    blend = tl.load({"type": "blended", "datasets": members, "weights": [1, 2, 3]})
    assert next(iter(tl.Loader(blend.samples(seq_len=8), global_batch_size=4))).input_ids.shape == (4, 8)
    shown = cli("prepare", FLAIR / "text.txt", "--out", tmp_path / "out", "--tokenizer", tmp_path / "chars.json").err
    assert f"{expected.count(0)} characters are not in the vocabulary" in shown


def test_prepare_without_unk_names_the_line_or_skips_the_record(tmp_path):
    vocabulary = tl.Vocabulary("ab\n")
    (tmp_path / "whole.txt").write_text("a\n\nb\nax\n")
    with pytest.raises(tl.TokenloomError, match=r"whole\.txt, line 4: the character 'x'"):
        tl.prepare(tmp_path / "whole.txt", tmp_path / "whole", tokenizer=vocabulary)
    good = ["a" * length for length in range(1, 30)]
    records = write_jsonl(tmp_path / "records.jsonl", ["b", "a\n\né", "", *good])
    with pytest.raises(tl.TokenloomError, match=r"records\.jsonl, line 2: the character 'é'"):
        tl.prepare(records, tmp_path / "failed", tokenizer=vocabulary)
    options = {"tokenizer": vocabulary, "splits": "train=0.5,test=0.5"}
    summary = tl.prepare(records, tmp_path / "skipped", on_error="skip", **options)
    assert (summary.documents, summary.bad, summary.empty, summary.unknown_characters) == (30, 1, 1, 0)
    tl.prepare(write_jsonl(tmp_path / "clean.jsonl", ["b", *good]), tmp_path / "clean", **options)
    assert documents_of(tl.load(tmp_path / "skipped")) == documents_of(tl.load(tmp_path / "clean"))


def test_words_are_no_tokenizer(tmp_path):
    with pytest.raises(tl.TokenloomError, match="holds words"):
        tl.prepare(FLAIR / "text.txt", tmp_path / "out", tokenizer=FLAIR / "words.pkl")
