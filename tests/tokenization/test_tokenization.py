import json
import pickle
import random
import unicodedata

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
    reference_ids,
    tokenizer_of,
)
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers

import tokenloom as tl
from tokenloom.tokenization import code_points
from tokenloom.tokenization.encoders import encoder_for
from tokenloom.tokenization.fast_path import engine
from tokenloom.tokenization.reference import long_texts
from tokenloom.tokenization.tokenizer_files import from_definition, load_tokenizer

PIECES = [
    *" \n\t\r'.,/_-!<>|0129aAsStzé▁ſßİ中文の한ไ٣²\0\x85\xa0\u0301\u0323\u200d\u3000\u212a\u0295\U0001f600",
    *"\uffff\u07fb\u07fc",  # the fast path has its own uses for these
    *["  ", "    ", " " * 21, "\n\n", "\r\n", "'s", "'LL", " the", "The", "123", " zyzzyva", "<0x41>"],
    *["<s>", "</s>", "<think>", "<|endoftext|>", "<mask>", "<|im_end|>", "[SEP]"],
]


def random_texts(count, seed=0, pieces=PIECES):
    rng = random.Random(seed)

    def piece():
        if rng.random() < 0.95:
            return rng.choice(pieces)
        return chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)]))

    return ["".join(piece() for _ in range(rng.randrange(25))) for _ in range(count)]


def encode(encoder, texts):
    documents = encoder.encode(pa.array(texts, pa.large_string())).documents
    return [documents[index].tolist() for index in range(len(documents))]


@pytest.mark.parametrize("parse", [False, True])
@pytest.mark.parametrize("name", ALL)
def test_ids_equal_the_reference_on_hard_and_random_text(name, parse):
    encoder = encoder_for(tokenizer_of(name), parse)
    texts = HARD_TEXT + random_texts(4000)
    for text, ours, expected in zip(texts, encode(encoder, texts), reference_ids(name, texts, parse), strict=True):
        assert ours == expected, repr(text)
    assert encoder.description.startswith("gigatoken" if name in FAST else "tokenizers")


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
    encoder = encoder_for(from_definition(kind, odd.to_str()), parse_special_tokens=True)
    odd.no_truncation()
    odd.no_padding()
    texts = random_texts(3000)
    assert encode(encoder, texts) == [each.ids for each in odd.encode_batch(texts)]


def test_a_merge_that_is_listed_twice():
    """gigatoken would give it the first rank, but it is handed the merges as the reference holds them."""
    definition = json.loads(tokenizer_of("qwen2").definition)
    definition["model"]["merges"] += definition["model"]["merges"][:200]
    encoder, texts = encoder_for(from_definition("twice", json.dumps(definition))), [PROSE, *HARD_TEXT[:40]]
    expected = [each.ids for each in Tokenizer.from_str(json.dumps(definition)).encode_batch(texts)]
    assert encode(encoder, texts) == expected != reference_ids("qwen2", texts)
    assert encoder.description.startswith("gigatoken")


@pytest.mark.parametrize("name", [GPT2, "llama2", "mistral", "llama3", T5, BERT])
def test_a_long_text_in_pieces_equals_the_whole(name, monkeypatch):
    monkeypatch.setattr(long_texts, "LONG_TEXT", 2000)
    monkeypatch.setattr(long_texts, "_STRETCH", 700)
    text = PROSE + "".join(random_texts(1500)) + PROSE
    assert tokenizer_of(name).encode_exactly([text], False).tokens.tolist() == reference_ids(name, [text])[0]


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
@pytest.mark.parametrize("name", [GPT2, SMOLLM, "qwen2", "o200k", "deepseek", "llama2", "phrases"])
def test_no_code_point_outside_the_lists_is_encoded_differently(name):
    # A vocabulary that joins any byte to its neighbour, so that a cut in another place changes the ids.
    definition = json.loads(tokenizer_of(name).definition)
    model = definition["model"]
    if not model.get("byte_fallback"):
        known = {tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]}
        alphabet = [byte for byte in pre_tokenizers.ByteLevel.alphabet() if byte in model["vocab"]]
        joins = [(lead, byte) for lead in "a1!A" for byte in sorted(alphabet) if (lead, byte) not in known]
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
