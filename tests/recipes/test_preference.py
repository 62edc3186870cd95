"""Preference pairs, against ids worked out as TRL's DPOTrainer works them out."""

import pytest
import transformers
from families import GPT2, SMOLLM
from helpers import EOS, prepared

import tokenloom as tl
from tokenloom.corpus.stream import Stream
from tokenloom.datasets.dataset import node_of

SIDES = {"chosen_field": "chosen", "rejected_field": "rejected"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def pairs_of(folder):
    """The prompt, chosen and rejected ids of each pair, read by its spans, which must agree with its mask."""
    pairs = []
    for shard in node_of(tl.load(folder)).stream.shards:
        assert shard.holds_pairs
        documents = Stream.of(shard).read(0, shard.num_documents)
        for number in range(len(documents)):
            ids = documents[number].tolist()
            ((start, inner),), ((second, end),) = (
                documents.spans[f"{side}_spans"][number] for side in ("chosen", "rejected")
            )
            assert ids[:start] == ids[inner:second] and end == len(ids)
            mask = documents.loss_mask[documents.offsets[number] :][:end].tolist()
            assert mask == [start <= place < inner or second <= place for place in range(end)]
            pairs.append((ids[:start], ids[start:inner], ids[second:]))
    return pairs


def split_as_trl(prompt, chosen, rejected):
    length = next(n for n in range(len(prompt), -1, -1) if prompt[:n] == chosen[:n] == rejected[:n])
    return prompt[:length], chosen[length:], rejected[length:]


@pytest.mark.parametrize("format", ["megatron", "fast-llm"])
def test_texts_with_a_prompt(tmp_path, format):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    triples = [
        ("The sky is", " blue.", " green."),
        ("It is ", "Paris", "三点"),
        ("Go:\n\n", "A", "\nB"),
        ("x", "", "y"),
    ]
    records = [dict(zip(("prompt", "chosen", "rejected"), each, strict=True)) for each in triples]
    folder = prepared(tmp_path / "a", records, tokenizer=GPT2, prompt_field="prompt", format=format, **SIDES)
    texts = [[p, p + c + tokenizer.eos_token, p + r + tokenizer.eos_token] for p, c, r in triples]
    assert pairs_of(folder) == [split_as_trl(*tokenizer(each).input_ids) for each in texts]


def test_texts_that_hold_their_prompt(tmp_path):
    records = [
        {"chosen": "Q? A: yes", "rejected": "Q? A: no"},
        {"chosen": "", "rejected": ""},
        {"chosen": "?a", "rejected": "?b"},
        {"chosen": "?a", "rejected": "?ab"},
    ]
    assert pairs_of(prepared(tmp_path / "a", records, **SIDES)) == [
        ([*b"Q? A:"], [*b" yes", EOS], [*b" no", EOS]),
        ([*b"?"], [*b"a", EOS], [*b"b", EOS]),
        ([*b"?"], [*b"a", EOS], [*b"ab", EOS]),  # each answer keeps some text
    ]


def test_every_spelling_of_a_conversation_gives_trls_ids(tmp_path):
    asked, good, bad = [user("Hi")], [assistant("Hello.")], [assistant("Hello you.")]
    records = [
        {"prompt": asked, "chosen": good, "rejected": bad},
        {"prompt": "Hi", "chosen": "Hello.", "rejected": "Hello you."},
        {"prompt": "Hi", "chosen": good, "rejected": bad},
        {"prompt": "Hi", "chosen": asked + good, "rejected": asked + bad},
        {"prompt": None, "chosen": asked + good, "rejected": asked + bad},
        {
            "prompt": [{"from": "human", "value": "Hi"}],
            "chosen": {"from": "gpt", "value": "Hello."},
            "rejected": bad[0],
        },
    ]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(SMOLLM)
    wholes = [tokenizer.apply_chat_template(asked + each)["input_ids"] for each in (good, bad)]
    right = split_as_trl(tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"], *wholes)
    options = {"tokenizer": SMOLLM, **SIDES}
    assert pairs_of(prepared(tmp_path / "a", records, prompt_field="prompt", chat=True, **options)) == [right] * 6
    assert pairs_of(prepared(tmp_path / "b", records[3:5], **options)) == [right] * 2


def test_equal_answers_are_counted(tmp_path):
    with pytest.warns(tl.TokenloomWarning, match="In 1 pairs the chosen and the rejected answer are the same"):
        prepared(tmp_path / "a", [{"chosen": "ab", "rejected": "ab"}, {"chosen": "ab", "rejected": "ac"}], **SIDES)


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected", "message"),
    [
        (None, [user("a"), assistant("b")], [user("c"), assistant("b")], "does not start with an assistant"),
        (None, [assistant("a")], [assistant("b")], "no prompt"),
        ("x", [user("a"), assistant("b")], [user("a"), assistant("c")], "Leave `prompt_field` out"),
        ("x", [assistant("a") | {"train": False}], [assistant("b")], "compared whole"),
        ("x", "a", None, 'field "rejected" is null'),
        ("", "a", "", "is empty"),
    ],
)
def test_refusals(tmp_path, prompt, chosen, rejected, message):
    record = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    with pytest.raises(tl.TokenloomError, match=f"line 1: .*{message}"):
        prepared(tmp_path / "a", [record], prompt_field="prompt", **SIDES)
