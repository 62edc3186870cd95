import json
import pickle
import random
import sys
import unicodedata

import numpy as np
import pyarrow as pa
import pytest
from families import (
    ALL,
    BERT,
    FAST,
    GPT2,
    HARD_TEXT,
    PROSE,
    ROBERTA,
    SMOLLM,
    T5,
    XLMR,
    encode,
    random_texts,
    reference_ids,
    tokenizer_of,
)
from helpers import documents_of
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

import tokenloom as tl
from tokenloom.arrow_buffers import strings_of
from tokenloom.tokenization import code_points, library
from tokenloom.tokenization.base import Frame
from tokenloom.tokenization.encoders import encoder_for
from tokenloom.tokenization.fast_path import engine
from tokenloom.tokenization.tokenizer_files import from_definition, load_tokenizer


@pytest.mark.parametrize("count", [1000, pytest.param(4000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("parse", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_ids_equal_the_reference_on_hard_and_random_text(name, parse, count):
    encoder = encoder_for(tokenizer_of(name), parse)
    texts = HARD_TEXT + random_texts(count)
    for text, ours, expected in zip(texts, encode(encoder, texts), reference_ids(name, texts, parse), strict=True):
        assert ours == expected, repr(text)
    assert encoder.description.startswith("gigatoken" if name in FAST else "tokenizers")
    assert not tokenizer_of(name).recorded_library


@pytest.mark.parametrize("name", FAST)
def test_plain_text_stays_on_the_fast_path(name):
    assert not encoder_for(tokenizer_of(name)).encode(pa.array([PROSE, "é 中文 12"], pa.large_string())).counts


@pytest.mark.parametrize("name", ["llama2", "mistral"])
def test_a_respelled_sentencepiece_model_needs_no_help_with_spaces_quotes_and_rare_characters(name):
    encoder = encoder_for(tokenizer_of(name))
    assert encoder._plan.respelled
    after = ["", "the", "1", "\n", "\tx", "\r\n", "(", "中", "\u4e02", "\U0001f9ff", "\xa0", "'state's"]
    texts = [f"{before}{' ' * run}{end}" for before in ("", "a", ";\n") for run in range(255) for end in after]
    assert encode(encoder, texts) == reference_ids(name, texts)
    assert not encoder.encode(pa.array(texts, pa.large_string())).counts
    longer = [f"a{' ' * run}{end}" for run in (255, 256, 257, 258, 600) for end in after]
    assert encode(encoder, longer) == reference_ids(name, longer)


@pytest.mark.parametrize("name", ["llama2", "mistral"])
@pytest.mark.parametrize(
    ("left", "right", "respelled"),
    [
        ("é", ".", True),
        ("▁", "é", True),
        ("é", "▁", True),
        ("a", ".", False),
        ("▁", "1", False),
        ("▁", "▁", False),
        (".", "▁", False),
        ("<0x0A>", "é", False),
    ],
)
def test_sentencepiece_tokens_that_a_word_boundary_would_cut(name, left, right, respelled):
    definition = json.loads(tokenizer_of(name).definition) | {"added_tokens": [], "post_processor": None}
    model = definition["model"]
    model["vocab"].setdefault(left + right, len(model["vocab"]))
    model["merges"] = [[left, right], *(pair for pair in model["merges"] if pair != [left, right])]
    encoder, oracle = (
        encoder_for(from_definition(name, json.dumps(definition))),
        Tokenizer.from_str(json.dumps(definition)),
    )
    texts = random_texts(2000, pieces=[*"aé.1 \n", "  ", "the"])
    assert encode(encoder, texts) == [each.ids for each in oracle.encode_batch(texts)]
    assert bool(encoder._plan.respelled) == respelled


def test_digits_are_split_off_after_any_white_space():
    encoder = encoder_for(tokenizer_of(SMOLLM))
    pieces = [*"0179 \n\t\r\x0b\x85\xa0\u3000a'.é", "  ", "'s"]
    texts = [text for text in random_texts(4000, pieces=pieces) if set(text) <= set("".join(pieces))]
    assert encode(encoder, texts) == reference_ids(SMOLLM, texts) and not encoder.encode(strings_of(texts)).counts
    marked = [f"a{chr(point)}  1" for point in range(32)]
    assert encode(encoder, marked) == reference_ids(SMOLLM, marked)


def test_a_vocabulary_that_joins_the_digits_which_it_splits_off_goes_to_the_reference():
    odd = Tokenizer.from_str(tokenizer_of(GPT2).definition)
    odd.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    encoder = encoder_for(from_definition("odd", odd.to_str()))
    assert encode(encoder, ["in 1999"]) == [odd.encode("in 1999").ids] and "joins some" in encoder.description


def _add(*tokens):
    return lambda tokenizer: tokenizer.add_tokens(list(tokens))


def _set(**parts):
    return lambda tokenizer: [setattr(tokenizer, name, part) for name, part in parts.items()]


ODD_PIPELINES = {
    "single_word": _add(AddedToken("the", single_word=True)),
    "rstrip": _add(AddedToken("<think>", rstrip=True), AddedToken("  ")),
    "lstrip": _add(AddedToken("<think>", lstrip=True)),
    "overlapping": _add(AddedToken("The1", normalized=True), AddedToken("123", normalized=False)),
    "normalized": lambda t: (_set(normalizer=normalizers.NFC())(t), _add(AddedToken("á", normalized=True))(t)),
    "kelvin": lambda t: (_set(normalizer=normalizers.NFC())(t), _add(AddedToken("K", normalized=True))(t)),
    "no_regex": _set(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)),
    "prefix_space": _set(pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "contiguous_digits": _set(
        pre_tokenizer=pre_tokenizers.Sequence([pre_tokenizers.Digits(), pre_tokenizers.ByteLevel(False)])
    ),
    "lowercase": _set(normalizer=normalizers.Lowercase()),
    "truncation": lambda t: (t.enable_truncation(3), t.enable_padding(length=50)),
}


@pytest.mark.parametrize("kind", ODD_PIPELINES)
def test_odd_pipelines_keep_the_reference_ids(kind):
    odd = Tokenizer.from_str(tokenizer_of("qwen2").definition)
    odd.normalizer = None
    ODD_PIPELINES[kind](odd)
    tokenizer, texts = from_definition(kind, odd.to_str()), random_texts(3000)
    encoder = encoder_for(tokenizer, parse_special_tokens=True)
    odd = Tokenizer.from_str(odd.to_str())  # as users get it; in 0.22 one that was just edited can differ
    odd.no_truncation()
    odd.no_padding()
    assert bool(tokenizer.recorded_library) == (library.is_version_1() and kind in ("single_word", "rstrip"))
    if tokenizer.recorded_library:
        odd = library.installed().Tokenizer.from_str(odd.to_str()).compile()
    assert encode(encoder, texts) == [each.ids for each in odd.encode_batch(texts)]


def test_a_merge_that_is_listed_twice():
    """gigatoken would give it the first rank, but it is handed the merges as the reference holds them."""
    definition = json.loads(tokenizer_of("qwen2").definition)
    definition["model"]["merges"] += definition["model"]["merges"][:200]
    encoder, texts = encoder_for(from_definition("twice", json.dumps(definition))), [PROSE, *HARD_TEXT[:40]]
    expected = [each.ids for each in Tokenizer.from_str(json.dumps(definition)).encode_batch(texts)]
    assert encode(encoder, texts) == expected != reference_ids("qwen2", texts)
    assert encoder.description.startswith("gigatoken")


FRAMES = [Frame((), (7,), np.uint16), Frame((5,), (7,), np.int32), Frame((5, 6), (), np.uint16), Frame(dtype=np.int32)]


@pytest.mark.parametrize("name", [SMOLLM, "llama2", "phrases", BERT])
def test_markers_stand_round_each_document_that_has_tokens(name):
    texts = ["", "\x04", *random_texts(300), PROSE * 30, "", "a\x04"]  # SmolLM2 and BERT drop that character
    bare = dict(zip(texts, reference_ids(name, texts), strict=True))
    for frame in FRAMES:
        encoder = encoder_for(tokenizer_of(name), frame=frame)
        for block in (texts, [text for text in texts if "\uffff" not in text], []):
            assert encode(encoder, block) == [
                bare[text] and [*frame.before, *bare[text], *frame.after] for text in block
            ]
        assert encoder.encode(strings_of(texts)).documents.tokens.dtype == frame.dtype
        assert encoder.description.startswith("tokenizers" if name == BERT else "gigatoken")


def test_built_in_tokenizers_take_a_frame_too():
    encoder = encoder_for(load_tokenizer("bytes"), frame=Frame((1,), (256,), np.uint16))
    assert encode(encoder, ["a", "", "bc"]) == [[1, 97, 256], [], [1, 98, 99, 256]]


@pytest.mark.parametrize("strips", [False, True])
@pytest.mark.parametrize("name", ["llama2", "mistral", "llama2-phrases", "gemma", "qwen2"])
def test_conversations_stay_on_the_fast_path(name, strips):
    oracle = Tokenizer.from_str(tokenizer_of(name).definition)
    rules = {"normalized": False, "special": True}
    strips &= name != "gemma"  # it has added tokens of white space, whose matches the stripping would overlap
    oracle.add_tokens([AddedToken("<|user|>", rstrip=strips, **rules), AddedToken("<|end|>", lstrip=strips, **rules)])
    encoder = encoder_for(from_definition(name, oracle.to_str()), True, Frame((), (7,), np.uint16))
    rng, pieces = random.Random(0), ["<|user|>", "<|end|>", "<s>", "</s>", *" \n\x1c\u3000<", "the", " a", "é"]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(9))) for _ in range(2000)]
    expected = [each.ids and [*each.ids, 7] for each in oracle.encode_batch(texts, add_special_tokens=False)]
    assert encode(encoder, texts) == expected
    assert encoder.description.startswith("gigatoken") and not encoder.encode(strings_of(texts)).counts


@pytest.mark.parametrize("fault", ["raise ImportError('undefined symbol')", "raise OSError('wrong ELF class')", ""])
def test_without_gigatoken_the_reference_does_the_work_and_says_so(tmp_path, monkeypatch, fault):
    (tmp_path / "gigatoken.py").write_text(fault)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "gigatoken", None)  # so that the real one is put back
    del sys.modules["gigatoken"]
    with pytest.warns(tl.TokenloomWarning, match="gigatoken cannot be used"):
        summary = tl.prepare([PROSE], out=tmp_path / "out", tokenizer=tokenizer_of("qwen2"), eos=False)
    assert "gigatoken is missing" in summary.encoder
    assert documents_of(tl.load(tmp_path / "out")) == reference_ids("qwen2", [PROSE])


