"""A corpus is text that can be read at any place: bytes in files, or the tokens of a dataset."""

import bisect
import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError
from tokenloom.inputs.records import INVALID_UTF8
from tokenloom.shards.base import Shard
from tokenloom.storage.random_access import StoredFile
from tokenloom.storage.text import whole_characters
from tokenloom.tokenization.base import Tokenizer

DOCUMENT_GAP = "\n\n"

# After a blank, or anywhere in the scripts that put none between words: Thai, Lao, Burmese, Khmer, kana and Han.
_WORD_START = re.compile("(?<=[ \t\n])[^ \t\n]|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff]")
_LONGEST_WORD = 64


class Corpus(ABC):
    name: str
    size: int  # in places: bytes or tokens
    places_per_token: int  # a generous guess, for the first read

    @abstractmethod
    def read(self, begin: int, end: int) -> str:
        """The whole characters in `[begin, end)`; `end` may lie past the last."""


def _overlaps(bounds: Sequence[int], begin: int, end: int) -> Iterator[tuple[int, int, int]]:
    """Each part that `[begin, end)` touches, with the range inside it."""
    for number in range(bisect.bisect_right(bounds, begin) - 1, min(bisect.bisect_left(bounds, end), len(bounds) - 1)):
        first, last = bounds[number], bounds[number + 1]
        yield number, max(begin, first) - first, min(end, last) - first


class Extent(NamedTuple):
    file: StoredFile
    offset: int
    size: int
    is_raw: bool  # the user's own file: its line ends and its UTF-8 have not been looked at


class FileCorpus(Corpus):
    places_per_token = 6

    def __init__(self, name: str, extents: list[Extent]) -> None:
        self._extents, self._bounds = extents, [0, *itertools.accumulate(extent.size for extent in extents)]
        self.name, self.size = name, self._bounds[-1]

    def read(self, begin: int, end: int) -> str:
        return "".join(self._decode(self._extents[n], *inside) for n, *inside in _overlaps(self._bounds, begin, end))

    @staticmethod
    def _decode(extent: Extent, begin: int, end: int) -> str:
        data = extent.file.read(extent.offset + begin, end - begin)
        try:
            text = whole_characters(data, cut_before=begin > 0, cut_after=end < extent.size)
        except UnicodeDecodeError as error:
            place = extent.offset + begin + error.start
            raise TokenloomError(f"{extent.file.path}, byte {place:,}: {INVALID_UTF8}") from None
        return text.replace("\r\n", "\n").replace("\r", "\n") if extent.is_raw and "\r" in text else text


class TokenCorpus(Corpus):
    """The documents of a stream, decoded without the markers round them."""

    places_per_token = 1

    def __init__(self, name: str, stream: Stream, decoder: Tokenizer) -> None:
        self._stream, self._decoder = stream, decoder
        self.name, self.size = name, stream.num_tokens

    def read(self, begin: int, end: int) -> str:
        end, stream = min(end, self.size), self._stream
        if begin >= end:
            return ""
        first, last = stream.document_at(np.array([begin, end - 1])).tolist()
        documents = np.arange(first, last + 1)
        begins, ends = stream.offsets(np.stack([documents, documents + 1]))
        parts = stream.take_parts(documents, np.maximum(begins, begin), np.minimum(ends, end))
        texts = (
            self._decoded(stream.shards[place], parts[n].tolist(), begins[n] >= begin, ends[n] <= end)
            for n, place in enumerate(stream.locate(documents)[0].tolist())
        )
        return "".join(texts).strip("\ufffd")  # a token may hold only a part of a character

    def _decoded(self, shard: Shard, ids: list[int], has_its_start: bool, has_its_end: bool) -> str:
        if shard.description:
            markers = {token for ids in shard.description.markers.values() for token in ids}
        else:
            markers = {token for kind in ("bos", "eos") if (token := self._decoder.marker(kind)) is not None}
        while has_its_end and ids and ids[-1] in markers:
            ids.pop()
        if has_its_start:
            ids = list(itertools.dropwhile(markers.__contains__, ids))
        if ids and not shard.description and max(ids) >= self._decoder.vocab_size:
            raise TokenloomError(
                f"{shard.path} holds the id {max(ids):,}, which {self._decoder.name} lacks. It does not record "
                "its tokenizer, so `tokenizer` must be the one that it was made with."
            )
        return self._decoder.decode(ids) + (DOCUMENT_GAP if has_its_end else "")


class Passage:
    """The text from the first word after a place on, read as far as it is asked for. Past its end it starts again."""

    def __init__(self, corpus: Corpus, place: int, tokens: int, with_blank: bool) -> None:
        self._corpus, self._place = corpus, place
        self._read(tokens * corpus.places_per_token + 4 * _LONGEST_WORD)
        word = _WORD_START.search(self._held, 0, _LONGEST_WORD)
        self._skip = word.start() if word else 0
        if with_blank and self._skip and self._held[self._skip - 1] in " \t\n":
            self._skip -= 1

    def _read(self, places: int) -> None:
        corpus, self._places = self._corpus, places
        self._held = corpus.read(self._place, self._place + places)
        self._before_the_end = len(self._held)
        laps, rest = divmod(self._place + places, corpus.size)
        if laps:
            self._held += (corpus.read(0, corpus.size) * (laps - 1) if laps > 1 else "") + corpus.read(0, rest)

    def slice(self, begin: int, end: int) -> str:
        # A place is seldom less than a quarter of a character. The bound is for tokens that decode to nothing.
        while len(self._held) < self._skip + end and self._places < 64 * (end + _LONGEST_WORD):
            self._read(2 * self._places)
        return self._held[self._skip + begin : self._skip + end]

    def wraps(self, end: int) -> bool:
        return self._skip + end > self._before_the_end

    def exceeds_the_text(self, end: int) -> bool:
        return self._corpus.size <= self._places and len(self._corpus.read(0, self._corpus.size)) < end
