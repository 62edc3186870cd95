"""`find`, against `phrase in decoded text` and against a loader that is really run."""

import json
import random
import re

import numpy as np
import pytest
from families import BERT, GPT2, HARD_TEXT, INTEROP, PROSE, T5, tokenizer_of
from helpers import documents_of, mostly_slow, prepared
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.corpus import read_runs
from tokenloom.documents import Documents
from tokenloom.finding import phrases, search
from tokenloom.scanning import stored_tokens, text_batches
from tokenloom.tokenization.base import ByteTokenizer
from tokenloom.tokenization.text_map import TextMap
from tokenloom.tokenization.token_bytes import Decoding, TokenBytes

TEXTS = [*(text[:400] for text in HARD_TEXT if text.strip()), *PROSE.split("\n\n")[:30]]


def rows_of(found):
    return found.table().to_pylist()


def numbers_of(found):
    return [row["parent_document"] for row in rows_of(found)]


def occurrences(phrase, text):
    return sum(text.startswith(phrase, at) for at in range(len(text)))


@pytest.mark.filterwarnings("ignore:.*quote a special token")
@pytest.mark.parametrize("name", [GPT2, "llama2", T5, BERT])
def test_it_finds_exactly_the_documents_whose_decoded_text_holds_a_phrase(name, tmp_path):
    markers = {"eos_token": "[SEP]"} if name == BERT else {}
    data = tl.load(prepared(tmp_path / "data", TEXTS, tokenizer=tokenizer_of(name), **markers))
    has_bos = len({ids[0] for ids in documents_of(data)}) == 1
    texts, rng = [data.decode(ids[has_bos:-1]) for ids in documents_of(data)], random.Random(0)

    def is_as_stored(piece):
        return phrases.as_stored(piece, tokenizer_of(name)) == piece or name in (GPT2, "llama2")

    pieces = [
        text[at : at + rng.choice([1, 2, 5, 12, 70])] for text in texts if text for at in [rng.randrange(len(text))]
    ]
    # Spaces that decoding drops, and text that runs on into the next document.
    pieces += [" " + text[:6] for text in texts[::4]] + [texts[n][-3:] + texts[n + 1][:3] for n in range(9)]
    pieces = [piece for piece in dict.fromkeys(pieces) if "\ufffd" not in piece and is_as_stored(piece)]
    counted = {each["phrase"]: each["documents"] for each in tl.find(data, pieces).report["phrases"]}
    assert counted == {piece: sum(piece in text for text in texts) for piece in pieces}
    assert 0 in counted.values() and max(counted.values()) > 20
    for wanted in (pieces[3:4], pieces[10:14], ["\ufffd", "license"]):
        assert numbers_of(tl.find(data, wanted)) == [n for n, text in enumerate(texts) if any(map(text.count, wanted))]


def spans_of(matches):
    """Merged, as the column has them."""
    merged = []
    for begin, end in sorted(matches):
        if merged and begin < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], end)
        else:
            merged.append([begin, end])
    return merged


@pytest.mark.filterwarnings("ignore:.*quote a special token")
@pytest.mark.parametrize("name", [GPT2, "llama2", BERT])
def test_spans_are_those_of_pythons_re_on_the_texts(name, tmp_path, monkeypatch):
    markers = {"eos_token": "[SEP]"} if name == BERT else {}
    sources = [*TEXTS[::3], "Écrivez à Zoé: zoe@exemple.fr, 中文😀😀😀 ÉCRIVEZ a.b@c.org aaaa " * 4]
    data = tl.load(prepared(tmp_path / "data", sources, tokenizer=tokenizer_of(name), **markers))
    texts = data.texts(range(data.num_documents))

    def check(dataset, texts, patterns, **arguments):
        matches = [[each.span(1) for pattern in patterns for each in re.finditer(pattern, text)] for text in texts]
        found = rows_of(tl.find(dataset, **arguments))
        expected = {number: (len(each), spans_of(each)) for number, each in enumerate(matches) if each}
        assert {row["parent_document"]: (row["matches"], row["spans"]) for row in found} == expected != {}

    patterns = [r"[a-z.]+ ?@ ?[a-z]+", r"^[^e]{3}", r"[^\x00-\x7f]+ ", r"(?s:e.{0,30}?t)"]
    check(data, texts, [f"({each})" for each in patterns], regex=patterns)
    check(data, texts, ["(?i)(the|l[a-z]+se)"], regex="THE|L[A-Z]+SE", ignore_case=True)
    for dataset, own in ((data, texts), (data.select([len(texts) - 1]), texts[-1:])):
        check(dataset, own, ["(?=(aa))", "(?=(e))", "(?=(文))"], phrases=["aa", "e", "文"])
        check(dataset, own, ["(?i)([eé]crivez)", r"(?i)(\.)"], phrases=["écRIvez", "."], ignore_case=True)
        monkeypatch.setattr(text_batches, "EXCERPT_TOKENS", 7)  # a document that is a batch alone is divided


