"""`tl.Vocabulary`: characters or words, and their ids.

One of characters also serves as a tokenizer, so that character models get shards, blends and the loader.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import pyarrow.compute as pc

from tokenloom import storage
from tokenloom.arrays import Array, digest, offsets_of
from tokenloom.arrow_buffers import strings_of
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, check_choice
from tokenloom.lazy import lazy
from tokenloom.tokenization.base import Encoded, Encoder, Tokenizer
from tokenloom.tokenization.token_bytes import Decoding, TokenBytes
from tokenloom.tokenization.vocabulary import stored
from tokenloom.tokenization.vocabulary.lookup import Lookup, check_unknowns, first_unknown
from tokenloom.tokenization.vocabulary.stored import UNKNOWN, IdTable, from_json, to_json

_CHARACTER_OR_MARKER = re.compile(r".|<.+>", re.DOTALL)


class Vocabulary:
    """Characters or words, and their ids. `tl.vocab` builds one from a corpus, and `Vocabulary.load` reads one.

    Args:
        items: They get the ids 0, 1, ... If `<unk>` is one of them, it stands for all that is missing.

    Attributes:
        unknowns: What this process has encoded as `<unk>`, and how often.
        counts: How often each item stands in the corpus, kept or not, if `tl.vocab` built it. It is never saved.
    """

    def __init__(self, items: Iterable[str] = (UNKNOWN,)) -> None:
        ids: dict[str, int] = {}
        for item in items:
            if not isinstance(item, str) or item in ids:
                raise TokenloomError(f"The items of a vocabulary must be strings, each given once; got {item!r:.40}.")
            ids[item] = len(ids)
        self._lookup = Lookup(stored.checked("Vocabulary", ids, ids.get(UNKNOWN)))
        self.unknowns = Counter[str]()
        self.counts = Counter[str]()

    @classmethod
    def load(cls, source: storage.PathLike | Any) -> Self:
        """Read a vocabulary.

        Args:
            source: Our JSON, flair's pickle or a live flair `Dictionary`. A pickle that names any global is refused.
        """
        vocabulary = cls()
        set_table(vocabulary, table_of(source))
        return vocabulary

    def save(self, path: storage.PathLike, format: str | None = None) -> None:
        """Write the items and their ids.

        Args:
            path: A file or a URL.
            format: "json" or "flair". By default a name that ends in `.pkl` or `.pickle` gets flair's pickle.
        """
        file = storage.absolute(path)
        format = format or ("flair" if file.lower().endswith(stored.PICKLE_SUFFIXES) else "json")
        check_choice("format", format, ("json", "flair"))
        data = stored.to_json(self._lookup.table) if format == "json" else stored.to_pickle(file, self._lookup.table)
        storage.write_bytes(file, data)

    @property
    def items(self) -> list[str]:
        """In order of id."""
        return sorted(self._lookup.table.ids, key=self._lookup.table.ids.__getitem__)

    @property
    def unknown_id(self) -> int | None:
        """The id of `<unk>`. Without one, text that the vocabulary lacks is an error."""
        return self._lookup.table.unknown_id

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type that holds every id."""
        return self._lookup.dtype

    @property
    def coverage(self) -> float | None:
        """The share of `counts` that has an id of its own."""
        kept = sum(count for item, count in self.counts.items() if item in self)
        return kept / self.counts.total() if self.counts else None

    def encode(self, text: str, split_on_char: bool = True) -> Array:
        """The ids of a text.

        Args:
            text: One string.
            split_on_char: Whether each character gets an id, or each word between white space.
        """
        try:
            texts = strings_of([str.encode(text)])
        except (TypeError, UnicodeEncodeError) as error:
            raise TokenloomError(f"encode takes one string of valid Unicode ({error}).") from None
        ids, unknowns = self._lookup.ids_of(texts, split_on_char)
        if unknowns and self.unknown_id is None and (found := first_unknown(text, unknowns, split_on_char)):
            raise TokenloomError(f"line {found.lines_before + 1}: {found}")
        check_unknowns("encode", unknowns, len(ids), self._lookup.table.ids, split_on_char)
        self.unknowns.update(unknowns)
        return ids

    def decode(self, ids: Sequence[int] | Array, split_on_char: bool = True) -> str:
        """The text of some ids.

        Args:
            ids: A list or an array.
            split_on_char: Whether the items are characters, or words, which are joined by spaces.
        """
        return self._lookup.decode(ids, split_on_char)

    def __len__(self) -> int:
        """The highest id plus one: the rows that an embedding needs."""
        return self._lookup.size

    def __contains__(self, item: object) -> bool:
        return item in self._lookup.table.ids

    def __iter__(self) -> Iterator[str]:
        return iter(self.items)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self._lookup.table == other._lookup.table

    def __repr__(self) -> str:
        return f"<Vocabulary of {len(self):,}, {'without' if self.unknown_id is None else 'with'} {UNKNOWN}>"


