"""`load` gives the data that was asked for, or says why not."""

import gzip
import json
import shlex
import shutil
import warnings

import pytest
import yaml
from helpers import prepared, some_texts, texts_of, write_jsonl

import tokenloom as tl

TEXTS = some_texts(60)


def test_an_entry_that_is_fixed_to_one_split_answers_for_no_other(tmp_path):
    data = prepared(tmp_path / "data", TEXTS, splits="train=1,validation=1")
    entry = {"type": "file", "path": data}
    for wanted in ("validation", "nonsense"):
        with pytest.raises(tl.TokenloomError, match='fixed to the split "train"'):
            tl.load(entry | {"split": "train"}, split=wanted)
    held_out = texts_of(data, split="validation")
    assert texts_of(entry, split="validation") == held_out
    assert all(texts_of(entry | {"split": "val"}, split=each) == held_out for each in (None, "train", "validation"))


@pytest.mark.parametrize("options", [{"shard_size": "1kB"}, {"format": "fast-llm"}])
def test_a_config_that_is_cut_anywhere_is_refused_or_whole(tmp_path, options):
    data = prepared(tmp_path / "data", TEXTS, **options)
    written = (data / "train.yaml").read_bytes()
    for length in range(0, written.index(b"metadata"), 3):
        (data / "train.yaml").write_bytes(written[:length])
        try:
            assert texts_of(data) == TEXTS
        except tl.TokenloomError as error:
            assert "train.yaml: cut off" in str(error)
    (data / "train.yaml").write_bytes(b"".join(written.splitlines(keepends=True)[:2]))
    with pytest.raises(tl.TokenloomError, match="delete it and run the same"):
        tl.load(data / "train.yaml")
    (data / "train.yaml").unlink()
    tl.prepare(tmp_path / "data.jsonl", data, tokenizer="bytes", **options)
    assert texts_of(data) == TEXTS


def test_an_edited_config_loads_with_a_warning_if_it_lacks_shards(tmp_path):
    data = prepared(tmp_path / "data", TEXTS, shard_size="1kB")
    config = yaml.safe_load((data / "train.yaml").read_text())["config"]
    (data / "train.yaml").write_text(yaml.safe_dump(config | {"name": "mine"}))
    with warnings.catch_warnings(action="error"):
        assert texts_of(data) == TEXTS
    (data / "train.yaml").write_text(yaml.safe_dump(config["datasets"][0]))
    with pytest.warns(tl.TokenloomWarning, match="leaves out .* such as train-000001-00000"):
        first = texts_of(data)
    with warnings.catch_warnings(action="error"):
        assert texts_of(shutil.copy(data / "train.yaml", data / "first.yaml")) == first == TEXTS[: len(first)]


def test_a_flipped_bit_in_a_description_does_not_drop_the_mask(tmp_path):
    data = prepared(tmp_path / "data", [{"q": "why", "a": "so"}], prompt_field="q", completion_field="a")
    description = data / "train-000000-00000.tokenloom.json"
    description.write_text(description.read_text().replace('".mask"', '".masj"'))
    for path in (data, data / "train-000000-00000"):
        with pytest.raises(tl.TokenloomError, match=r"tokenloom\.json: damaged"):
            tl.load(path)
    description.unlink()
    tl.prepare(tmp_path / "data.jsonl", data, tokenizer="bytes", prompt_field="q", completion_field="a")
    assert tl.load(data).loss_mask(0).tolist() == [False] * 3 + [True] * 3


LINES = b'{"text": "one"}\n{"text": "two"}\n'
RAW = {
    "a b.jsonl": LINES,
    "a.jsonl.gz": gzip.compress(LINES),
    "lines.json": LINES,
    "array.json": json.dumps([{"text": "one"}, {"text": "two"}], indent=1).encode("utf-16"),
    "a.csv": b"text\none\ntwo\n",
    "a.txt": b"Chapter 1\n\nIt began.",
}


@pytest.mark.parametrize("name", RAW)
def test_raw_text_is_told_the_command_that_tokenizes_it(tmp_path, cli, name):
    (tmp_path / name).write_bytes(RAW[name])
    with pytest.raises(tl.TokenloomError, match="Tokenize it first") as raised:
        tl.load(tmp_path / name)
    words = shlex.split(str(raised.value).split("`")[1])[1:]
    assert cli(*({"DIR": tmp_path / "out", "NAME": "bytes"}.get(word, word) for word in words)).code == 0
    assert texts_of(tmp_path / "out") in (["one", "two"], [RAW["a.txt"].decode()])


def test_a_list_with_a_slip_and_a_folder_of_text_get_their_own_advice(tmp_path):
    prepared(tmp_path / "data", TEXTS)
    (tmp_path / "list.txt").write_text("1 data/train-000000-0000")
    with pytest.raises(tl.TokenloomError, match='Did you mean "train-000000-00000"'):
        tl.load(tmp_path / "list.txt")
    with pytest.raises(tl.TokenloomError, match="for text, `tokenloom prepare`"):
        tl.load(write_jsonl(tmp_path / "raw/a.jsonl", TEXTS).parent)


def test_a_lost_shard_is_made_again_by_the_advice(tmp_path):
    texts = [f"text {n}" for n in range(50)]
    data = prepared(tmp_path / "data", texts, shard_size=300)
    for file in data.glob("train-000001-00000.*"):
        file.unlink()
    with pytest.raises(tl.TokenloomError, match="Copy it again, or run the same `tokenloom prepare`"):
        tl.load(data)
    tl.prepare(tmp_path / "data.jsonl", data, tokenizer="bytes", shard_size=300)
    assert texts_of(data) == texts