def test_ids_have_spans_where_they_have_text_and_a_pattern_has_a_limit(tmp_path, monkeypatch):
    data = prepared(tmp_path / "data", ["naïve café, café"], tokenizer=GPT2, bos=True)
    cafe = documents_of(tl.load(data))[0][-2]
    for size in (100, 2):
        monkeypatch.setattr(text_batches, "EXCERPT_TOKENS", size)
        found = tl.find(data, ids=[[cafe], [cafe, 50256], [50256]])
        assert [(row["matches"], row["spans"]) for row in rows_of(found)] == [(5, [[5, 10], [11, 16]])]
        assert [found.report["examples"][0][part] for part in ("before", "match", "after")] == [
            "naïve",
            " café",
            ", café",
        ]
    monkeypatch.setattr(search, "LONGEST_FOR_REGEX", 3)
    with pytest.raises(tl.TokenloomError, match=r"Document 0 \(.*line 1\) has .* at most 3"):
        tl.find(data, regex="a")


class _Made(ByteTokenizer):
    def __init__(self, tokens):
        super().__init__("made", "")
        self.token_bytes = TokenBytes.of(dict(enumerate(tokens)), len(tokens), Decoding.JOINED)


@given(st.data())
def test_every_match_is_found_however_the_text_is_cut(draws):
    vocabulary = draws.draw(st.lists(st.text("ab", max_size=4), min_size=1, max_size=8))
    ids = st.lists(st.integers(0, len(vocabulary) - 1), max_size=12)
    lists = draws.draw(st.lists(ids, min_size=1, max_size=4))
    wanted = dict(enumerate(draws.draw(st.lists(st.text("ab", min_size=1, max_size=6), min_size=1, max_size=3))))
    expected = []
    for row, document in enumerate(lists):
        owners = [place for place, each in enumerate(document) for _ in vocabulary[each]]
        text = "".join(vocabulary[each] for each in document)
        for number, phrase in wanted.items():
            starts = [at for at in range(len(text)) if text.startswith(phrase, at)]
            expected += [(number, row, owners[at], owners[at + len(phrase) - 1] + 1) for at in starts]
    documents, tokenizer = Documents.from_lists(lists), _Made([each.encode() for each in vocabulary])
    text = TextMap(tokenizer, documents)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(phrases, "_STEPS_PER_TOKEN", draws.draw(st.sampled_from([0, 99])))
        found = [
            (number, row, *tokens)
            for number, spans in phrases.Phrases(wanted, tokenizer, documents.tokens[:5]).matches(text)
            for row in range(len(lists))
            for tokens in text.bytes_to_tokens(spans)[row]
        ]
    assert sorted(found) == sorted(expected)


@given(st.text("ab", min_size=1, max_size=7), st.text("ab", max_size=40))
def test_overlapping_occurrences(phrase, text):
    expected = [at for at in range(len(text)) if text.startswith(phrase, at)]
    assert phrases._occurrences(phrase.encode(), text.encode()).tolist() == expected


def test_a_phrase_that_is_everywhere_is_not_walked_from_each_place(tmp_path, monkeypatch):
    monkeypatch.delattr(phrases.Anchors, "_walk")
    texts, phrase = ["0 " * 3000 + "1 " + "0 " * 300, "0 " * 199, "0 " * 200], "0 " * 200
    found = rows_of(tl.find(prepared(tmp_path / "data", texts, tokenizer=GPT2), phrase))
    assert [row["matches"] for row in found] == [occurrences(phrase, texts[0]), 1]


