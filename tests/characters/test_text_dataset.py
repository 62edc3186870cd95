"""`tl.TextDataset` and its flair adapter, against flair's recorded ids and a plain rewrite of its rules."""

import gzip
import json
import pickle
import re
import subprocess
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import tokenloom as tl
from tokenloom.characters import file_documents
from tokenloom.inputs import blocks
from tokenloom.inputs.options import ReadOptions
from tokenloom.integrations.flair import TextCorpus

FLAIR = Path(__file__).parents[1] / "data/flair"
EXPECTED = json.loads((FLAIR / "expected.json").read_text("utf-8"))
PLAIN = {"shuffle": False, "random_case_flip": False}
LINES = [f"Line {number} of Text" for number in range(300)]


class LiveDictionary:
    """As much of flair's `Dictionary` as is used. `make check-flair` tries the real one."""

    def __init__(self, *items):
        self.add_unk, self.item2idx = "<unk>" in items, {item.encode(): number for number, item in enumerate(items)}

    def add_item(self, item):
        self.item2idx.setdefault(item.encode(), len(self.item2idx))


def saved(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def read(path, epoch=0, **options):
    """The text that a dataset gives."""
    dataset = tl.TextDataset(path, tl.Vocabulary([]), expand_vocab=True, **options)
    dataset.set_epoch(epoch)
    return dataset.vocabulary.decode(dataset[0])


@pytest.fixture
def corpus(tmp_path):
    for name in ("train/a", "train/b", "train/c", "valid.txt", "test.txt"):
        saved(tmp_path / name, "".join(f"{line} {name}\n" for line in LINES))
    return tmp_path


@pytest.fixture
def ascii_vocabulary():
    return tl.Vocabulary(map(chr, range(128)))


@pytest.mark.parametrize("name", EXPECTED["cases"])
def test_ids_equal_those_that_flair_recorded(name):
    case = EXPECTED["cases"][name]
    dataset = tl.TextDataset(FLAIR / "text.txt", FLAIR / case["dictionary"], **case["arguments"])
    assert dataset[0].tolist() == case["ids"]
    assert dataset[0].dtype == np.uint8
    assert dataset.vocabulary.items == case.get("items_after", EXPECTED["dictionaries"][case["dictionary"]]["items"])


@given(
    text=st.text("aAbB <>\n\r\t\0\x1c\x85\xa0\u2028ßİﬁΣé猫🙂", max_size=80),
    delimiter=st.sampled_from(["\n", "\n\n", "aa", "aba", "<A>", "猫", " ", "\0"]),
    case=st.sampled_from([str, str.lower, str.upper]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    size=st.sampled_from([4, 17, 1000]),
)
@pytest.mark.parametrize("split_on_char", [True, False])
@pytest.mark.filterwarnings("ignore:.*became <unk>")
def test_any_text_in_blocks_of_any_size(tmp_path_factory, split_on_char, text, delimiter, case, flags, size):
    forward, expand_vocab, repeated = flags
    path = saved(tmp_path_factory.mktemp("any") / "text", (text + delimiter) * 2 * repeated + text)
    documents = [case(each) + delimiter for each in path.read_text("utf-8").split(delimiter) if each]
    units = [unit for each in documents for unit in (each if split_on_char else each.split())]
    items = list(dict.fromkeys(["<unk>", "a", "猫", "\n", *(units if expand_vocab else [])]))
    vocabulary, rates = (
        tl.Vocabulary(items[:4]),
        {"lower_rate": int(case is str.lower), "upper_rate": int(case is str.upper)},
    )
    dataset = tl.TextDataset(path, vocabulary, expand_vocab, forward, split_on_char, True, delimiter, False, **rates)
    dataset._options = ReadOptions(block_bytes=size, allow="wrong-vocabulary")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_documents, "_RUN_BYTES", size)
        patch.setattr("tokenloom.tokenization.vocabulary.lookup._STEP_BYTES", size)
        ids = dataset[0].tolist()
    assert (ids if forward else ids[::-1]) == [items.index(unit) if unit in items else 0 for unit in units]
    assert vocabulary.items == items
    assert vocabulary.unknowns == Counter(unit for unit in units if unit not in items)


@pytest.mark.parametrize("size,dtype", [(256, np.uint8), (257, np.uint16), (65536, np.uint16), (65537, np.uint32)])
@pytest.mark.parametrize("split_on_char", [True, False])
def test_growing_never_wraps(tmp_path, size, dtype, split_on_char):
    path = saved(
        tmp_path / "text", ("" if split_on_char else " ").join(chr(0x10000 + n) for n in range(size - split_on_char))
    )
    ids = tl.TextDataset(path, tl.Vocabulary([]), True, split_on_char=split_on_char, **PLAIN)[0]
    assert ids.dtype == dtype
    assert ids.tolist() == list(range(size))
    assert ids.flags.writeable and ids.flags.c_contiguous


def test_flips_that_change_the_length_lose_nothing_and_spare_the_delimiter(tmp_path):
    path, options = (
        saved(tmp_path / "text", "Straße ﬁn<Doc>İ ΟΔΟΣ<Doc>"),
        {"document_delimiter": "<Doc>", "shuffle": False},
    )
    assert read(path, lower_rate=0, upper_rate=1, **options) == "STRASSE FIN<Doc>İ ΟΔΟΣ<Doc>"
    assert read(path, lower_rate=1, upper_rate=0, **options) == "straße ﬁn<Doc>i\u0307 οδος<Doc>"


def test_flip_rates_and_an_even_shuffle_of_whole_documents(tmp_path):
    path = saved(tmp_path / "text", "".join(f"Ab{number}\n" for number in range(50_000)))
    lines = read(path).splitlines()
    cases, numbers = Counter(line[:2] for line in lines), np.array([int(line[2:]) for line in lines])
    assert 420 < cases["ab"] < 580 and 420 < cases["AB"] < 580
    assert sorted(numbers) == list(range(50_000))
    assert abs(np.corrcoef(numbers, np.arange(50_000))[0, 1]) < 0.02
    assert abs(np.corrcoef(numbers[1:], numbers[:-1])[0, 1]) < 0.02
    assert sorted(read(path, shuffle=False).splitlines()) == sorted(lines)
    assert read(path, forward=False) == read(path)[::-1]


def test_seeded_results_never_change(tmp_path):
    path, rates = saved(tmp_path / "text", "Aa\nBb\nCc\nDd\nEe\nFf\nGg\nHh\n"), {"lower_rate": 0.25, "upper_rate": 0.25}
    results = [read(path, epoch, seed=seed, **rates).replace("\n", "") for seed, epoch in [(0, 0), (0, 1), (7, 0)]]
    assert results == ["HHEeffGGAAbbCcDd", "EeBbddffAaGgCcHh", "GGEeBbAaHHddFfCC"]


def test_every_form_of_a_file_gives_the_same_shuffle(tmp_path):
    text = "\n".join(LINES)
    forms = [
        saved(tmp_path / "windows.TXT", "\ufeff" + text.replace("\n", "\r\n\r\n")),
        saved(tmp_path / "wide.txt", text.encode("utf-16")),
        saved(tmp_path / "split_1.gz", gzip.compress(text.encode())),
        write_jsonl(tmp_path / "records.jsonl", ["", *LINES]),
    ]
    assert {read(path) for path in forms} == {read(saved(tmp_path / "plain", text))}


def test_a_record_is_one_document(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"body": f"{n}\n\n{n}"} for n in range(50)])
    documents = read(path, text_field="body", document_delimiter="|").split("|")
    assert sorted(documents) == sorted(["", *(f"{n}\n\n{n}" for n in range(50))])