def test_dropout_is_switched_off():
    definition = json.loads(tokenizer_of("qwen2").definition)
    definition["model"]["dropout"] = 0.5
    with pytest.warns(tl.TokenloomWarning, match="dropout"):
        encoder = encoder_for(from_definition("dropout", json.dumps(definition)))
    assert encode(encoder, [PROSE]) == reference_ids("qwen2", [PROSE]) and encoder.description.startswith("gigatoken")


def test_markers_come_from_the_configuration():
    found = {name: (tokenizer_of(name).frame[0], tokenizer_of(name).marker("eos")) for name in ALL}
    assert found[GPT2] == ((), 50256)
    assert found[ROBERTA] == found[XLMR] == ((0,), 2)
    assert found[SMOLLM] == ((), 2)
    assert found[T5] == ((), 1)
    assert found[BERT] == ((101,), None)
    assert tokenizer_of(XLMR).vocab_size == 250002


def test_a_folder_a_file_and_a_revision_are_the_same_tokenizer(tmp_path):
    hub = tokenizer_of(GPT2)
    (tmp_path / "tokenizer.json").write_text(json.dumps(json.loads(hub.definition), indent=1), "utf-8-sig")
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": {"content": "<|endoftext|>"}}')
    others = [load_tokenizer(each) for each in (tmp_path, tmp_path / "tokenizer.json", f"{GPT2}@main")]
    for other in [*others, pickle.loads(pickle.dumps(hub))]:
        assert (other.fingerprint, other.marker("eos")) == (hub.fingerprint, 50256)
    assert hub.fingerprint != tokenizer_of(ROBERTA).fingerprint