def test_a_phrase_is_changed_as_the_tokenizer_changed_the_text(tmp_path):
    texts = ["The Harbour Café opens at six, and doesn't take cards.", "Another cat 😀"]
    data = prepared(tmp_path / "data", texts, tokenizer=tokenizer_of(BERT), eos_token="[SEP]")
    wanted = {"Harbour Café": 1, "doesn't  take": 1, "cards.": 1, "at": 2, " at ": 1, "🐈": 0}
    assert {each["phrase"]: each["documents"] for each in tl.find(data, list(wanted)).report["phrases"]} == wanted


@pytest.mark.filterwarnings("ignore:.*quote a special token")
def test_markers_are_not_text(tmp_path):
    data = prepared(tmp_path / "data", ["The end.", "It ends with <|endoftext|>"], tokenizer=GPT2, bos=True)
    for wanted in (["<|endoftext|>", ".<", ">The"], ["endoftext", "\ufffd"]):
        assert [(row["parent_document"], row["matches"]) for row in rows_of(tl.find(data, wanted))] == [(1, 1)]
    assert numbers_of(tl.find(data, ids=[50256])) == [0, 1]


def test_the_evidence_places_the_first_match_and_counts_all(tmp_path):
    data = prepared(tmp_path / "data", ["no", "a cat, a dog, a cat", "dog"])
    found = tl.find(data, ["cat", "dog"], ids=list(b"no"))
    evidence = [[row[key] for key in ("source_row", "phrase", "matches", "begin", "end")] for row in rows_of(found)]
    assert evidence == [[1, "110,111", 1, 0, 2], [2, "cat", 3, 2, 5], [3, "dog", 1, 0, 3]]
    assert [(each["documents"], each["matches"]) for each in found.report["phrases"]] == [(1, 2), (2, 2), (1, 1)]
    assert {"phrase", "matches"} < set(tl.find(data, "bird").table().column_names)
    assert numbers_of(tl.find(data, ids=[256, ord("a")])) == numbers_of(tl.find(data, ids=[70_000])) == []


def test_a_shard_without_an_index_is_searched_in_pieces(tmp_path, monkeypatch):
    for module, name in ((phrases, "BATCH_TOKENS"), (stored_tokens, "BATCH_TOKENS"), (read_runs, "_MAPPED_TOKENS")):
        monkeypatch.setattr(module, name, 1000)
    monkeypatch.setattr(text_batches, "EXCERPT_TOKENS", 1000)
    np.frombuffer(PROSE.encode(), np.uint8).astype(np.uint16).tofile(tmp_path / "train.bin")
    for wanted in ({"phrases": " the ", "tokenizer": "bytes"}, {"ids": list(b" the ")}):
        (row,) = rows_of(tl.find(tmp_path / "train.bin", dtype="uint16", **wanted))
        assert (row["matches"], row["begin"]) == (occurrences(" the ", PROSE), PROSE.index(" the "))
    with pytest.raises(tl.TokenloomError, match="`tokenizer`"):
        tl.find(tmp_path / "train.bin", "the", dtype="uint16")
    np.array([5, 300], np.uint16).tofile(tmp_path / "train.bin")
    with pytest.raises(tl.TokenloomError, match=r"holds the id 300, .* only 257 ids"):
        tl.find(tmp_path / "train.bin", "the", dtype="uint16", tokenizer="bytes")


