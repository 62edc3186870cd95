import json

import numpy as np
import pytest
from families import BERT, GPT2, HARD_TEXT, PROSE, PYTHIA, SMOLLM, T5, reference_ids, reference_of, tokenizer_of
from tokenizers import Tokenizer, decoders

import tokenloom as tl
from tokenloom.arrow_buffers import strings_of
from tokenloom.documents import Documents
from tokenloom.tokenization.token_bytes import Decoding
from tokenloom.tokenization.tokenizer_files import from_definition, load_tokenizer

SPACED = Decoding.JOINED_BUT_FOR_LEADING_SPACES
DECODINGS = dict.fromkeys([GPT2, PYTHIA, SMOLLM], Decoding.JOINED) | dict.fromkeys(["llama2", T5, BERT], SPACED)


def changed(name, change):
    reference = Tokenizer.from_str(tokenizer_of(name).definition)
    change(reference)
    return from_definition(name, reference.to_str())


@pytest.mark.parametrize("name", DECODINGS)
def test_each_id_stands_for_what_the_reference_decodes_it_to_in_mid_text(name):
    table, reference = tokenizer_of(name).token_bytes, reference_of(name)
    first = reference.token_to_id("a")
    expected = reference.decode_batch([[first, each] for each in range(len(table))], skip_special_tokens=False)
    assert ["a" + table[each].decode(errors="replace") for each in range(len(table))] == expected
    assert (len(table), table.decoding) == (tokenizer_of(name).vocab_size, DECODINGS[name])


@pytest.mark.parametrize("name", DECODINGS)
def test_joined_bytes_are_the_decoded_text(name):
    ids = reference_ids(name, HARD_TEXT, parse_special_tokens=True)
    spelled = tokenizer_of(name).token_bytes.spell(Documents.from_lists(ids)).to_pylist()
    dropped = " " if DECODINGS[name] is SPACED else ""
    decoded = reference_of(name).decode_batch(ids, skip_special_tokens=False)
    assert [each.decode(errors="replace").lstrip(dropped) for each in spelled] == [t.lstrip(dropped) for t in decoded]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (GPT2, [True, True, True, True]),
        ("qwen2", [True, False, True, True]),
        (SMOLLM, [True, True, False, True]),
        ("llama2", [False, False, False, True]),
    ],
)
def test_documents_that_spell_their_text(name, expected):
    texts = [PROSE + "中文", "e\u0301", "a\x04b", ""]
    documents = Documents.from_lists(reference_ids(name, texts))
    assert tokenizer_of(name).token_bytes.is_lossless(documents, strings_of(texts)).tolist() == expected


def test_built_in_tokenizers():
    raw = load_tokenizer("bytes").token_bytes
    assert (raw[0xE9], raw[256], raw.decoding) == (b"\xe9", b"<eos>", Decoding.JOINED)
    characters = load_tokenizer(tl.Vocabulary(["<unk>", "\n", "é", "中"])).token_bytes
    assert characters.lengths.tolist() == [5, 1, 2, 3]
    assert characters.spell(Documents(np.array([3, 2], np.uint8), np.array([0, 2]))).to_pylist() == ["中é".encode()]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("qwen2", lambda tokenizer: tokenizer.add_tokens(["café"])),
        ("qwen2", lambda tokenizer: setattr(tokenizer, "decoder", None)),
        ("llama2", lambda tokenizer: setattr(tokenizer, "decoder", decoders.CTC())),
    ],
)
def test_decoders_that_do_more_than_join_are_told_apart(name, change):
    tokenizer, texts = changed(name, change), ["a café 0000"]
    documents = tokenizer.encode_exactly(texts, False)
    assert tokenizer.token_bytes.decoding is Decoding.OTHER
    decoded = Tokenizer.from_str(tokenizer.definition).decode(documents.tokens.tolist())
    assert tokenizer.token_bytes.spell(documents)[0].as_py().decode() != decoded
    assert tokenizer.token_bytes.is_lossless(documents, strings_of(texts)).all() == (name == "qwen2")


def extends(one, other):
    return one.extends(other.fingerprint, other.vocab_size)


def test_a_tokenizer_extends_one_to_which_it_only_appends():
    base, longer = tokenizer_of("qwen2"), changed("qwen2", lambda tokenizer: tokenizer.add_tokens(["<tool>"]))
    other = changed("qwen2", lambda tokenizer: tokenizer.add_tokens(["<call>", "<tool>"]))
    assert (extends(longer, base), extends(base, base), extends(other, base)) == (True, True, True)
    assert (extends(base, longer), extends(other, longer)) == (False, False)
    swapped = json.loads(longer.definition)
    vocab = swapped["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    assert not extends(from_definition("swapped", json.dumps(swapped)), base)
    few, more = (load_tokenizer(tl.Vocabulary(items)) for items in ("\nab", "\nabc"))
    assert (extends(more, few), extends(few, more), extends(more, load_tokenizer("bytes"))) == (True, False, False)