def is_vocabulary(given: object) -> bool:
    """Ours, or a live flair `Dictionary`."""
    return isinstance(given, Vocabulary) or hasattr(given, "item2idx")


def table_of(given: storage.PathLike | Any) -> IdTable:
    """Of a file, a `Vocabulary` or a live flair `Dictionary`."""
    if isinstance(given, str | os.PathLike):
        return stored.read_vocabulary(storage.absolute(given))
    if isinstance(given, Vocabulary):
        return given._lookup.table
    if not is_vocabulary(given):
        raise TokenloomError(f"Expected a vocabulary, its path or a flair Dictionary; got {type(given).__name__}.")
    return stored.from_flair("The flair Dictionary", given.item2idx, given.add_unk)


def lookup_of(vocabulary: Vocabulary) -> Lookup:
    """How the rest of the package encodes blocks of text with a vocabulary."""
    return vocabulary._lookup


def set_table(vocabulary: Vocabulary, table: IdTable) -> None:
    """Give a vocabulary other ids in place, so that all who hold it see them."""
    vocabulary._lookup = Lookup(table)


class CharacterTokenizer(Tokenizer, Encoder):
    """A newline ends a document, as it does for flair, so the ids need no embedding row beyond the vocabulary's."""

    description = "built in"

    @classmethod
    def of(cls, name: str, table: IdTable) -> Self:
        words = [item for item in table.ids if not _CHARACTER_OR_MARKER.fullmatch(item)]
        if 2 * len(words) >= len(table.ids) > 0:
            raise TokenloomError(
                f"{name} holds words, such as {words[0]!r:.40}, and a tokenizer needs characters. "
                "Build one of characters, as `tokenloom vocab` does by default, or read the text with tl.TextDataset."
            )
        return cls(name, to_json(table).decode(), {"eos_token": "\n"})

    @lazy
    def _lookup(self) -> Lookup:
        return Lookup(from_json(self.name, self.definition))

    def _fingerprint_below(self, vocab_size: int) -> str:
        ids, unknown_id = self._lookup.table
        kept = {item: number for item, number in ids.items() if number < vocab_size}
        return digest(IdTable(kept, unknown_id if unknown_id is not None and unknown_id < vocab_size else None))

    @property
    def vocab_size(self) -> int:
        return self._lookup.size

    @lazy
    def token_bytes(self) -> TokenBytes:
        by_id = {number: item.encode(errors="surrogatepass") for item, number in self._lookup.table.ids.items()}
        return TokenBytes.of(by_id, self.vocab_size, Decoding.JOINED)

    def token_id(self, token: str) -> int | None:
        return self._lookup.table.ids.get(token)

    def encode(self, texts: Any) -> Encoded:
        ids, unknowns = self._lookup.ids_of(texts, split_on_char=True)
        documents = Documents(ids, offsets_of(np.from_dlpack(pc.utf8_length(texts))))
        if not unknowns or self._lookup.table.unknown_id is not None:
            return Encoded(documents, Counter(unknown_characters=unknowns.total()))
        found = (first_unknown(text, unknowns, split_on_char=True) for text in texts.to_pylist())
        refused = {index: fault for index, fault in enumerate(found) if fault}
        return Encoded(documents.take(np.delete(np.arange(len(texts)), list(refused))), refused=refused)

    def decode(self, ids: Sequence[int] | Array) -> str:
        return self._lookup.decode(ids, split_on_char=True)