@pytest.mark.parametrize("path", sorted(INTEROP.glob("*/*.idx")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_other_tools_shards(path):
    documents = documents_of(tl.load(path))
    ids = max(documents, key=len)[1:3]
    expected = [n for n, each in enumerate(documents) if any(each[at : at + 2] == ids for at in range(len(each)))]
    assert numbers_of(tl.find(path, ids=ids)) == expected


@pytest.fixture
def blend(tmp_path):
    rng = random.Random(1)
    texts = ["".join(rng.choices("abc ", k=rng.randrange(5, 90))) for _ in range(60)]
    texts[7], texts[41] = texts[7] + "X" + "c" * 70, "Y" + "b" * 80 + "Y"
    sources = [prepared(tmp_path / name, part) for name, part in (("web", texts[:30]), ("code", texts[30:]))]
    config = {"type": "blended", "datasets": [{"type": "file", "path": str(each)} for each in sources]}
    (tmp_path / "mix.yaml").write_text(json.dumps(config | {"weights": [3, 1]}))
    return tmp_path / "mix.yaml"


@pytest.mark.parametrize("order", mostly_slow([{}, {"packing": "best_fit"}, {"shuffle": "documents"}]))
def test_the_steps_are_those_at_which_a_loader_gives_the_text(blend, order):
    samples = tl.load(blend).samples(16, seed=3, num_samples=800, **order)
    loader, seen = tl.Loader(samples, global_batch_size=4), {"X": [], "Y": []}
    for step, batch in enumerate(loader):
        for letter, steps in seen.items():
            if (batch.input_ids == ord(letter)).any() or (batch.targets == ord(letter)).any():
                steps.append(step)
        if step == 99:
            state = loader.state_dict()
    by_state = rows_of(tl.find(blend, ["X", "Y"], state=state))
    by_sizes = rows_of(tl.find(blend, ["X", "Y"], seq_len=16, seed=3, global_batch_size=4, tokens=800 * 16, **order))
    assert [row["match_steps"] for row in by_state] == [row["match_steps"] for row in by_sizes] == list(seen.values())
    for row in by_state:
        holding = [i // 4 for i in range(800) if row["parent_document"] in (each.index for each in samples.locate(i))]
        assert row["steps"] == sorted(set(holding)) != row["match_steps"]
        assert row["steps_passed"] == [step for step in row["steps"] if step < 100] != []


def test_the_command_shows_hits_with_their_places_and_steps(blend, cli, tmp_path):
    loader = tl.Loader(tl.load(blend).samples(16, num_samples=800), global_batch_size=4)
    loader.skip(100)
    (tmp_path / "loader.json").write_text(json.dumps(loader.state_dict()))
    shown = cli("find", blend, "X", "--state", tmp_path / "loader.json", "--out", tmp_path / "hits").out
    assert "1 of 60 documents hold the phrase" in shown and "web.jsonl, line 8" in shown and "⟦X⟧ccc" in shown
    assert "(passed)" in shown and "(to come)" in shown
    assert json.loads(cli("find", blend, "--ids", "89", "--json").out)["phrases"][0]["matches"] == 2


def test_text_stays_text_in_the_terminal(tmp_path, cli):
    shown = cli("find", prepared(tmp_path / "my data", ["[red]a\x1b[2Jb"]), "a\x1b").out
    assert "\x1b" not in shown and "[red]⟦a\\x1b⟧[2Jb" in shown and f"'{tmp_path}/my data'" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "nothing to look for"),
        ([""], "is empty"),
        (["\udcff"], "not valid text"),
        (["--regex", "\udcff"], "not valid text"),
        (["--regex", "a(?=b)"], "no lookahead"),
        (["--regex", "(?<!b)a"], "or lookbehind"),
        (["--regex", r"(a)\1"], "no backreferences"),
        (["--regex", "(?P<x>a)(?P=x)"], "no backreferences"),
        (["--regex", "a++"], "no possessive"),
        (["--regex", "a{2000}"], "at most 1,000"),
        (["--regex", r"\u20ac"], r"\x{20AC}"),
        (["--regex", "f(x", "--ignore-case"], "cannot use f(x (missing ): f(x)"),
        (["--regex", "a*"], "matches an empty text"),
        (["--ids", "1,x"], "like 464,3290"),
        (["a", "--global-batch-size", "4"], "--seq-len"),
        (["a", "--part", "0/2"], "Pass --out"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path, cli):
    outcome = cli("find", prepared(tmp_path / "data", ["a"]), *arguments)
    assert outcome.code == 1 and message in outcome.err


def test_the_stage_that_is_printed_goes_on_from_the_state(tmp_path, cli):
    data = prepared(tmp_path / "data", [f"text number {n}." for n in range(60)])
    loader = tl.Loader(tl.load(data).samples(16), 2)
    next(iter(loader))
    (tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    printed = cli("find", data, "number 7.", "--state", tmp_path / "state.json", "--out", tmp_path / "found").out
    (tmp_path / "run.yaml").write_text(f"type: file\npath: data\nstages:\n{printed.splitlines()[-1]}\n")
    steered = tl.Loader(tl.load(tmp_path / "run.yaml").samples(16), 2)
    steered.load_state_dict(loader.state_dict())
    sevens = [sum(int((batch.input_ids == ord("7")).sum()) for batch in each) for each in (loader, steered)]
    assert sevens[1] == sevens[0] - 1
    assert "--shuffle-documents" in cli("find", data, "text", "--seq-len", 8, "--shuffle", "documents").err
