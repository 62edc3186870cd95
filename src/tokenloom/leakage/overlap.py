"""How much of each benchmark item a document holds: the largest share of any one of its texts.

One pass over a document's words serves every kind of text. It finds the runs of words, the places where short texts
may be, and the letters of the runs of symbols. Only a document with such letters is spelled again, with its symbols.
A document that holds enough of an item is gone through once more, for the places of its matches.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Bools, Int64s, distinct, firsts_in, is_among, offsets_of
from tokenloom.documents import Documents
from tokenloom.leakage.item_runs import ItemRuns, Runs, ShortTexts
from tokenloom.leakage.suspects import LEAST_LETTERS, Suspects
from tokenloom.leakage.word_runs import RunIndex
from tokenloom.scanning.rows import rows_with
from tokenloom.scanning.text_batches import TextBatch, with_spans
from tokenloom.scanning.words import Speller, Words
from tokenloom.spans import Spans
from tokenloom.tokenization.base import Tokenizer

OVERLAP = np.dtype([("document", "<i8"), ("item", "<i8"), ("overlap", "<f8")])
_TELLING_LETTERS = 4  # a run of symbols with fewer may be in any document


class _Hits(NamedTuple):
    """Entries of an index that were found in one piece of text, each as a range of the letters of `words`."""

    words: Words
    documents: Int64s
    entries: Int64s
    starts: Int64s
    ends: Int64s
    origins: Int64s  # where each one's document begins among those letters; below 0 if in an earlier piece


class _Near(NamedTuple):
    """Short texts of an item that stand together in a document."""

    document: int
    item: int
    overlap: float
    letters: list[tuple[int, int]]  # of the document


class _Search:
    """Finds `runs` in documents. `more` are further ranges of the same letters, which are numbered after the runs."""

    def __init__(self, runs: Runs, speller: Speller, more: Array | None = None, context: int = 0) -> None:
        """Each hit is seen at least once with `context` letters on either side."""
        self.runs, self.speller, self._context = runs, speller, context
        self.index = RunIndex(runs.words.letters, *_letters_of(runs, more))

    def hits_in(self, documents: Documents) -> Iterator[_Hits]:
        ended, origin, carried = 0, 0, np.zeros(0, np.uint8)
        for piece in self.speller.pieces(documents):
            words = Words.of(np.concatenate([carried, piece]))
            origins = np.append(origin, words.document_ends)
            for within, entries, starts, ends in self.index.found_in(words):
                yield _Hits(words, ended + within, entries, starts, ends, origins[within])
            ended += len(words.document_ends)
            carried, first = words.last(self.index.longest + 2 * self._context)
            origin = int(origins[-1]) - first

    def runs_in(self, hits: Iterator[_Hits]) -> tuple[Int64s, Int64s]:
        """Each document with each run that it has, once, sorted by both."""
        size = len(self.index) + 1  # a pair is one number, so that it sorts quickly
        found = [distinct(each.documents * size + each.entries) for each in hits]
        document, entries = np.divmod(distinct(np.concatenate([np.zeros(0, np.int64), *found])), size)
        places, runs = self.index.runs_of(entries)
        return np.divmod(np.sort(document[places] * size + runs), size)

    def letters_of(self, hits: _Hits, item_of_text: Int64s, wanted: Int64s) -> Array:
        """The documents, starts and ends of those hits that are runs of a `wanted` document and item."""
        size = len(self.index) + 1
        pairs, pair_of_hit = np.unique(hits.documents * size + hits.entries, return_inverse=True)
        places, runs = self.index.runs_of(pairs % size)
        places, runs = places[runs < len(self.runs.texts)], runs[runs < len(self.runs.texts)]
        is_wanted = np.zeros(len(pairs), np.bool_)
        is_wanted[places[is_among(_pairs(pairs[places] // size, item_of_text[self.runs.texts[runs]]), wanted)]] = True
        chosen: Array = np.stack([hits.documents, hits.starts - hits.origins, hits.ends - hits.origins])
        return chosen[:, is_wanted[pair_of_hit]]

    def overlaps(self, document: Int64s, runs: Int64s, item_of_text: Int64s) -> Array:
        """A row for each document and text, from what `runs_in` gave."""
        document, runs = document[runs < len(self.runs.texts)], runs[runs < len(self.runs.texts)]
        texts = self.runs.texts[runs]
        is_first = firsts_in(document, texts)
        return rows_with(OVERLAP, document[is_first], item_of_text[texts[is_first]], _shares(self.runs, runs, is_first))


def _shares(runs: Runs, chosen: Int64s, is_first: Bools) -> Array:
    """The share of a text that each group of the `chosen` runs covers. A group is of one text, and ascends."""
    firsts, ends = runs.firsts[chosen], runs.ends[chosen]
    # Each run adds the words that lie past the end of the one before.
    added = ends - np.where(is_first, firsts, np.maximum(firsts, np.roll(ends, 1)))
    shares: Array = np.bincount(np.cumsum(is_first) - 1, added) / runs.judged_words[runs.texts[chosen[is_first]]]
    return shares


def _too_little_alone(runs: Runs, lengths: Array, threshold: float) -> Bools:
    """Which runs have few letters, and all together cover so little of their text that a leak must hold another too.

    The first look can do without them, and they are the ones that cost it most.
    """
    is_spared = np.zeros(len(lengths), np.bool_)
    for least in LEAST_LETTERS:
        short = np.flatnonzero(lengths < least)
        is_first = firsts_in(runs.texts[short])
        is_spared[short] |= (_shares(runs, short, is_first) < threshold)[np.cumsum(is_first) - 1]
    return is_spared


def _letters_of(runs: Runs, more: Array | None) -> tuple[Array, Array]:
    """The first letter and the length of each run, and then of `more`."""
    bounds, more = runs.words.bounds, np.zeros((2, 0), np.int32) if more is None else more
    starts = np.concatenate([bounds[runs.firsts], more[0]], dtype=np.int32)
    return starts, np.concatenate([bounds[runs.ends], more[1]], dtype=np.int32) - starts


def _pairs(documents: Array, items: Array) -> Int64s:
    """A number for each document of a batch and item, which sorts as they do."""
    pairs: Int64s = documents.astype(np.int64) << 32 | items
    return pairs


class OverlapFinder:
    """Gives a row for each document and item whose overlap reaches the threshold, and the spans of their matches."""

    def __init__(self, items: ItemRuns, threshold: float, decoder: Tokenizer, speller: Callable[..., Speller]) -> None:
        """`speller` makes a `Speller` for the data, and takes its options `symbols` and `spaces`."""
        self._threshold, self._item_of_text, self._decoder = threshold, items.item_of_text, decoder
        anchors = np.array([each.anchor for each in items.short_texts], np.int64).reshape(-1, 2).T
        clues = np.stack(items.letters_of_symbols)
        self._has_clues = bool((clues[1] - clues[0] >= _TELLING_LETTERS).all())
        more = np.concatenate([anchors, clues], axis=1) if self._has_clues else anchors
        context = max((each.reach for each in items.short_texts), default=0)
        self._words = _Search(items.of_words, speller(), more, context)
        letters, index = items.of_words.words.letters, self._words.index
        is_spared = [
            _too_little_alone(items.of_words, _letters_of(items.of_words, None)[1], threshold),
            np.zeros(len(items.short_texts), np.bool_),
            *([_too_little_alone(items.of_symbols, clues[1] - clues[0], threshold)] if self._has_clues else []),
        ]
        sought = [each[~np.concatenate(is_spared)] for each in _letters_of(items.of_words, more)]
        self._suspects = Suspects(index, letters, sought[0], sought[1], speller(spaces=False))
        self._symbols = _Search(items.of_symbols, speller(symbols=True)) if len(items.of_symbols.texts) else None

        self._first_clue = len(items.of_words.texts) + len(items.short_texts)
        self._anchored: dict[int, list[ShortTexts]] = {}  # by the anchor's entry
        entries = index.entries_at(letters, anchors[0], anchors[1] - anchors[0])
        for entry, texts in zip(entries.tolist(), items.short_texts, strict=True):
            self._anchored.setdefault(entry, []).append(texts)
        self._is_anchor = np.zeros(len(index), np.bool_)
        self._is_anchor[entries] = True

    def __call__(self, batch: TextBatch) -> pa.Table:
        rows = self._overlaps(batch.documents)
        found = distinct(rows["document"])
        spans = Spans.none(0)
        if len(found):
            spans = self._spans_of(batch.take(found), found.searchsorted(rows["document"]), rows["item"])
        rows["document"] = batch.numbers[rows["document"]]
        return with_spans(rows, spans)

    def _overlaps(self, documents: Documents) -> Array:
        near: dict[tuple[int, int], float] = {}

        def noting_short_texts(hits: _Hits) -> _Hits:
            for document, item, overlap, _ in self._short_texts_at(hits):
                near[document, item] = max(overlap, near.get((document, item), 0))
            return hits

        suspects = self._suspects.among(documents)
        place, runs = self._words.runs_in(map(noting_short_texts, self._words.hits_in(documents.take(suspects))))
        found = [self._words.overlaps(suspects[place], runs, self._item_of_text)]
        found.append(np.array([(suspects[place], item, overlap) for (place, item), overlap in near.items()], OVERLAP))
        suspects = suspects[distinct(place[runs >= self._first_clue])] if self._has_clues else np.arange(len(documents))
        if self._symbols and len(suspects):
            place, runs = self._symbols.runs_in(self._symbols.hits_in(documents.take(suspects)))
            found.append(self._symbols.overlaps(suspects[place], runs, self._item_of_text))
        rows = np.concatenate(found)
        rows = rows[rows["overlap"] >= self._threshold]
        rows = rows[np.lexsort((-rows["overlap"], rows["item"], rows["document"]))]
        return rows[firsts_in(rows["document"], rows["item"])]

    def first_character(self, batch: TextBatch, item: int) -> int:
        """Where an item's first match begins in a batch of one document, which is read no further than that."""
        firsts = []
        for search in filter(None, (self._words, self._symbols)):
            found = self._matches(search, batch.documents, np.zeros(1, np.int64), np.array([item]))
            if (matches := next((each for each in found if each.size), None)) is not None:
                letter = Spans(matches[1].min(keepdims=True), matches[1].min(keepdims=True) + 1, np.arange(2))
                firsts.append(int(_in_characters(letter, batch, self._decoder, search.speller).begins[0]))
        return min(firsts)

    def _spans_of(self, batch: TextBatch, documents: Int64s, items: Int64s) -> Spans:
        count, placed = len(batch.numbers), []
        for search in filter(None, (self._words, self._symbols)):
            found = self._matches(search, batch.documents, documents, items)
            rows, starts, ends = np.concatenate([np.zeros((3, 0), np.int64), *found], axis=1)
            if len(rows):
                letters = Spans.of(rows, starts, ends, count).merged()
                spans = _in_characters(letters, batch, self._decoder, search.speller)
                placed.append(np.stack([spans.rows, spans.begins, spans.ends]))
        rows, begins, ends = np.concatenate(placed, axis=1)
        return Spans.of(rows, begins, ends, count).merged()

    def _matches(self, search: _Search, batch: Documents, documents: Int64s, items: Int64s) -> Iterator[Array]:
        """The documents, first letters and ends of the matches of these documents with these items. Both ascend."""
        wanted, listed = _pairs(documents, items), set(zip(documents.tolist(), items.tolist(), strict=True))
        for hits in search.hits_in(batch):
            found = [search.letters_of(hits, self._item_of_text, wanted)]
            for document, item, overlap, letters in self._short_texts_at(hits) if search is self._words else ():
                if overlap >= self._threshold and (document, item) in listed:
                    found.append(np.array([(document, *each) for each in letters]).T)
            yield np.concatenate(found, axis=1)

    def _short_texts_at(self, hits: _Hits) -> Iterator[_Near]:
        chosen = self._is_anchor[hits.entries]
        columns = (column[chosen].tolist() for column in (hits.documents, hits.entries, hits.starts, hits.origins))
        for document, entry, start, origin in zip(*columns, strict=True):
            for short in self._anchored[entry]:
                found = _texts_near(short, hits.words, start)
                if (words := sum(count for _, _, count in found)) >= short.least_words:
                    letters = [(begin - origin, end - origin) for begin, end, _ in found]
                    yield _Near(document, short.item, words / sum(count for _, count in short.texts), letters)


