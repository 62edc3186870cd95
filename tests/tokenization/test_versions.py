"""tokenloom gives the ids of tokenizers 0.23 on either version. tests/on_tokenizers_1.py runs these on 1.0 too."""

import json
import os
import subprocess
import sys
import unicodedata

import pytest
from families import (
    BERT,
    GPT2,
    HARD_TEXT,
    PROSE,
    SMOLLM,
    T5,
    encode,
    random_texts,
    reference_ids,
    reference_of,
    tokenizer_of,
)
from helpers import documents_of
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import tokenloom as tl
from tokenloom.tokenization import code_points, library, version_differences
from tokenloom.tokenization.ascii_texts import AsciiNormalizer
from tokenloom.tokenization.encoders import encoder_for
from tokenloom.tokenization.fast_path import guards
from tokenloom.tokenization.tokenizer_files import from_definition

LISTS = ("NORMALIZED_SINCE_1", "LOWERED_SINCE_1", "NUMERALS_SINCE_1", "PUNCTUATION_CHANGED_IN_1")
LISTED = [point for name in LISTS for first, last in getattr(code_points, name) for point in range(first, last + 1)]
EVERY_CHARACTER = (*range(0xD800), *range(0xE000, 0x110000))
# Pairs that compose only since Unicode 13, 15 and 16, and the characters that the guard uses as stand-ins.
RECENT = "\U00011935\U00011930 \U00016d67\U00016d67 \U000105d2\u0307 \U00011382\U000113c9 \U000f0000\U000f0002 ΟΔΟΣ"
STEPS = {
    "NFC": normalizers.NFC(),
    "NFD": normalizers.NFD(),
    "NFKC": normalizers.NFKC(),
    "NFKD": normalizers.NFKD(),
    "lowercase": normalizers.Lowercase(),
    "accents": normalizers.Sequence([normalizers.Nmt(), normalizers.NFKD(), normalizers.StripAccents()]),
    "uncased": normalizers.BertNormalizer(),
    "cased": normalizers.BertNormalizer(lowercase=False),
    "digits": pre_tokenizers.Digits(True),
    "numbers": pre_tokenizers.Digits(False),
    "punctuation": pre_tokenizers.Punctuation("contiguous"),
    "bert": pre_tokenizers.BertPreTokenizer(),
    "words": pre_tokenizers.Whitespace(),
}


