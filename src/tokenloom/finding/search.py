"""The matches in a batch, in two steps: find the few documents that may have any, then decode and search those."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Int64s, distinct, firsts_in
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError
from tokenloom.finding.phrases import Phrases, as_stored
from tokenloom.sampling.provenance import place_of
from tokenloom.scanning.rows import rows_with
from tokenloom.scanning.stored_tokens import BATCH_TOKENS
from tokenloom.scanning.text_batches import Excerpt, TextBatch, with_spans
from tokenloom.spans import Spans
from tokenloom.tokenization.base import Tokenizer

LONGEST_FOR_REGEX = 1 << 26  # tokens in a document, which is decoded whole
# A row for each document and phrase in it, with the tokens of the first match.
HIT = np.dtype([(name, "<i8") for name in ("document", "phrase", "matches", "begin", "end")])


class Regex(NamedTuple):
    pattern: str


Wanted = str | Regex | list[int]


class Matches(NamedTuple):
    """Of one phrase, with a row for each of the batch's `documents`. In a row they ascend."""

    phrase: int
    documents: Int64s
    tokens: Spans  # markers counted
    characters: Spans | None  # None without a tokenizer


class Search:
    """The kernel of `find`. Without a `decoder` it can find only ids. `sample` is as for `Phrases`."""

    def __init__(self, wanted: list[Wanted], ignore_case: bool, decoder: Tokenizer | None, sample: Array) -> None:
        self._decoder, self._phrases, self._patterns = decoder, None, None
        self._ids = {number: each for number, each in enumerate(wanted) if isinstance(each, list)}
        patterns = {number: each.pattern for number, each in enumerate(wanted) if isinstance(each, Regex)}
        phrases = {n: as_stored(each, decoder) for n, each in enumerate(wanted) if decoder and isinstance(each, str)}
        if patterns or (phrases and ignore_case):
            from tokenloom.finding.patterns import Patterns  # it loads RE2

            self._patterns = Patterns(patterns, phrases if ignore_case else {}, ignore_case)
        if decoder and phrases and not ignore_case:
            self._phrases = Phrases(phrases, decoder, sample)
        # The most tokens that a match can have: a character is up to four bytes, whatever its case.
        longest = max([*(4 * len(each) for each in phrases.values()), *map(len, self._ids.values())], default=0)
        self._reach = None if patterns else longest

    def __call__(self, batch: TextBatch) -> pa.Table:
        hits, spans = [np.zeros(0, HIT)], [np.zeros((3, 0), np.int64)]
        for phrase, documents, tokens, characters in self.matches(batch):
            is_found = tokens.counts > 0
            counts, firsts = tokens.counts[is_found], tokens.offsets[:-1][is_found]
            hits.append(rows_with(HIT, documents[is_found], phrase, counts, tokens.begins[firsts], tokens.ends[firsts]))
            if characters is not None:
                spans.append(np.stack([documents[characters.rows], characters.begins, characters.ends]))
        rows = first_per(np.concatenate(hits), "document", "phrase")
        found, (owners, begins, ends) = distinct(rows["document"]), np.concatenate(spans, axis=1)
        return with_spans(rows, Spans.of(found.searchsorted(owners), begins, ends, len(found)).merged())

    def matches(self, batch: TextBatch) -> Iterator[Matches]:
        """Every match in the batch, a phrase and an excerpt at a time."""
        if self._decoder is None:
            yield from (Matches(number, batch.numbers, tokens, None) for number, tokens in self._ids_in(batch))
            return
        suspects = self._suspects(batch, self._decoder)
        if not len(suspects):
            return
        batch = batch.take(suspects)
        of_ids = list(self._ids_in(batch))
        yield from (Matches(number, batch.numbers, tokens, None) for number, tokens in of_ids)
        for excerpt in batch.excerpts(self._decoder, self._reach):
            yield from self._in_excerpt(excerpt, batch.numbers, of_ids)

    def _suspects(self, batch: TextBatch, decoder: Tokenizer) -> Int64s:
        if self._reach is None and (longest := int(batch.documents.lengths.max())) > LONGEST_FOR_REGEX:
            number = int(batch.numbers[batch.documents.lengths.argmax()])
            raise TokenloomError(
                f"Document {number:,} ({place_of(batch.stream, number)}) has {longest:,} tokens, and `regex` takes at "
                f"most {LONGEST_FOR_REGEX:,} in one. Look for phrases, or prepare the text as several documents."
            )
        if self._patterns and len(batch.numbers) == 1:  # it may be long, and is then decoded only once
            return np.arange(1)
        found = [np.flatnonzero(tokens.counts) for _, tokens in self._ids_in(batch)]
        if self._phrases:
            found += (rows for _, rows in self._phrases.suspects(batch.documents))
        if self._patterns:
            found += (self._patterns.suspects(excerpt.text.texts) for excerpt in batch.excerpts(decoder))
        return distinct(np.concatenate([np.zeros(0, np.int64), *found]))

    def _ids_in(self, batch: TextBatch) -> Iterator[tuple[int, Spans]]:
        return ((number, _runs_of(ids, batch.documents)) for number, ids in self._ids.items())

    def _in_excerpt(self, excerpt: Excerpt, numbers: Int64s, of_ids: list[tuple[int, Spans]]) -> Iterator[Matches]:
        text, no_tokens = excerpt.text, Spans.none(len(numbers))
        for number, tokens in of_ids:  # they are counted already, and their markers have no text
            tokens = tokens.moved(-excerpt.first_tokens)
            begins, ends = np.clip([tokens.begins, tokens.ends], 0, text.documents.lengths[tokens.rows])
            tokens = Spans(begins, ends, tokens.offsets).where((ends > begins) & excerpt.owns(begins))
            yield Matches(number, numbers, no_tokens, text.tokens_to_characters(tokens).moved(excerpt.first_character))
        for searcher in (self._phrases, self._patterns):
            for number, found in searcher.matches(text) if searcher else ():
                if len(found.begins):
                    tokens = text.bytes_to_tokens(found)
                    is_own = excerpt.owns(tokens.begins)
                    characters = text.bytes_to_characters(found.where(is_own)).moved(excerpt.first_character)
                    yield Matches(number, numbers, tokens.where(is_own).moved(excerpt.first_tokens), characters)


def _runs_of(ids: list[int], documents: Documents) -> Spans:
    """Where these ids stand in a row, as spans of tokens."""
    tokens, found = documents.tokens, [np.zeros(0, np.int64)]
    places = len(tokens) - len(ids) + 1
    for first in range(0, places, BATCH_TOKENS):
        begins = first + np.flatnonzero(tokens[first : min(first + BATCH_TOKENS, places)] == ids[0])
        for distance, wanted in enumerate(ids[1:], start=1):
            begins = begins[tokens[begins + distance] == wanted]
        found.append(begins)
    return Spans.within(documents.offsets, np.concatenate(found), len(ids))


def first_per(hits: Array, *keys: str) -> Array:
    """The earliest hit of those with the same keys, with the matches of them all."""
    hits = hits[np.lexsort([hits[name] for name in reversed([*keys, "begin", "end", "phrase"])])]
    firsts = np.flatnonzero(firsts_in(*(hits[key] for key in keys)))
    earliest = hits[firsts]
    earliest["matches"] = np.add.reduceat(hits["matches"], firsts)
    return earliest
