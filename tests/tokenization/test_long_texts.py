import random

import pytest
from families import BERT, GPT2, PROSE, SMOLLM, T5, random_texts, reference_ids, tokenizer_of
from helpers import mostly_slow
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from tokenloom.tokenization import library, long_texts, reference
from tokenloom.tokenization.tokenizer_files import from_definition


@pytest.fixture(autouse=True)
def longest_seen(monkeypatch):
    """Makes texts count as long sooner, and notes how much the library is given at once."""
    monkeypatch.setattr(long_texts, "LONG_TEXT", 2000)
    monkeypatch.setattr(long_texts, "_STRETCH", 700)
    lengths, real = [0], reference._ids
    monkeypatch.setattr(reference, "_ids", lambda b, texts: lengths.extend(map(len, texts)) or real(b, texts))
    return lambda: max(lengths)


@pytest.mark.parametrize(
    "name", mostly_slow([GPT2, SMOLLM, "llama2", "mistral", "gemma", "llama3", "deepseek", "olmo2", T5, BERT])
)
def test_a_long_text_in_pieces_equals_the_whole(name, longest_seen):
    text = PROSE + "".join(random_texts(1500)) + PROSE
    assert tokenizer_of(name).encode_exactly([text], False).tokens.tolist() == reference_ids(name, [text])[0]
    assert library.is_version_1() or 0 < longest_seen() < len(text) / 3


def _fixed_length(splitter):
    tokenizer = Tokenizer.from_str(tokenizer_of("qwen2").definition)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([splitter, pre_tokenizers.ByteLevel(False)])
    rng = random.Random(0)
    return tokenizer, "\n".join("".join(rng.choices("atein", k=60)) for _ in range(400))


def _unigram():
    """Its best cut of a long word is in pairs from the end, so every token depends on the word's length."""
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), ("▁", -1), ("a", -9), (",", -5), ("a,", -1), (",a", -1)], 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    return tokenizer, "a," * 5000 + "a"


def _far_reaching_normalizer():
    tokenizer = Tokenizer.from_str(tokenizer_of("qwen2").definition)
    tokenizer.normalizer = normalizers.Replace(Regex(r"\[[^\]]*\]"), "")
    return tokenizer, f"a [{PROSE.replace(']', '')}] b"


def _phrases():
    return Tokenizer.from_str(tokenizer_of("phrases").definition), PROSE * 2


def _long_added_token():
    tokenizer = Tokenizer.from_str(tokenizer_of("qwen2").definition)
    tokenizer.add_tokens([AddedToken("la " * 400, normalized=False)])
    return tokenizer, "la " * 3000


UNSAFE = {
    "FixedLength": lambda: _fixed_length(pre_tokenizers.FixedLength(6)),
    "Split": lambda: _fixed_length(pre_tokenizers.Split(Regex(r"[\s\S]{7}"), "isolated")),
    "Unigram": _unigram,
    "Replace": _far_reaching_normalizer,
    "phrases": _phrases,
    "added": _long_added_token,
}


@pytest.mark.parametrize("kind", UNSAFE)
def test_a_text_is_not_cut_where_earlier_text_could_matter(kind):
    oracle, text = UNSAFE[kind]()
    ours = from_definition(kind, oracle.to_str())
    assert ours.encode_exactly([text], False).tokens.tolist() == oracle.encode(text, add_special_tokens=False).ids


@pytest.mark.slow
@pytest.mark.parametrize("kind", UNSAFE)
def test_nor_does_version_1_cut_it_for_its_threads(kind):
    oracle, text = UNSAFE[kind]()
    text *= 3_000_000 // len(text)
    ours = from_definition(kind, oracle.to_str()).encode_exactly([text], False)
    assert ours.tokens.tolist() == oracle.encode(text, add_special_tokens=False).ids
