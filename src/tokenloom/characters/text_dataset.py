"""`tl.TextDataset`: flair's dataset of the same name, seeded and without its loops over characters."""

import multiprocessing
import operator
import os
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from multiprocessing.context import get_spawning_popen
from numbers import Real
from typing import Any

import numpy as np

from tokenloom.arrays import Array, Int64s
from tokenloom.characters.file_documents import FileDocuments, check_delimiter, document_blocks, find_files
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.hazards import Allowed
from tokenloom.inputs.base import Input
from tokenloom.inputs.blocks import BadRecord
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.quantities import exact
from tokenloom.settings.characters import TextDatasetSettings
from tokenloom.settings.declare import method_takes_arguments_of
from tokenloom.tokenization.vocabulary.lookup import check_unknowns, first_unknown
from tokenloom.tokenization.vocabulary.vocabulary import Vocabulary, lookup_of, set_table, table_of


class TextDataset:
    """Item i is the ids of file i under `path`, in the narrowest type that holds the vocabulary.

    The arguments up to `shuffle` are flair's. Flips and order depend only on `seed`, the epoch and the file's text.
    """

    @method_takes_arguments_of(TextDatasetSettings)
    def __init__(self, settings: TextDatasetSettings) -> None:
        self.path, self.expand_vocab, self.forward = settings.path, settings.expand_vocab, settings.forward
        self.split_on_char, self.shuffle, dictionary = settings.split_on_char, settings.shuffle, settings.dictionary
        self.document_delimiter = check_delimiter(settings.document_delimiter) or None
        # A text that is read whole is one document, and a flip would change the case of all of it.
        self.random_case_flip = settings.random_case_flip and self.document_delimiter is not None
        self.seed = check_integer("seed", settings.seed)
        self.vocabulary = dictionary if isinstance(dictionary, Vocabulary) else Vocabulary.load(dictionary)
        self.dictionary: Any = dictionary if hasattr(dictionary, "item2idx") else self.vocabulary
        self._followed = dict(getattr(dictionary, "item2idx", {}))
        self._rates = _checked_rates(settings.lower_rate, settings.upper_rate)
        self._options = ReadOptions.of(settings, fields=(Field.text(settings.text_field),))
        self._inputs = find_files(settings.path, self._options)
        self.files = [input.name for input in self._inputs]
        self._epochs, self._process = _SharedEpochs([0] * len(self)), os.getpid()

    def __len__(self) -> int:
        return len(self._inputs)

    def set_epoch(self, epoch: int) -> None:
        """Pick other flips and another order. It reaches a `DataLoader`'s workers, persistent ones too.

        Args:
            epoch: its number, from 0.
        """
        if check_integer("epoch", epoch, 0) >= 1 << 62:
            raise TokenloomError(f"`epoch` must be below 2**62; got {epoch}.")
        self._epochs.set_all(epoch)

    def __getitem__(self, index: int = 0) -> Array:
        input, epoch = self._inputs[operator.index(index)], self._epochs[index]
        if self.expand_vocab and os.getpid() != self._process:
            raise TokenloomError(
                "`expand_vocab=True` cannot run in a worker process, where the new items would be lost. "
                "Use num_workers=0, or build the vocabulary first with tl.vocab."
            )
        ending = self.document_delimiter or ""
        text = FileDocuments(document_blocks(input, self._options, ending), self.seed, epoch)
        if self.random_case_flip:
            text.flip(*self._rates, ending)
        runs = text.runs(text.shuffled() if self.shuffle else np.arange(len(text)))
        self._follow_dictionary()
        if self.expand_vocab:
            self._expand(text, runs)
        step, ids, unknowns = 1 if self.forward else -1, bytearray(), Counter[str]()
        for run in runs[::step]:
            found, missing = lookup_of(self.vocabulary).ids_of(text.take(run), self.split_on_char)
            if missing and self.vocabulary.unknown_id is None:
                self._refuse_first_unknown(input, text)
            ids += np.ascontiguousarray(found[::step]).data
            unknowns.update(missing)
        self.vocabulary.unknowns.update(unknowns)
        array = np.frombuffer(ids, self.vocabulary.dtype)
        items, allowed = table_of(self.vocabulary).ids, Allowed(self._options.allow)
        check_unknowns(input.name, unknowns, len(array), items, self.split_on_char, allowed)
        return array

    def __repr__(self) -> str:
        files = "1 file" if len(self) == 1 else f"{len(self):,} files"
        return f"<TextDataset of {files}, {len(self.vocabulary):,} ids>"

    def _follow_dictionary(self) -> None:
        """A live flair dictionary may have changed since the last file."""
        if self.dictionary is not self.vocabulary and self.dictionary.item2idx != self._followed:
            self._followed = dict(self.dictionary.item2idx)
            set_table(self.vocabulary, table_of(self.dictionary))

    def _expand(self, text: FileDocuments, runs: list[Int64s]) -> None:
        """A pass of its own, so that the width of the ids is settled before the first is written."""
        new: dict[str, None] = {}
        for run in runs:
            new |= dict.fromkeys(lookup_of(self.vocabulary).missing(text.take(run), self.split_on_char))
        if self.dictionary is self.vocabulary:
            table = table_of(self.vocabulary)
            added = {item: number for number, item in enumerate(new, len(self.vocabulary))}
            set_table(self.vocabulary, table._replace(ids=table.ids | added))
        else:
            for item in new:
                self.dictionary.add_item(item)
            self._follow_dictionary()

    def _refuse_first_unknown(self, input: Input, text: FileDocuments) -> None:
        """The first in the file, whatever the shuffle met first."""
        for run in text.runs(np.arange(len(text))):
            missing = set(lookup_of(self.vocabulary).missing(text.take(run), self.split_on_char))
            for index, document in zip(run.tolist(), text.take(run).to_pylist(), strict=True) if missing else ():
                if found := first_unknown(document, missing, self.split_on_char):
                    note = "`random_case_flip` changed the case of this document." if text.is_flipped(index) else ""
                    raise input.error(BadRecord.of(text.row(index, found.lines_before), found), remedy=note)


def _checked_rates(lower: float, upper: float) -> tuple[Fraction, Fraction]:
    are_shares = all(
        isinstance(rate, Real) and not isinstance(rate, bool) and 0 <= rate <= 1 for rate in (lower, upper)
    )
    if not are_shares or exact(lower) + exact(upper) > 1:
        raise TokenloomError(
            f"`lower_rate` and `upper_rate` must be shares that sum to at most 1; got {lower!r} and {upper!r}."
        )
    return exact(lower), exact(upper)


class _SharedEpochs:
    """The epoch of each file, in memory that a loader's workers share with the process that started them.

    A plain attribute would not do: persistent workers never see it change, and what a worker counts dies with it.
    """

    def __init__(self, epochs: Sequence[int]) -> None:
        self._own(epochs)

    def _own(self, epochs: Sequence[int]) -> None:
        self._shared, self._owner = multiprocessing.RawArray("q", epochs), os.getpid()

    def __getitem__(self, file: int) -> int:
        return int(self._shared[file])

    def advance(self, file: int) -> None:
        """It needs no lock, as a loader gives each file to one worker."""
        self._shared[file] += 1

    def set_all(self, epoch: int) -> None:
        epochs = [epoch] * len(self._shared)
        if self._owner == os.getpid():
            self._shared[:] = epochs
        else:  # another rank, which must not move its siblings on
            self._own(epochs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Shared memory can only be pickled for a process that is being started. Any other pickle is a copy."""
        return super().__reduce_ex__(protocol) if get_spawning_popen() else (_SharedEpochs, (list(self._shared),))
