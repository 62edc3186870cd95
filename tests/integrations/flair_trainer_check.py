"""Against the real flair, which has a venv of its own: `make check-flair`."""

import argparse
import inspect
import json
from pathlib import Path

import pytest
import torch
from flair.data import Dictionary
from flair.models import LanguageModel
from flair.trainers import language_model_trainer as theirs

import tokenloom as tl
from tokenloom.integrations import flair as ours

HARD_TEXT = Path(__file__).parents[1] / "data/hard_text.jsonl"


@pytest.fixture
def folder(tmp_path):
    """Real text that every Python has."""
    lines = [line.strip() + "\n" for line in inspect.getsource(argparse).splitlines()]
    (tmp_path / "train").mkdir()
    for number, name in enumerate(["train/split_1", "train/split_2", "valid.txt", "test.txt"]):
        (tmp_path / name).write_text("".join(lines[number::8]), "utf-8")
    return tmp_path


def dictionary_of(path, folder, **options):
    tl.vocab(path, folder / "dictionary.pkl", **options)
    return Dictionary.load_from_file(folder / "dictionary.pkl")


@pytest.mark.parametrize("name", ["TextDataset", "TextCorpus"])
def test_arguments_are_the_same(name):
    mine, wanted = (
        [(each.name, each.default) for each in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (ours, theirs)
    )
    assert mine[: len(wanted)] == wanted


@pytest.mark.parametrize("expand_vocab", [False, True])
@pytest.mark.parametrize("forward", [False, True])
@pytest.mark.parametrize("split_on_char", [False, True])
@pytest.mark.parametrize("delimiter", ["\n", " the "])
def test_ids_are_the_same(tmp_path, expand_vocab, forward, split_on_char, delimiter):
    path, texts = tmp_path / "hard.txt", [json.loads(line)["text"] for line in HARD_TEXT.read_bytes().splitlines()]
    path.write_text("\n".join(["", *texts]), "utf-8")
    results = []
    for module, options in [(ours, {"allow": "wrong-vocabulary"}), (theirs, {})]:  # most of its words are rare
        dictionary = dictionary_of(path, tmp_path, min_count=3, split_on_char=split_on_char)
        arguments = path, dictionary, expand_vocab, forward, split_on_char, False, delimiter, False
        ids = module.TextDataset(*arguments, **options)[0]
        results.append((ids.dtype, ids.tolist(), dictionary))
    assert results[0] == results[1]


@pytest.mark.parametrize("forward", [True, False])
def test_the_trainer_learns_and_sees_each_epoch_anew(folder, forward):
    torch.manual_seed(0)
    dictionary, seen = dictionary_of(folder / "train", folder), []

    class Trainer(theirs.LanguageModelTrainer):
        def _batchify(self, data, batch_size):
            seen.append(tuple(data.tolist()))
            return super()._batchify(data, batch_size)

    model = LanguageModel(dictionary, forward, hidden_size=32, nlayers=1, embedding_size=16)
    trainer = Trainer(model, ours.TextCorpus(folder, dictionary, forward, character_level=True))
    validation = theirs.LanguageModelTrainer._batchify(trainer.corpus.valid, 20)
    before = trainer.evaluate(validation, 20, 20)
    trainer.train(folder / "model", sequence_length=20, mini_batch_size=20, learning_rate=5, max_epochs=3)
    assert trainer.evaluate(validation, 20, 20) < before - 1
    assert (folder / "model/best-lm.pt").exists()

    dataset = tl.TextDataset(folder / "train", dictionary, forward=forward)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert set(seen[1 + 2 * epoch : 3 + 2 * epoch]) == {tuple(ids.tolist()) for ids in dataset}
    assert len(set(seen)) == 8  # validation, two files three times, test