def test_what_is_no_tokenizer_is_named(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    for given, message in [("", "no tokenizer.json"), ("gone.json", "no such"), ("other.json", "not a tokenizer")]:
        with pytest.raises(tl.TokenloomError, match=message):
            encoder_for(load_tokenizer(tmp_path / given))


def test_the_word_cache_is_rebuilt_when_memory_grows(monkeypatch):
    monkeypatch.setattr(engine, "_resident_bytes", lambda text_bytes: text_bytes * 10**6)
    monkeypatch.setattr(engine, "_CHECK_EVERY_BYTES", 1)
    encoder = encoder_for(tokenizer_of("qwen2"))
    (instance,) = encoder._fast._idle.queue
    before = instance._tokenizer
    assert encode(encoder, [PROSE]) == reference_ids("qwen2", [PROSE])
    assert instance._tokenizer is not before


def _listed(ranges):
    return {point for first, last in ranges for point in range(first, last + 1)}


EVERY_CHARACTER = (*range(0xD800), *range(0xE000, 0x110000))


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, SMOLLM, "qwen2", "o200k", "deepseek", "llama2", "phrases", "gemma"])
def test_no_code_point_outside_the_lists_is_encoded_differently(name):
    # A vocabulary that joins any byte to its neighbour, so that a cut in another place changes the ids.
    definition = json.loads(tokenizer_of(name).definition)
    model = definition["model"]
    if not model.get("byte_fallback"):
        known = {tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]}
        alphabet = [byte for byte in pre_tokenizers.ByteLevel.alphabet() if byte in model["vocab"]]
        joins = [(lead, byte) for lead in "a1!A" for byte in sorted(alphabet) if (lead, byte) not in known]
        if name == SMOLLM:  # with tokens of several digits it would have no fast path
            joins = [pair for pair in joins if not set(pair) <= set("0123456789")]
        for left, right in joins:
            model["vocab"].setdefault(left + right, len(model["vocab"]))
        model["merges"] = [*map(list, joins), *(m.split(" ") if isinstance(m, str) else m for m in model["merges"])]
    tokenizer = from_definition(name, json.dumps(definition))
    encoder = encoder_for(tokenizer)
    assert encoder.description.startswith("gigatoken")
    for first in range(0, len(EVERY_CHARACTER), 50_000):
        characters = map(chr, EVERY_CHARACTER[first : first + 50_000])
        texts = [f"a{c} 1{c} !{c} A{c}a a\u0301{c}\u0323 {unicodedata.normalize('NFD', c)}{c}" for c in characters]
        expected = Tokenizer.from_str(tokenizer.definition).encode_batch_fast(texts, add_special_tokens=False)
        pairs = zip(texts, encode(encoder, texts), expected, strict=True)
        assert [f"{ord(text[1]):X}" for text, ours, theirs in pairs if ours != theirs.ids] == []


@pytest.mark.slow
def test_the_lists_of_numerals_and_of_ascii_forms_are_whole():
    digits, nfc = pre_tokenizers.Digits(True), normalizers.NFC()
    beyond_ascii = EVERY_CHARACTER[128:]
    numerals = {point for point in beyond_ascii if len(digits.pre_tokenize_str("a" + chr(point))) == 2}
    assert numerals == _listed(code_points.OTHER_NUMERALS)
    to_ascii = {point for point in beyond_ascii if any(map(str.isascii, nfc.normalize_str(chr(point))))}
    assert to_ascii == _listed(code_points.NORMALIZED_TO_ASCII)
