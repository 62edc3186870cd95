"""Masks from pairs, spans and other tools' files, and their way to `targets`, `show` and `info`."""

import json

import numpy as np
import pytest
from families import DATA, GPT2, reference_ids
from helpers import EOS, documents_of, prepared, some_texts

import tokenloom as tl

INTEROP = DATA / "interop"
PAIR = {"prompt_field": "q", "completion_field": "a"}
PAIRS = [{"q": q, "a": a} for q, a in zip(some_texts(80, longest=9), some_texts(80, seed=1, longest=9), strict=True)]


def all_targets(dataset, seq_len):
    """Of the whole stream, from its second token on."""
    batches = tl.Loader(dataset.samples(seq_len, packing="concat"), 3, evaluate=True)
    return np.concatenate([batch.targets.ravel() for batch in batches])[: dataset.num_tokens - 1].tolist()


@pytest.mark.parametrize("format", ["megatron", "fast-llm"])
def test_pairs_reach_the_targets(tmp_path, format):
    folder = prepared(tmp_path / "pairs", PAIRS, format=format, shard_size=1000, **PAIR)
    documents = [[*[-100] * len(each["q"].encode()), *each["a"].encode(), EOS] for each in PAIRS]
    labels = [label for each in documents for label in each]
    dataset = tl.load(folder)
    assert all_targets(dataset, 13) == labels[1:]
    assert tl.info(folder)["trained_tokens"] == sum(label != -100 for label in labels)
    assert sum(path.stat().st_size for path in folder.glob("*.mask")) < len(labels) / 7

    samples = dataset.samples(40, packing="best_fit")
    for batch in tl.Loader(samples, 1):
        row = [label for piece in samples.locate(batch.indices[0]) for label in documents[piece.row - 1]]
        assert batch.targets[0].tolist() == [*row, *[-100] * 41][1:41]


def test_masks_follow_the_tokens_through_later_epochs_and_blends(tmp_path):
    records = [{"q": "?" * (1 + n % 7), "a": "a" * (n % 5)} for n in range(50)]
    paths = [prepared(tmp_path / "pairs", records, **PAIR), prepared(tmp_path / "plain", ["plain text"] * 30)]
    blend = {"type": "blended", "datasets": [{"type": "file", "path": str(p)} for p in paths], "weights": [2, 1]}
    samples = tl.load(blend).samples(16, packing="concat", num_samples=200)
    (batch,), tokens = tl.Loader(samples, 200), samples[:][:, 1:]
    assert (batch.targets == np.where(tokens == ord("?"), -100, tokens)).all()


def test_a_pair_is_tokenized_as_one_text(tmp_path):
    records = [{"q": "The answer is ", "a": "Paris"}, {"q": "Say <|endoftext|>:\n", "a": "三点"}]
    dataset = tl.load(prepared(tmp_path / "pairs", records, tokenizer=GPT2, **PAIR))
    assert [ids[:-1] for ids in documents_of(dataset)] == reference_ids(GPT2, [r["q"] + r["a"] for r in records])
    trained = [dataset.decode(dataset.document(n)[dataset.loss_mask(n)]) for n in range(2)]
    assert trained == [" Paris<|endoftext|>", "三点<|endoftext|>"]


def labels_of(documents, key="loss_masking_spans", inclusive=0):
    return [
        [
            -100 if any(a <= k < b + inclusive for a, b in each.get(key) or []) else id
            for k, id in enumerate(each["tokens"])
        ]
        for each in documents
    ]


def as_read_by_its_tool(tool, section, name):
    return json.loads((INTEROP / tool / "expected.json").read_text("utf-8"))[section][name]


def test_character_spans_give_fast_llms_masks(tmp_path):
    tl.prepare(INTEROP / "documents_spans.jsonl", tmp_path, tokenizer=GPT2, spans_field="spans", bos=True)
    dataset = tl.load(tmp_path)
    theirs = as_read_by_its_tool("fast_llm_current", "shards", "spans/shard_0_0.fast_llm_dataset")["documents"]
    # Fast-LLM tokenizes each stretch apart, so we can agree only where that gives the whole text's ids.
    same = [n for n, ids in enumerate(documents_of(dataset)) if ids == theirs[n]["tokens"]]
    assert len(same) >= 3
    for n in same:  # it also trains on BOS, which is a target only across documents
        assert np.where(dataset.loss_mask(n), dataset.document(n), -100).tolist()[1:] == labels_of(theirs)[n][1:]
    assert dataset.decode(dataset.document(2)[~dataset.loss_mask(2)][-6:]) == " hide this, hide that,"


@pytest.mark.parametrize("spans", [[[0, 3]], [[2, 1]], [[-1, 1]], [[0, 1.0]], [0, 1], "x", {"a": 1}])
def test_bad_spans_are_refused(tmp_path, spans):
    with pytest.raises(tl.TokenloomError, match=r"line 1: .* is not a \[first, last\] pair"):
        prepared(tmp_path / "spans", [{"text": "abc", "spans": spans}], spans_field="spans")


@pytest.mark.parametrize(
    ("tool", "name", "key"),
    [
        ("fast_llm_current", "spans/shard_0_0.fast_llm_dataset", "loss_masking_spans"),
        ("fast_llm_2025", "v2_spans/shard_0_0", "loss_masking_spans_inclusive"),
        ("fast_llm_2025", "v3_spans/shard_0_0", "loss_masking_spans_inclusive"),
    ],
)
def test_fast_llms_masks_reach_the_targets(tool, name, key):
    labels = labels_of(as_read_by_its_tool(tool, "shards", name)["documents"], key, key.endswith("inclusive"))
    assert -100 in labels[0]
    assert all_targets(tl.load(INTEROP / tool / name), 7) == [label for each in labels for label in each][1:]


def test_datatroves_masks_reach_the_targets():
    theirs = as_read_by_its_tool("datatrove", "files", "loss/00000_unshuffled.ds")
    labels = np.where(np.concatenate(theirs["loss"]), np.concatenate(theirs["documents"]), -100)
    assert all_targets(tl.load(INTEROP / "datatrove/loss/00000_unshuffled.ds"), 7) == labels[1:].tolist()


def test_show_and_info(tmp_path, cli):
    folder = prepared(tmp_path / "pairs", [{"q": "Größe? \x1b[2J", "a": "groß"}, {"q": "Q", "a": "A"}], **PAIR)
    (row,) = tl.show(folder, seq_len=32, packing="best_fit")
    stretches = [[(each["text"], each["trained"]) for each in piece["text"]] for piece in row["pieces"]]
    assert stretches == [[("Größe? \x1b[2J", False), ("groß<eos>", True)], [("Q", False), ("A<eos>", True)]]
    printed = cli("show", folder, "--seq-len", 32, "--packing", "best_fit").out
    assert "Q⟦A<eos>⟧" in printed and "\x1b" not in printed
    assert f"{8 / 22:.1%} of the tokens" in cli("info", folder).out