def test_a_folder_gives_its_files_in_order(tmp_path, ascii_vocabulary):
    for name, text in {"b": "two", "a": "one", "c": "", ".hidden": "no"}.items():
        saved(tmp_path / name, text)
    with pytest.warns(tl.TokenloomWarning, match="hidden"):
        dataset = tl.TextDataset(tmp_path, ascii_vocabulary, **PLAIN)
    assert [bytes(ids) for ids in dataset] == [b"one\n", b"two\n", b""]


@pytest.mark.parametrize("delimiter", ["\n", "\n\n", "|"])
@pytest.mark.parametrize("split_on_char,named", [(True, "character 'é' (U+00E9)"), (False, "word 'é'")])
def test_without_unk_the_first_unknown_is_named(tmp_path, delimiter, split_on_char, named):
    path = saved(tmp_path / "text", "a\n\na | a\n" * 200_000 + "a\na é a\n" + "ü \n\n| " * 1000)
    vocabulary, options = tl.Vocabulary("a |\n"), {"split_on_char": split_on_char, "document_delimiter": delimiter}
    with pytest.raises(tl.TokenloomError, match=re.escape(f"{path}, line 600002: the {named}")):
        tl.TextDataset(path, vocabulary, random_case_flip=False, **options)[0]


def test_an_unknown_names_its_record_and_the_flip_that_made_it(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a", "", "a\na\nb"])
    with pytest.raises(tl.TokenloomError, match=r"line 3: the character 'B'.*random_case_flip"):
        tl.TextDataset(path, tl.Vocabulary("abA\n"), lower_rate=0, upper_rate=1)[0]


def test_damaged_files_are_named(tmp_path, monkeypatch):
    latin = saved(tmp_path / "latin", b"one\n\ncaf\xe9")
    with pytest.raises(tl.TokenloomError, match="latin, line 3: the text is not valid UTF-8"):
        read(latin)
    assert read(latin, encoding="latin-1", **PLAIN) == "one\ncafé\n"
    with pytest.raises(tl.TokenloomError, match="cut off"):
        read(saved(tmp_path / "cut.gz", gzip.compress("\n".join(LINES).encode())[:-20]))
    monkeypatch.setattr(blocks, "MAX_RECORD_BYTES", 100)
    with pytest.raises(tl.TokenloomError, match="line 2: the record is over the limit"):
        read(saved(tmp_path / "long", "a\n" + "b" * (3 << 20)))


@pytest.mark.parametrize(
    "wrong",
    [{"document_delimiter": ""}, {"seed": 0.5}, {"lower_rate": -0.1}, {"upper_rate": 1}, {"upper_rate": float("nan")}],
)
def test_wrong_arguments_are_named(wrong):
    with pytest.raises(tl.TokenloomError, match=next(iter(wrong))):
        tl.TextDataset(FLAIR / "text.txt", tl.Vocabulary(), **wrong)


def test_a_live_dictionary_grows_and_is_followed(tmp_path):
    path, live = saved(tmp_path / "text", "abc"), LiveDictionary("<unk>", "b")
    fixed = tl.TextDataset(path, live, **PLAIN)
    assert fixed[0].tolist() == [0, 1, 0, 0]
    assert tl.TextDataset(path, live, expand_vocab=True, **PLAIN)[0].tolist() == [2, 1, 3, 4]
    assert list(live.item2idx) == [b"<unk>", b"b", b"a", b"c", b"\n"]
    assert fixed[0].tolist() == [2, 1, 3, 4]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_set_epoch_reaches_persistent_workers(corpus, ascii_vocabulary, start):
    dataset, seen = tl.TextDataset(corpus / "train", ascii_vocabulary), set()
    loader = DataLoader(dataset, None, num_workers=1, persistent_workers=True, multiprocessing_context=start)
    for epoch in range(2):
        dataset.set_epoch(epoch)
        texts = [bytes(ids.numpy()).decode() for ids in loader]
        assert texts == [read(file, epoch) for file in dataset.files]
        seen |= {tuple(re.findall(r"\d+", text)) for text in texts}
    assert len(seen) == 6


def test_a_pickled_dataset_keeps_an_epoch_of_its_own(corpus, ascii_vocabulary):
    dataset = tl.TextDataset(corpus / "valid.txt", ascii_vocabulary)
    dataset.set_epoch(3)
    copy = pickle.loads(pickle.dumps(dataset))
    dataset.set_epoch(4)
    assert bytes(copy[0]).decode() == read(corpus / "valid.txt", 3)


def test_growing_in_a_worker_is_refused(corpus):
    loader = DataLoader(tl.TextDataset(corpus / "train", tl.Vocabulary(), expand_vocab=True), num_workers=1)
    with pytest.raises(tl.TokenloomError, match="num_workers=0"):
        list(loader)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_flair_corpus_counts_epochs_across_workers(corpus, ascii_vocabulary, workers):
    train = TextCorpus(corpus, ascii_vocabulary, seed=5).train
    for epoch in (0, 1, 2, 9, 10):
        if epoch == 9:
            train.set_epoch(9)
        batches = list(DataLoader(train, shuffle=epoch > 0, num_workers=workers))  # as flair's trainer does
        assert {batch.dtype for batch in batches} == {torch.int64}
        texts = {ascii_vocabulary.decode(batch.flatten()) for batch in batches}
        assert texts == {read(file, epoch, seed=5) for file in train.files}


def test_evaluation_text_is_flipped_only_if_asked(corpus, ascii_vocabulary):
    rates = {"lower_rate": 0, "upper_rate": 1}
    backward = TextCorpus(corpus, ascii_vocabulary, False, **rates)
    assert ascii_vocabulary.decode(backward.valid) == (corpus / "valid.txt").read_text()[::-1]
    assert ascii_vocabulary.decode(backward.test) == (corpus / "test.txt").read_text()[::-1]
    flipped = TextCorpus(corpus, ascii_vocabulary, flip_evaluation=True, **rates)
    assert ascii_vocabulary.decode(flipped.valid) == (corpus / "valid.txt").read_text().upper()


def test_reading_loads_neither_torch_nor_pandas(corpus):
    code = "import sys, tokenloom as tl; tl.TextDataset(sys.argv[1], tl.vocab(sys.argv[1]))[0]; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code, corpus / "train"], capture_output=True, text=True, check=True
    ).stdout
    assert {"pyarrow", "torch", "pandas"} & set(loaded.split()) == {"pyarrow"}