def with_step(step):
    """A vocabulary that joins any byte to a letter or digit, so that a cut in another place changes the ids."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(lead, byte) for lead in "a1!" for byte in alphabet]
    tokens = alphabet + [left + right for left, right in merges]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, merges))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    is_normalizer = isinstance(step, normalizers.Normalizer)
    tokenizer.pre_tokenizer = byte_level if is_normalizer else pre_tokenizers.Sequence([step, byte_level])
    tokenizer.normalizer = step if is_normalizer else None
    return tokenizer


def around(points):
    """Each in several contexts. In the planes where nothing is assigned, one is enough."""
    return [
        f"a{c}"
        if 0x40000 <= ord(c) < 0xE0000 or ord(c) >= 0xF0000
        else f"a{c}a 1{c} !{c}{c} a\u0345{c}\u0334 {unicodedata.normalize('NFD', c)}"
        for c in map(chr, points)
    ]


def ids_of(oracle, texts):
    return [each.ids for each in oracle.encode_batch_fast(texts, add_special_tokens=False)]


def differing(oracle, texts):
    ours = from_definition("ours", oracle.to_str()).encode_exactly(texts, parse_special_tokens=True)
    expected = ids_of(oracle, texts)
    return [ascii(text[:20]) for index, text in enumerate(texts) if ours[index].tolist() != expected[index]]


@pytest.mark.parametrize("kind", STEPS)
def test_characters_that_the_versions_class_differently_keep_the_old_ids(kind):
    oracle, texts = with_step(STEPS[kind]), [*around(LISTED), RECENT]
    assert differing(oracle, texts) == []
    pipeline = from_definition(kind, oracle.to_str()).pipeline
    assert version_differences.why_versions_may_differ(pipeline) is None
    spelled_out = Tokenizer.from_str(json.dumps(version_differences.with_old_tables(json.loads(oracle.to_str()))))
    joined = ["".join(texts[::9]), RECENT, PROSE[:500]]
    assert ids_of(spelled_out, joined) == ids_of(oracle, joined)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*STEPS, BERT, T5])
def test_every_code_point_keeps_the_old_ids(kind):
    if not library.is_version_1():
        pytest.skip("it compares tokenizers 1.0 with 0.23")
    oracle = with_step(STEPS[kind]) if kind in STEPS else reference_of(kind, True)
    # A listed character sends its whole text the careful way, which would hide the others there.
    points = sorted(set(EVERY_CHARACTER) - set(LISTED))
    texts = ["\n".join(around(points[first : first + 64])) for first in range(0, len(points), 64)]
    for first in range(0, len(texts), 2000):
        assert differing(oracle, texts[first : first + 2000]) == []
    assert differing(oracle, around(LISTED)) == []


@pytest.mark.slow
def test_the_list_of_punctuation_is_whole():
    step = pre_tokenizers.Punctuation()
    found = {point for point in EVERY_CHARACTER if len(step.pre_tokenize_str("a" + chr(point))) == 2}
    assert found == {point for first, last in code_points.PUNCTUATION for point in range(first, last + 1)}


@pytest.mark.parametrize("name", [GPT2, SMOLLM, T5, BERT, "llama2", "gemma"])
def test_a_definition_is_read_as_the_library_reads_it(name):
    ours, oracle = tokenizer_of(name), reference_of(name)
    written = json.loads(oracle.to_str())
    assert ours.pipeline["added_tokens"] == written["added_tokens"]
    assert ours.pipeline["model"]["type"] == written["model"]["type"]
    assert ours.ids_by_token == oracle.get_vocab()
    before, after = ours.frame
    assert [*before, *oracle.encode("a", add_special_tokens=False).ids, *after] == oracle.encode("a").ids


def test_added_tokens_get_the_ids_that_the_library_gives_whatever_the_file_says():
    definition = json.loads(tokenizer_of("qwen2").definition)
    last = definition["added_tokens"][-1]
    more = [last | {"content": text, "id": number} for text, number in [("a", 9000), ("", 1), ("<x>", 5), ("<s>", 7)]]
    definition["added_tokens"] = [*more, *reversed(definition["added_tokens"]), last | {"lstrip": True}]
    oracle, ours = Tokenizer.from_str(json.dumps(definition)), from_definition("odd", json.dumps(definition))
    assert ours.ids_by_token == oracle.get_vocab()
    texts = ["<x> a <think></s><s>"]
    assert encode(encoder_for(ours, True), texts) == ids_of(oracle, texts)


def test_markers_of_a_sequence_of_post_processors():
    oracle = Tokenizer.from_str(tokenizer_of("qwen2").definition)
    template = processors.TemplateProcessing(single="x $A y x", special_tokens=[("x", 5), ("y", 6)])
    oracle.post_processor = processors.Sequence([processors.ByteLevel(), template])
    assert from_definition("framed", oracle.to_str()).frame == ((5,), (6, 5))
    assert oracle.encode("").ids == [5, 6, 5]


def test_fingerprints_are_those_of_the_release():
    found = {name: tokenizer_of(name).fingerprint for name in (GPT2, SMOLLM, T5, BERT)}
    assert list(found.values()) == ["a4e8dfdacde0953b", "03adf7b647161a18", "5dca331f165c5f59", "6fca9c388f7beac4"]


ODD = {
    "whole word": lambda t: t.add_tokens([AddedToken("the", single_word=True)]),
    "strips white space": lambda t: t.add_tokens([AddedToken("<x>", rstrip=True), AddedToken("  ")]),
    "regular expression": lambda t: setattr(t, "normalizer", normalizers.Replace(Regex(r"\w$"), "")),
    "UnicodeScripts": lambda t: setattr(t, "pre_tokenizer", pre_tokenizers.UnicodeScripts()),
    "first word only": lambda t: setattr(t, "normalizer", normalizers.Strip()),
}


@pytest.mark.parametrize("reason", ODD)
def test_a_folder_never_mixes_the_versions_where_they_may_differ(tmp_path, monkeypatch, reason):
    odd = Tokenizer.from_str(tokenizer_of("mistral").definition)
    ODD[reason](odd)
    assert reason in version_differences.why_versions_may_differ(from_definition("odd", odd.to_str()).pipeline)
    for name, tokenizer in [("odd", odd), ("usual", reference_of("mistral"))]:
        tl.prepare(["the text\n"], out=tmp_path / name, tokenizer=tokenizer, eos=False)
    other = not library.is_version_1()
    monkeypatch.setattr(library, "is_version_1", lambda: other)
    assert tl.prepare(["the text\n"], out=tmp_path / "usual", tokenizer=reference_of("mistral"), eos=False).finished
    with pytest.raises(tl.TokenloomError, match=r"tokenizers_library.*never mixed"):
        tl.prepare(["the text\n"], out=tmp_path / "odd", tokenizer=odd, eos=False)


@pytest.mark.parametrize("lacking", ["z", "\xff"])  # the second byte is in no UTF-8
def test_a_byte_that_falls_back_is_never_dropped(lacking):
    tokens = [*sorted(set(pre_tokenizers.ByteLevel.alphabet()) - {lacking}), *(f"<0x{n:02X}>" for n in range(256))]
    oracle = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, [], byte_fallback=True))
    oracle.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    assert version_differences.loses_text_in_version_1(from_definition("", oracle.to_str()).parsed) == (lacking == "z")
    if library.is_version_1() and lacking == "z":
        with pytest.raises(tl.TokenloomError, match=r"byte_fallback.*tokenizers<1"):
            differing(oracle, ["a maze"])
    else:
        assert differing(oracle, ["a maze"]) == []


def test_the_usual_pipelines_are_the_same_on_both():
    names = [GPT2, SMOLLM, T5, BERT, "qwen2", "mistral", "llama2", "gemma"]
    assert [name for name in names if version_differences.why_versions_may_differ(tokenizer_of(name).pipeline)] == []


@pytest.fixture
def version_1():
    if not library.is_version_1():
        pytest.skip("it needs tokenizers 1.0")
    return library.installed()


def test_gigatoken_starts_once_there_is_enough_text(version_1, monkeypatch):
    monkeypatch.setattr(guards, "_BYTES_WORTH_STARTING", 3 * len(PROSE) // 2)
    encoder, expected = encoder_for(tokenizer_of("qwen2")), ids_of(reference_of("qwen2"), [PROSE])
    for name in ("tokenizers", "gigatoken"):
        assert encode(encoder, [PROSE]) == expected and encoder.description.startswith(name)


@pytest.mark.parametrize("name", [BERT, T5])
def test_ascii_texts_are_normalized_by_a_table(version_1, name):
    tokenizer = tokenizer_of(name)
    table = AsciiNormalizer.of(tokenizer.parsed)
    assert table.normalized("A\x01\tb") == ("a b" if name == BERT else "A b")
    texts = random_texts(1500, pieces=[*map(chr, range(128)), "\r\n", "  ", "The", "[SEP]", "</s>"])
    assert tokenizer.encode_exactly(texts, False).tokens.tolist() == [
        each for ids in reference_ids(name, texts) for each in ids
    ]


def test_an_added_token_sees_the_text_before_any_table(version_1):
    oracle = Tokenizer.from_str(tokenizer_of(BERT).definition)
    oracle.add_tokens([AddedToken("BigWord", normalized=False)])
    assert differing(oracle, ["a BigWord bigword"]) == []


@pytest.mark.parametrize("name", ["llama3", "llama2", BERT])
def test_a_file_that_version_1_saved(version_1, name):
    original = tokenizer_of(name)
    saved = from_definition(name, version_1.Tokenizer.from_str(original.definition).to_str())
    assert (saved.fingerprint, saved.frame) == (original.fingerprint, original.frame)
    assert saved.token_bytes.lengths.tolist() == original.token_bytes.lengths.tolist()
    assert encode(encoder_for(saved), [PROSE]) == ids_of(reference_of(name), [PROSE])


def test_what_the_installed_version_cannot_load_names_the_one_that_can():
    falcon = Tokenizer.from_str(tokenizer_of("qwen2").definition)
    falcon.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(False), pre_tokenizers.Digits()])
    falcon.decoder = decoders.ByteLevel()
    saved_by_1 = json.dumps(json.loads(falcon.to_str()) | {"version": "2.0"})
    definition, remedy = (falcon.to_str(), "tokenizers<1") if library.is_version_1() else (saved_by_1, "==1.0")
    with pytest.raises(tl.TokenloomError, match=remedy):
        encode(encoder_for(from_definition("falcon", definition)), ["a"])


def test_the_command_with_only_version_1_installed(version_1, tmp_path):
    texts = [text for text in HARD_TEXT + random_texts(200) if text.strip()]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    (tmp_path / "tokenizer.json").write_text(tokenizer_of("qwen2").definition)
    code = "import tokenizers, tokenloom.cli; assert tokenizers.__version__ >= '1'; tokenloom.cli.main()"
    path = os.pathsep.join([os.environ["TOKENIZERS_1"], *sys.path])
    arguments = ["prepare", "a.jsonl", "--out", "out", "--tokenizer", "tokenizer.json", "--no-eos"]
    subprocess.run(
        [sys.executable, "-c", code, *arguments], check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}
    )
    assert documents_of(tl.load(tmp_path / "out")) == ids_of(reference_of("qwen2"), texts)
