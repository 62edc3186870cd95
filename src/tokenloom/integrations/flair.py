"""A corpus for flair's `LanguageModelTrainer`: import `TextCorpus` from here, and change nothing else."""

import logging
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.characters import text_dataset
from tokenloom.errors import import_extra

__all__ = ["TextCorpus", "TextDataset"]

_torch = import_extra("torch", "torch")
_log = logging.getLogger("flair")


class TextDataset(text_dataset.TextDataset):
    """`tl.TextDataset` with int64 tensors for items, which counts epochs itself as flair's trainer never tells it.

    The trainer reads each file once an epoch, so every read of a file, in any worker, moves that file on an epoch.
    After resuming from a checkpoint, call `set_epoch(trainer.epoch)`.
    """

    def __getitem__(self, index: int = 0) -> Any:
        before = self.vocabulary.unknowns.total()
        ids = super().__getitem__(index)
        self._epochs.advance(index)
        # A worker's counts die with it, so they go to the trainer's log.
        _log.info("read %r: %d ids, %d unknown", self.files[index], len(ids), self.vocabulary.unknowns.total() - before)
        return _torch.from_numpy(ids.astype(np.int64))


class TextCorpus:
    """A folder that holds `train/`, `valid.txt` and `test.txt`. The arguments up to `document_delimiter` are flair's.

    Args:
        path: the folder.
        dictionary: a `Vocabulary`, its path, or a live flair `Dictionary`.
        forward: False reverses the text.
        document_delimiter: what ends a document. None reads each text whole.
        character_level: False gives words.
        random_case_flip: lower or raise some documents of the training text.
        flip_evaluation: do that to the validation and test text.
        options: the keywords of `tl.TextDataset` that flair lacks, such as `seed`.
    """

    def __init__(
        self,
        path: storage.PathLike,
        dictionary: Any,
        forward: bool = True,
        character_level: bool = True,
        random_case_flip: bool = True,
        document_delimiter: str = "\n",
        *,
        flip_evaluation: bool = False,
        **options: Any,
    ) -> None:
        self.forward, self.split_on_char = forward, character_level
        self.random_case_flip, self.document_delimiter = random_case_flip, document_delimiter

        def dataset(name: str, dictionary: Any, flip: bool, shuffle: bool) -> TextDataset:
            file = storage.join(storage.absolute(path), name)
            return TextDataset(
                file, dictionary, False, forward, character_level, flip, document_delimiter, shuffle, **options
            )

        self.train = dataset("train", dictionary, random_case_flip, shuffle=True)
        self.dictionary = self.train.dictionary
        self.valid = dataset("valid.txt", self.dictionary, flip_evaluation, shuffle=False)[0]
        self.test = dataset("test.txt", self.dictionary, flip_evaluation, shuffle=False)[0]