def test_a_text_can_be_read_whole(tmp_path, cli):
    text = "First Citizen:\nSpeak.\n\n\nAll:\n \nNo end"
    path = saved(tmp_path / "play.txt", text)
    vocabulary = tl.vocab(path, document_delimiter=None)
    assert vocabulary.counts == Counter(text)
    dataset = tl.TextDataset(path, vocabulary, document_delimiter=None, upper_rate=0.99)
    assert vocabulary.decode(dataset[0]) == text
    assert json.loads(cli("vocab", path, "--whole", "--json").out)["total"] == len(text)


@pytest.mark.parametrize("of_characters", [True, False])
def test_a_vocabulary_of_the_other_kind_is_refused(tmp_path, of_characters):
    path = saved(tmp_path / "a.txt", "the cat sat on a mat\n" * 3)
    vocabulary = tl.vocab(path, split_on_char=of_characters)
    with pytest.raises(tl.TokenloomError, match=rf"a.txt: \d+% .* <unk>.* pass `split_on_char={of_characters}`"):
        tl.TextDataset(path, vocabulary, split_on_char=not of_characters, **PLAIN)[0]
    with warnings.catch_warnings(action="error"):
        assert 0 not in tl.TextDataset(path, vocabulary, split_on_char=of_characters, **PLAIN)[0]
    with pytest.warns(tl.TokenloomWarning, match="Build the vocabulary from this text"):
        tl.TextDataset(saved(path, "the cat sat где же\n" * 3), vocabulary, split_on_char=of_characters, **PLAIN)[0]
    with pytest.raises(tl.TokenloomError, match='`allow="wrong-vocabulary"`'):
        tl.TextDataset(saved(path, "где же ты был весь день"), vocabulary, split_on_char=of_characters)[0]
    assert 0 in tl.TextDataset(path, vocabulary, split_on_char=of_characters, allow="wrong-vocabulary")[0]
