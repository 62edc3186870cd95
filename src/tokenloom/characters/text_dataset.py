"""`tl.TextDataset`: flair's dataset of the same name, seeded and without its loops over characters."""

import operator
import os
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Array, Int64s
from tokenloom.characters.document_blocks import PathOrPaths, check_delimiter, document_blocks, find_files
from tokenloom.characters.epochs import Epochs
from tokenloom.characters.file_documents import FileDocuments
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.hazards import Allowed
from tokenloom.inputs.base import Input
from tokenloom.inputs.blocks import BadRecord
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.quantities import exact
from tokenloom.settings import Settings
from tokenloom.tokenization.vocabulary.units import first_unknown
from tokenloom.tokenization.vocabulary.unknown_rate import check_unknowns
from tokenloom.tokenization.vocabulary.vocabulary import Vocabulary, lookup_of, set_table, table_of


class TextDataset:
    """Item i is the ids of file i under `path`, in the narrowest type that holds the vocabulary.

    The arguments up to `shuffle` are flair's. Flips and order depend only on `seed`, the epoch and the file's text.

    Args:
        path: files, folders or globs. An unknown suffix means plain text.
        dictionary: a `Vocabulary`, its path, or a live flair `Dictionary`.
        expand_vocab: add unknown items to it, in order of appearance.
        forward: False reverses the whole stream.
        split_on_char: False gives words.
        random_case_flip: lower or raise some documents.
        document_delimiter: what ends a document. None reads each text whole, blank lines included, and flips nothing.
        shuffle: shuffle whole documents.
        seed: of the flips and the order.
        lower_rate, upper_rate: the shares of documents that go through `str.lower` and `str.upper`.
        text_field, input_format, encoding, delimiter, quoting, column_names, records_field, allow: as for `prepare`.
    """

    def __init__(
        self,
        path: PathOrPaths,
        dictionary: Vocabulary | storage.PathLike | Any,
        expand_vocab: bool = False,
        forward: bool = True,
        split_on_char: bool = True,
        random_case_flip: bool = True,
        document_delimiter: str | None = "\n",
        shuffle: bool = True,
        *,
        seed: int = 0,
        lower_rate: float = 0.01,
        upper_rate: float = 0.01,
        text_field: str = Settings.text_field,
        input_format: str | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        quoting: str | None = None,
        column_names: str | Sequence[str] | None = None,
        records_field: str | None = None,
        allow: str | Sequence[str] | None = None,
    ) -> None:
        self.path, self.expand_vocab, self.forward, self.split_on_char = path, expand_vocab, forward, split_on_char
        # A text that is read whole is one document, and a flip would change the case of all of it.
        self.random_case_flip, self.shuffle = random_case_flip and document_delimiter is not None, shuffle
        self.document_delimiter, self.seed = check_delimiter(document_delimiter) or None, check_integer("seed", seed)
        self.vocabulary = dictionary if isinstance(dictionary, Vocabulary) else Vocabulary.load(dictionary)
        self.dictionary: Any = dictionary if hasattr(dictionary, "item2idx") else self.vocabulary
        self._followed = dict(getattr(dictionary, "item2idx", {}))
        self._rates = _checked_rates(lower_rate, upper_rate)
        self._options = ReadOptions(
            fields=(Field.text(text_field),),
            input_format=input_format,
            encoding=encoding,
            delimiter=delimiter,
            quoting=quoting,
            column_names=column_names,
            records_field=records_field,
            allow=allow,
        )
        self._inputs = find_files(path, self._options)
        self.files = [input.name for input in self._inputs]
        self._epochs, self._process = Epochs([0] * len(self)), os.getpid()

    def __len__(self) -> int:
        return len(self._inputs)

    def set_epoch(self, epoch: int) -> None:
        """Pick other flips and another order. It reaches a `DataLoader`'s workers, persistent ones too.

        Args:
            epoch: its number, from 0.
        """
        if check_integer("epoch", epoch, 0) >= 1 << 62:
            raise TokenloomError(f"epoch must be below 2**62; got {epoch}.")
        self._epochs.set_all(epoch)

    def __getitem__(self, index: int = 0) -> Array:
        input, epoch = self._inputs[operator.index(index)], self._epochs[index]
        if self.expand_vocab and os.getpid() != self._process:
            raise TokenloomError(
                "expand_vocab=True cannot run in a worker process, where the new items would be lost. "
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
                    note = "random_case_flip changed the case of this document." if text.is_flipped(index) else ""
                    raise input.error(BadRecord.of(text.row(index, found.lines_before), found), remedy=note)


def _checked_rates(lower: float, upper: float) -> tuple[Fraction, Fraction]:
    are_shares = all(
        isinstance(rate, Real) and not isinstance(rate, bool) and 0 <= rate <= 1 for rate in (lower, upper)
    )
    if not are_shares or exact(lower) + exact(upper) > 1:
        raise TokenloomError(
            f"lower_rate and upper_rate must be shares that sum to at most 1; got {lower!r} and {upper!r}."
        )
    return exact(lower), exact(upper)