def _texts_near(short: ShortTexts, words: Words, start: int) -> list[tuple[int, int, int]]:
    """The texts that are near the anchor, which is at the letter `start`: their letters, and their numbers of words."""
    low, high = max(start - short.reach, 0), start + short.reach
    document = int(words.document_ends.searchsorted(start, "right"))
    low = max([low, *words.document_ends[:document][-1:].tolist()])
    high = min([high, *words.document_ends[document:][:1].tolist()])
    letters = words.letters[low:high].tobytes()
    first, end = words.bounds.searchsorted([low, high + 1])
    bounds, found = set((words.bounds[first:end] - low).tolist()), []
    for text, count in short.texts:
        if text not in letters:
            continue
        if places := [at for at in bounds if at + len(text) in bounds and letters.startswith(text, at)]:
            nearest = low + min(places, key=lambda at: (abs(low + at - start), at))
            found.append((nearest, nearest + len(text), count))
    return found


def _in_characters(letters: Spans, batch: TextBatch, decoder: Tokenizer, speller: Speller) -> Spans:
    """Spans of letters as spans of the text's characters. Each takes in the accents that follow its last letter."""
    begins, ends, before = np.zeros_like(letters.begins), np.zeros_like(letters.ends), 0
    for excerpt in batch.excerpts(decoder):
        sizes, is_accent = speller.letters_of(excerpt.text)
        totals, bounds = offsets_of(sizes), offsets_of(excerpt.text.lengths)
        lows, highs = bounds[letters.rows], bounds[letters.rows + 1]
        own = range(1) if excerpt.own is None else excerpt.own_characters()
        origins = totals[lows + own.start] - before  # of the documents, among the letters of `totals`
        firsts = totals.searchsorted(letters.begins + origins, "right") - 1
        lasts = totals.searchsorted(letters.ends + origins).clip(max=len(sizes))
        others = np.append(np.flatnonzero(~is_accent), len(sizes))
        # Each part of a long document places all that is still to come, and a later one corrects that.
        for placed, found, is_open in (
            (begins, firsts, letters.begins >= before),
            (ends, others[others.searchsorted(lasts)], letters.ends > before),
        ):
            placed[is_open] = (found.clip(lows, highs) - lows + excerpt.first_character)[is_open]
        if excerpt.own is not None:
            before += int(totals[own.stop] - totals[own.start])
            if before > letters.ends.max():
                break
    return Spans(begins, ends, letters.offsets)
