"""Tokens are placed by their own bytes. The oracle is the offsets of `tokenizers`."""

import itertools

import pytest
from families import GPT2, SMOLLM, T5, reference_of, tokenizer_of
from helpers import mostly_slow
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from tokenloom.arrow_buffers import strings_of
from tokenloom.tokenization.encoders import encoder_for
from tokenloom.tokenization.placing import common_length, tokens_within

WORDS = ["the", " the", "re", " ", "  ", "\n", ":", "12", "é", "e\u0301", "数据", "🕒", "\u3000", "\xa0", "<think>"]
PLAIN_WORDS = ["the", " the", "re", ":", "12", "é", " Answer"]


@pytest.mark.parametrize("name", mostly_slow([GPT2, SMOLLM, "qwen2", "llama2", "mistral", T5]))
def test_against_offsets(name):
    tokenizer, reference = tokenizer_of(name), Tokenizer.from_str(reference_of(name).to_str())
    reference.post_processor = None  # it would trim white space off the offsets
    encoder = encoder_for(tokenizer)
    stretch = st.lists(st.sampled_from(PLAIN_WORDS if name == T5 else WORDS), max_size=4).map("".join)

    @settings(max_examples=30)
    @given(st.lists(st.lists(stretch, min_size=5, max_size=5), min_size=1, max_size=4))
    def check(records):
        texts = ["".join(each) for each in records]
        edges = [list(itertools.accumulate(map(len, each)))[:4] for each in records]
        right = []
        for text, (a, b, c, d) in zip(texts, edges, strict=True):
            for begin, end in reference.encode(text).offsets:
                solid = [place for place in range(begin, end) if not text[place].isspace()]
                right.append(any(a <= place < b or c <= place < d for place in solid or range(begin, end)))
        strings = strings_of(texts)
        documents = encoder.encode(strings).documents
        assert tokens_within(edges, texts, strings, documents, encoder, tokenizer).tolist() == right

    check()


@given(st.text("ab", max_size=9), st.text("ab", max_size=9))
def test_common_length(one, other):
    assert common_length(one, other) == max(n for n in range(min(len(one), len(other)) + 1) if one[:n] == other[:n])
