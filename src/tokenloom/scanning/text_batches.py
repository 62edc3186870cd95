"""For scans that search tokens, and then say where in the text each find lies.

Only documents with a find are decoded. A shard without an index is one document, which need not fit in memory, so a
very long document is decoded in excerpts that overlap.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Bools, Int64s, firsts_in, offsets_of
from tokenloom.arrow_buffers import as_arrow, as_numbers, trimmed_runs
from tokenloom.corpus.stream import Stream
from tokenloom.corpus.texts import marker_counts
from tokenloom.documents import Documents
from tokenloom.scanning.rows import rows_with
from tokenloom.spans import SPANS, Spans
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import check_ids
from tokenloom.tokenization.text_map import TextMap

EXCERPT_TOKENS = 1 << 21
_CONTEXT_TOKENS = 16  # a decoder may change the ends of what it is given
_CUTS_TRIED = 256


class Excerpt(NamedTuple):
    """Whole documents, or a part of one. Its places count from the first token and character that it has."""

    text: TextMap
    first_tokens: Int64s  # of each document, markers counted
    first_character: int
    own: range | None  # if it is a part: its tokens, less those that overlap with the parts on either side

    def owns(self, tokens: Int64s) -> Bools:
        if self.own is None:
            return np.ones(len(tokens), np.bool_)
        return (tokens >= self.own.start) & (tokens < self.own.stop)

    def own_characters(self) -> range:
        """The characters of the tokens in `own`."""
        assert self.own is not None
        own = self.text.tokens_to_bytes(Spans(np.array([self.own.start]), np.array([self.own.stop]), np.arange(2)))
        bounds = Spans(np.zeros(2, np.int64), np.append(own.begins, own.ends), np.array([0, 2]))
        return range(*self.text.bytes_to_characters(bounds).ends.tolist())


@dataclass(frozen=True)
class TextBatch:
    """Documents of a stream, with their markers."""

    stream: Stream
    numbers: Int64s
    documents: Documents

    @classmethod
    def read(cls, stream: Stream, numbers: Int64s) -> Self:
        return cls(stream, numbers, stream.take(numbers))

    def take(self, rows: Int64s) -> "TextBatch":
        return TextBatch(self.stream, self.numbers[rows], self.documents.take(rows))

    def excerpts(self, tokenizer: Tokenizer, reach: int | None = 0) -> Iterator[Excerpt]:
        """The decoded text. A very long document comes in parts that overlap by `reach` tokens; with None, whole."""
        tokens, offsets = self.documents.tokens, self.documents.offsets
        before, after = marker_counts(self.stream, self.numbers, self.documents, tokenizer)
        if len(self.numbers) > 1:
            yield Excerpt(TextMap(tokenizer, Documents(*trimmed_runs(tokens, offsets, before, after))), before, 0, None)
            return
        tokens = tokens[before[0] : len(tokens) - after[0]]
        if reach is None or len(tokens) <= EXCERPT_TOKENS:
            yield Excerpt(TextMap(tokenizer, Documents(tokens, offsets_of([len(tokens)]))), before, 0, None)
            return
        characters = 0
        for first, end in itertools.pairwise([*range(0, len(tokens), EXCERPT_TOKENS), len(tokens)]):
            low = _cut_between_characters(tokenizer, tokens, first - _CONTEXT_TOKENS, -1)
            high = _cut_between_characters(tokenizer, tokens, end + reach + _CONTEXT_TOKENS, 1)
            text = TextMap(tokenizer, Documents(tokens[low:high], offsets_of([high - low])))
            excerpt = Excerpt(text, before + low, 0, range(first - low, end - low))
            own = excerpt.own_characters()
            yield excerpt._replace(first_character=characters - own.start)
            characters += len(own)

    def characters(self, tokenizer: Tokenizer, begin: int, end: int) -> str:
        """`text[begin:end]` of a batch of one document."""
        parts = []
        for excerpt in self.excerpts(tokenizer):
            own = range(end) if excerpt.own is None else excerpt.own_characters()
            low, high = max(begin - excerpt.first_character, own.start), min(end - excerpt.first_character, own.stop)
            if low < high:
                parts.append(excerpt.text.texts[0].as_py()[low:high])
            if excerpt.first_character + own.stop >= end:
                break
        return "".join(parts)


def _cut_between_characters(tokenizer: Tokenizer, tokens: Array, near: int, direction: int) -> int:
    """The first token from `near` on, in this direction, that begins a character. A cut one would be misdecoded."""
    spelling = tokenizer.token_bytes
    for cut in range(near, near + direction * _CUTS_TRIED, direction):
        if not 0 < cut < len(tokens):
            break
        check_ids(tokens[cut : cut + 1], len(spelling), tokenizer.name)
        if not b"\x80" <= spelling[int(tokens[cut])][:1] < b"\xc0":
            break
    return min(max(cut, 0), len(tokens))


def with_spans(rows: Array, spans: Spans) -> pa.Table:
    """A kernel's rows as a table, in which the first row of each document also has its spans.

    `rows` ascend by "document", and `spans` has a row for each document among them.
    """
    counts = np.zeros(len(rows), np.int64)
    counts[firsts_in(rows["document"])] = spans.counts
    columns = {name: as_arrow(rows[name]) for name in rows.dtype.names or ()}
    return pa.table(columns | {SPANS: Spans(spans.begins, spans.ends, offsets_of(counts)).to_arrow()})


def rows_and_spans(table: pa.Table, dtype: np.dtype[np.void]) -> tuple[Array, Spans]:
    """The way back from `with_spans`."""
    rows = rows_with(dtype, *(as_numbers(table[name]) for name in dtype.names or ()))
    return rows, Spans.from_arrow(table[SPANS], str).take(np.flatnonzero(firsts_in(rows["document"])))
