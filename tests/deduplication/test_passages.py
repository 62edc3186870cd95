"""`duplicates` with `passages`. The oracle tries every run of lines against all that came before it."""

import itertools
import json
import pickle
import random
import re

import numpy as np
import pytest
import yaml
from helpers import prepared, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

import tokenloom as tl
from tokenloom.deduplication import joined_windows, line_hashes, line_windows, passages, places
from tokenloom.scanning import scan, stages
from tokenloom.tokenization.tokenizer_files import from_definition

LINES = ["a", "b", "ab", " a", "é b", "  ", "", "", "b a b a", "a\r", "日"]
FOOTER = "All rights reserved, and all wrongs reversed.\nWrite to us at the usual address.\nBye.\n"


def mixed_lines(seed, count=25):
    """Documents that take runs of lines from one another and from themselves, with or without a last line end."""
    rng, pool, texts = random.Random(seed), list(LINES), []
    for _ in range(count):
        first = len(pool)
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(pool))
            pool += pool[at : at + rng.randint(1, 6)] * rng.choice([1, 1, 3]) + rng.choices(LINES, k=rng.randrange(2))
        texts.append(("\n".join(pool[first:]) + rng.choice(["", "\n"])) or "a")
    return texts


def spans_in(found):
    table = found.table(["parent_document", "spans"]).to_pydict()
    return dict(zip(table["parent_document"], table["spans"], strict=True))


def found_texts(data, **options):
    spans = spans_in(tl.duplicates(data, passages=True, **options))
    texts = dict(zip(spans, tl.load(data).texts(list(spans)), strict=True))
    return {number: [texts[number][begin:end] for begin, end in each] for number, each in spans.items()}


def lines_of(text):
    return list(re.finditer("[^\n]*\n|[^\n]+", text))


def check_sound(texts, spans):
    """Spans are whole lines, ascend, and have their text before them; and cutting them leaves each line somewhere."""
    left = set()
    for number, text in enumerate(texts):
        done = 0
        for begin, end in spans.get(number, []):
            assert done <= begin < end
            assert "\n" in f"\n{text}"[begin : begin + 2] and "\n" in f"{text}\n"[end - 1 : end + 1]
            assert any(text[begin:end] in earlier for earlier in [*texts[:number], text[:begin]])
            done = end
        cut = {place for span in spans.get(number, []) for place in range(*span)}
        left |= {line[0].removesuffix("\n") for line in lines_of(text) if cut.isdisjoint(range(*line.span()))}
    assert left == {line[0].removesuffix("\n") for text in texts for line in lines_of(text)}


def repeated_characters(texts, token_starts, least):
    """Of each document, those of any run of lines that has `least` tokens, as has an equal run that ends before it."""
    seen, repeated = {}, {}
    for number, text in enumerate(texts):
        for first, last in itertools.combinations_with_replacement(lines_of(text), 2):
            begin, end = first.start(), last.end()
            if sum(begin <= start < end for start in token_starts[number]) >= least:
                source = seen.setdefault(text[begin:end].removesuffix("\n"), (number, end))
                if source <= (number, begin):
                    repeated.setdefault(number, set()).update(range(begin, end))
    return repeated


def covered(texts, places):
    """Less the line ends, since one that the source lacks is not cut."""
    kept = {number: {at for at in each if texts[number][at] != "\n"} for number, each in places.items()}
    return {number: each for number, each in kept.items() if each}


def characters_in(spans):
    return {number: {at for span in each for at in range(*span)} for number, each in spans.items()}


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr(scan, "UNIT_TOKENS", 5000)
    monkeypatch.setattr(stages, "PARTITION_BYTES", 2000)
    monkeypatch.setattr(line_hashes, "_PIECE_TOKENS", 61)
    monkeypatch.setattr(places, "_PIECE_TOKENS", 61)
    monkeypatch.setattr(line_windows, "_BLOCK_LINES", 17)
    monkeypatch.setattr(passages, "_BLOCK_ROWS", 50)
    monkeypatch.setattr(joined_windows, "_JOINED_BITS", 16 + 6)


@pytest.mark.parametrize("least", [1, 4, 12, 30])
def test_exactly_the_repeated_runs_of_lines_are_found(least, small_steps, tmp_path):
    texts = [text.removesuffix("\n") + "\n" for text in mixed_lines(least)]
    spans = spans_in(tl.duplicates(prepared(tmp_path / "data", texts), passages=True, min_tokens=least))
    starts = [[at for at, character in enumerate(text) for _ in character.encode()] for text in texts]
    check_sound(texts, spans)
    assert spans and characters_in(spans) == repeated_characters(texts, starts, least)


