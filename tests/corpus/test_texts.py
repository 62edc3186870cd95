"""`Dataset.texts` against the reference tokenizer's own decoding."""

import random

import numpy as np
import pytest
from families import BERT, GPT2, HARD_TEXT, T5, random_texts, reference_ids, reference_of, tokenizer_of
from helpers import prepared, some_texts
from tokenizers import Tokenizer, decoders, models

import tokenloom as tl
from tokenloom.corpus import texts
from tokenloom.documents import Documents
from tokenloom.tokenization.decoding import decode_all
from tokenloom.tokenization.tokenizer_files import from_definition

TEXTS = [text for text in [*HARD_TEXT[::4], *random_texts(60)] if text.strip()]


@pytest.mark.parametrize("name", [GPT2, T5, BERT, "qwen2", "llama2", "mistral", "gemma"])
def test_it_is_the_references_decoding_without_markers(name, tmp_path):
    tokenizer, reference = tokenizer_of(name), reference_of(name)
    ids = [each for each in reference_ids(name, TEXTS) if each]
    eos = {"eos_token": "[SEP]"} if name == BERT else {}
    data = tl.load(prepared(tmp_path / "data", TEXTS, tokenizer=tokenizer, **eos))
    assert data.texts(range(data.num_documents)) == reference.decode_batch(ids, skip_special_tokens=False)
    # Ids that no text would give: halves of characters, and the middle of a word at the start.
    rng = random.Random(0)
    odd = [
        [rng.randrange(rng.choice([400, tokenizer.vocab_size])) for _ in range(rng.randrange(5))] for _ in range(600)
    ]
    assert decode_all(tokenizer, Documents.from_lists(odd)).to_pylist() == reference.decode_batch(odd, False)


@pytest.mark.parametrize(
    "decoder",
    [
        None,
        decoders.BPEDecoder("</w>"),
        decoders.CTC(),
        decoders.Metaspace(prepend_scheme="never"),
        decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 2, 0)]),
        decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()]),
    ],
)
def test_rarer_decoders(decoder):
    tokens = ["a", "b</w>", "▁", "▁▁c", "d▁e", "##f", "<0xC3>", "<0xA9>", "<0x20>", " ."]
    reference = Tokenizer(models.WordLevel({token: number for number, token in enumerate(tokens)}, "a"))
    reference.decoder = decoder
    rng = random.Random(0)
    ids = [rng.choices(range(len(tokens)), k=rng.randrange(1, 5)) for _ in range(500)]
    ours = decode_all(from_definition("small", reference.to_str()), Documents.from_lists(ids))
    assert ours.to_pylist() == reference.decode_batch(ids, skip_special_tokens=False)


def test_any_order_of_a_blend_whose_members_have_different_markers(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "_BLOCK_TOKENS", 200)
    one, other = some_texts(30), [f"{text}\n" for text in some_texts(30, tag="b")]
    members = [prepared(tmp_path / "a", one, shard_size=300), prepared(tmp_path / "b", other, eos_token="\n")]
    blend = tl.load(
        {"type": "blended", "datasets": [{"type": "file", "path": each} for each in members], "weights": [1, 3]}
    )
    order = random.Random(0).choices(range(60), k=100)
    assert blend.texts(order) == [[*one, *other][index] for index in order]
    assert blend.select([3, 3, 40]).texts([2, 0]) == [other[10], one[3]]
    assert blend.texts([]) == []
    with pytest.raises(IndexError):
        blend.texts([60])


def test_another_tools_shard_needs_a_tokenizer_that_fits(tmp_path):
    np.array([104, 105, 256], np.uint16).tofile(tmp_path / "a.bin")
    np.array([300], np.uint16).tofile(tmp_path / "b.bin")
    data = tl.load(tmp_path / "a.bin", dtype="uint16")
    assert data.texts([0], tokenizer="bytes") == ["hi"]
    with pytest.raises(tl.TokenloomError, match="does not record its tokenizer"):
        data.texts([0])
    with pytest.raises(tl.TokenloomError, match="the id 300"):
        tl.load(tmp_path / "b.bin", dtype="uint16").texts([0], tokenizer="bytes")