def tokenizer_with(merges, like_sentencepiece):
    """Its merges may put line ends anywhere in a token."""
    if like_sentencepiece:
        pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"ab▁\n"]
        merges = [tuple(side.replace(" ", "▁") for side in pair) for pair in merges]
    else:
        pieces = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
        merges = [tuple(side.replace(" ", "Ġ").replace("\n", "Ċ") for side in pair) for pair in merges]
    vocabulary = {piece: number for number, piece in enumerate([*pieces, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=like_sentencepiece))
    if like_sentencepiece:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return from_definition("merged", tokenizer.to_str(), {"bos_token": "<s>", "eos_token": "</s>"})


MERGES = [("\n", "\n"), (" ", "a"), ("\n", " "), ("b", "\n"), ("\n\n", "a"), ("b\n", "b"), ("a", "b"), (" ", "\n")]


@pytest.mark.parametrize("like_sentencepiece", [False, True])
@pytest.mark.parametrize("least", [1, 6])
def test_line_ends_anywhere_in_a_token(least, like_sentencepiece, small_steps, tmp_path):
    texts, tokenizer = mixed_lines(least, 40), tokenizer_with(MERGES, like_sentencepiece)
    data = tl.load(prepared(tmp_path / "data", texts, tokenizer=tokenizer))
    assert data.texts(range(len(texts))) == texts
    spans = spans_in(tl.duplicates(data, passages=True, min_tokens=least))
    check_sound(texts, spans)
    reference = Tokenizer.from_str(tokenizer.definition)
    starts = [[at for at, _ in reference.encode(text, add_special_tokens=False).offsets] for text in texts]
    found = covered(texts, characters_in(spans))
    # Two copies may be cut into tokens differently, so a run that is barely long enough may go either way.
    for number, surely in covered(texts, repeated_characters(texts, starts, 2 * least + 3)).items():
        assert surely <= found[number]
    possibly = repeated_characters(texts, starts, least - like_sentencepiece)
    assert all(each <= possibly[number] for number, each in found.items())


@settings(max_examples=10)
@given(st.lists(st.sampled_from(["ab\n", "c\n", "\n"]), min_size=1, max_size=5), st.integers(2, 12), st.integers(1, 12))
def test_of_periodic_text_the_opening_stays(tmp_path_factory, period, times, least):
    text = "".join(period) * times
    spans = spans_in(
        tl.duplicates(prepared(tmp_path_factory.mktemp("periodic") / "data", [text]), passages=True, min_tokens=least)
    )
    check_sound([text], spans)
    assert characters_in(spans) == repeated_characters([text], [range(len(text))], least)
    assert all(begin >= least for begin, _ in spans.get(0, []))


def test_one_line_over_and_over_makes_few_spans(tmp_path):
    assert found_texts(prepared(tmp_path / "data", ["\n" * 5000])) == {0: ["\n" * 50] * 99}


def test_lines_of_any_size_keep_their_places(tmp_path):
    texts = [f"{'x' * size}\n{FOOTER}" for size in (0, 253, 254, 255, 256, 70_000)]
    assert found_texts(prepared(tmp_path / "data", texts)) == {number: [FOOTER] for number in range(1, 6)}


def test_a_last_line_needs_no_line_end_and_none_is_made_up(tmp_path):
    bare = FOOTER.removesuffix("\n")
    assert found_texts(prepared(tmp_path / "a", [f"{FOOTER}One", f"Two\n{bare}"])) == {1: [bare]}
    assert found_texts(prepared(tmp_path / "b", [f"One\n{bare}", f"{FOOTER}Two", f"So {FOOTER}"])) == {1: [bare]}


def test_a_marker_is_no_text_even_if_it_is_a_line_end(tmp_path):
    data = prepared(tmp_path / "data", [f"One\n{FOOTER}", f"Two\n{FOOTER}", *["x" * 30, "y" * 30] * 2], eos="\n")
    assert found_texts(data) == {1: [FOOTER]}


def test_equal_hashes_are_not_trusted(tmp_path, monkeypatch):
    one, other = ("".join(letters[place.bit_count() % 2] for place in range(2048)) + "\n" for letters in ("ab", "ba"))
    data, compared = (
        prepared(tmp_path / "data", [f"{FOOTER}{one}{FOOTER.upper()}", f"{FOOTER}{other}{FOOTER.upper()}"]),
        [],
    )
    compare = joined_windows._compared
    monkeypatch.setattr(joined_windows, "_compared", lambda *given: compared.append(compare(*given)) or compared[-1])
    assert "".join(found_texts(data)[1]) == FOOTER + FOOTER.upper()
    assert not compared[0][0].all(), "these two lines have the same hash"


def test_spans_are_true_even_if_most_hashes_are_equal(tmp_path, monkeypatch):
    monkeypatch.setattr(line_hashes, "_BASE", np.uint64(1))
    monkeypatch.setattr(line_windows, "_BASE", 1)
    monkeypatch.setattr(line_windows, "_INVERSE", 1)
    texts = mixed_lines(0)
    spans = spans_in(tl.duplicates(prepared(tmp_path / "data", texts), passages=True, min_tokens=5))
    check_sound(texts, spans)
    assert spans


def test_spans_count_the_characters_that_stand_for_broken_ones(tmp_path):
    records = [{"ids": [*opening, 10, *FOOTER.encode()]} for opening in (b"fine", b"\x80\x80\xe6\x97", "日".encode())]
    tl.prepare(write_jsonl(tmp_path / "ids.jsonl", records), tmp_path / "data", tokenizer="bytes", ids_field="ids")
    assert found_texts(tmp_path / "data") == {1: [FOOTER], 2: [FOOTER]}


def test_a_document_that_is_listed_twice_is_no_copy_of_itself(tmp_path):
    data = prepared(tmp_path / "data", [f"{FOOTER}One\n{FOOTER}", f"Two\n{FOOTER}"])
    config = tmp_path / "twice.yaml"
    config.write_text(yaml.safe_dump({"type": "concatenated", "datasets": [{"type": "file", "path": "data"}] * 2}))
    once = spans_in(tl.duplicates(data, passages=True))
    assert once == {0: [[len(FOOTER) + 4, 2 * len(FOOTER) + 4]], 1: [[4, len(FOOTER) + 4]]}
    assert spans_in(tl.duplicates(config, passages=True)) == {number: once[number % 2] for number in range(4)}
    repeated = tl.select(data, repeat="2")
    originals = repeated.table()["parent_document"].to_pylist()
    assert spans_in(tl.duplicates(repeated, passages=True)) == {n: once[each] for n, each in enumerate(originals)}


def test_in_a_blend_the_copy_that_stays_is_not_an_excluded_one(tmp_path):
    first = prepared(tmp_path / "first", [f"Bad\n{FOOTER}", f"One\n{FOOTER}"])
    prepared(tmp_path / "second", [f"Two\n{FOOTER}"])
    tl.find(first, "Bad", out=tmp_path / "bad")
    blend = {"type": "blended", "datasets": [{"type": "file", "path": each} for each in ("first", "second")]}
    config = tmp_path / "blend.yaml"
    config.write_text(yaml.safe_dump(blend | {"weights": [1, 9]}))
    assert found_texts(config) == {1: [FOOTER], 2: [FOOTER]}
    config.write_text(yaml.safe_dump(blend | {"weights": [1, 9], "stages": [{"from_tokens": 64, "exclude": ["bad"]}]}))
    assert found_texts(config) == {2: [FOOTER]}


def test_only_what_takes_loss_is_searched(tmp_path, cli):
    pairs = [(FOOTER, "Yes."), (FOOTER, FOOTER), ("Why?\n", f"Because.\n{FOOTER}")]
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    data = prepared(tmp_path / "data", records, prompt_field="prompt", completion_field="completion")
    assert found_texts(data) == {2: [FOOTER]}
    assert "--mask found" in cli("duplicates", data, "--passages").out


def test_a_special_token_ends_a_passage(tmp_path):
    tokenizer, text = tokenizer_with([], False), f"{FOOTER}Über</s>{FOOTER.upper()}"
    data = prepared(tmp_path / "data", [text, text], tokenizer=tokenizer, parse_special_tokens=True)
    assert found_texts(data) == {1: [f"{FOOTER}Über", FOOTER.upper()]}


def test_each_part_of_a_joined_document_begins_a_line(tmp_path):
    records = [{"text": text, "group": group} for group in (1, 2) for text in (f"Part {group}", FOOTER)]
    data = prepared(tmp_path / "data", records, keep=["group"])
    assert found_texts(tl.select(data, group_by='"group"')) == {1: [FOOTER]}


def test_lines_are_not_hashed_again_for_a_greater_length(tmp_path, monkeypatch):
    data = prepared(tmp_path / "data", [FOOTER, f"One\n{FOOTER}", FOOTER[:60] + "\n", FOOTER[:60] + "\n"])
    tl.duplicates(data, out=tmp_path / "first", passages=True)
    monkeypatch.setattr(line_hashes.LineHasher, "__call__", None)
    assert found_texts(data, min_tokens=70, reuse=tmp_path / "first") == {1: [FOOTER]}


def test_kept_work_takes_few_bytes_for_a_line(tmp_path):
    data = prepared(tmp_path / "data", ["".join(f"{document} {line}\n" for line in range(2000)) for document in "abc"])
    tl.duplicates(data, out=tmp_path / "found", passages=True)
    assert 3 * 6000 < sum(each.stat().st_size for each in tmp_path.glob("found/work-*/*")) < 6 * 6000


@pytest.mark.parametrize("least", [10, 50])
def test_a_line_that_is_a_passage_by_itself_keeps_a_wide_hash(least, tmp_path, monkeypatch):
    """With 31 bits alone, one such line would hide the copies of another in any large corpus."""
    as_table, lines = line_hashes.lines_as_table, [letter * (least - 1) + "\n" for letter in "abb"]
    monkeypatch.setattr(line_hashes, "lines_as_table", lambda hashes, *rest: as_table(hashes & 0xFFFFFFFF, *rest))
    assert found_texts(prepared(tmp_path / "data", lines), min_tokens=least) == {2: lines[2:]}


def test_the_summary_lists_the_costliest_safely_and_its_command_cuts_them(small_steps, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hostile = "\x1b[2J[bold]" + "z" * 50 + "\n"
    texts = [f"{n}\n{hostile if n % 4 == 0 else FOOTER}" for n in range(24)]
    prepared(tmp_path / "data", texts)
    report = json.loads(cli("duplicates", "data", "--passages", "--json").out)
    listed = [(each["tokens"], each["copies"], each["text"], each["first"]["document"]) for each in report["passages"]]
    assert listed == [(17 * len(FOOTER), 17, FOOTER[:-1], 1), (5 * len(hostile), 5, hostile[:-1], 0)]
    assert (report["spans"], report["repeated_tokens"]) == (22, 17 * len(FOOTER) + 5 * len(hostile))
    out = cli("duplicates", "data", "--passages", "--out", "repeats").out
    assert "\x1b" not in out and "\\x1b[2J[bold]" in out
    command = out.splitlines()[-1].split()
    assert cli(*command[1:]).code == 0
    assert tl.load(command[-1]).texts(range(24)) == [*texts[:2], *(f"{n}\n" for n in range(2, 24))]


def test_nothing_to_find(tmp_path, cli):
    data = prepared(tmp_path / "data", ["One\n", FOOTER])
    for dataset in (data, tl.select(data, where="false")):
        found = tl.duplicates(dataset, passages=True)
        assert spans_in(found) == {} and found.report["passages"] == []
    assert "select" not in cli("duplicates", data, "--passages").out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"passages": True, "min_tokens": 0}, "min_tokens"),
        ({"min_tokens": 20}, "passages=True"),
        *(
            ({"passages": True, name: value}, name)
            for name, value in [("exact", True), ("best", "1"), ("on", "prompt")]
        ),
    ],
)
def test_options_that_do_not_go_together(options, message, tmp_path):
    with pytest.raises(tl.TokenloomError, match=message):
        tl.duplicates(prepared(tmp_path / "data", [FOOTER]), **options)


def test_data_without_passages_is_refused(tmp_path):
    words = Tokenizer(models.WordLevel({"a": 0, "[UNK]": 1}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    data = prepared(tmp_path / "words", ["a\na"], tokenizer=from_definition("words", words.to_str(), {}), eos=False)
    with pytest.raises(tl.TokenloomError, match="words keeps no line ends"):
        tl.duplicates(data, passages=True)
    pair = {"prompt": "a", "chosen": "b", "rejected": "c"}
    data = prepared(tmp_path / "pairs", [pair], prompt_field="prompt", chosen_field="chosen", rejected_field="rejected")
    with pytest.raises(tl.TokenloomError, match="preference pairs"):
        tl.duplicates(data, passages=True)


def test_the_spans_of_an_edited_dataset_are_of_its_text(tmp_path):
    data = prepared(tmp_path / "data", [f"Secret one\n{FOOTER}", f"Ünd Secret\n{FOOTER}Secret", f"{FOOTER}Secret"])
    tl.duplicates(data, out=tmp_path / "before", passages=True)
    edited = tl.select(data, replace=[(tl.find(data, "Secret"), "é")])
    repeats = tl.duplicates(edited, passages=True, reuse=tmp_path / "before")
    cut = tl.select(edited, cut=[repeats])
    assert cut.texts(range(cut.num_documents)) == [f"é one\n{FOOTER}", "Ünd é\né"]


def test_the_stages_can_be_sent_to_other_processes(tmp_path, monkeypatch):
    def run_a_copy(work, *rest):
        return run_unit(pickle.loads(pickle.dumps(work)), *rest)

    run_unit = scan._Work.__call__
    monkeypatch.setattr(scan._Work, "__call__", run_a_copy)
    assert found_texts(prepared(tmp_path / "data", [FOOTER, FOOTER])) == {1: [FOOTER]}
