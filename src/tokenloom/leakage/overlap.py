"""How much of each benchmark item a document holds: the largest share of any one of its texts.

One pass over a document's words serves every kind of text. It finds the runs of words, the places where short texts
may be, and the letters of the runs of symbols. Only a document with such letters is spelled again, with its symbols.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Int64s, distinct, firsts_in
from tokenloom.documents import Documents
from tokenloom.leakage.item_runs import ItemRuns, Runs, ShortTexts
from tokenloom.leakage.word_runs import RunIndex
from tokenloom.scanning.words import Speller, Words

OVERLAP = np.dtype([("document", "<i8"), ("item", "<i8"), ("overlap", "<f8")])
_TELLING_LETTERS = 4  # a run of symbols with fewer may be in any document


class _Hits(NamedTuple):
    """Entries of an index that were found in one piece of text."""

    words: Words
    documents: Int64s
    entries: Int64s
    starts: Int64s


class _Search:
    """For some runs, and for `more` ranges of their letters, which are numbered after them."""

    def __init__(self, runs: Runs, speller: Speller, more: Array | None = None, context: int = 0) -> None:
        """Each hit is seen at least once with `context` letters on either side."""
        self.runs, self._speller, self._context = runs, speller, context
        spans = np.stack([runs.words.bounds[runs.firsts], runs.words.bounds[runs.ends]])
        starts, ends = spans if more is None else np.concatenate([spans, more], axis=1)
        self.index = RunIndex(runs.words.letters, starts, ends - starts)

    def hits_in(self, documents: Documents) -> Iterator[_Hits]:
        ended, carried = 0, np.zeros(0, np.uint8)
        for piece in self._speller.pieces(documents):
            words = Words.of(np.concatenate([carried, piece]))
            for within, entries, starts in self.index.found_in(words):
                yield _Hits(words, ended + within, entries, starts)
            ended, carried = ended + len(words.document_ends), words.last(self.index.longest + 2 * self._context)

    def runs_in(self, documents: Documents, hits: Iterator[_Hits] | None = None) -> tuple[Int64s, Int64s]:
        """Each document with each run that it has, once, sorted by both."""
        size = len(self.index) + 1  # a pair is one number, so that it sorts quickly
        found = [distinct(each.documents * size + each.entries) for each in hits or self.hits_in(documents)]
        document, entries = np.divmod(distinct(np.concatenate([np.zeros(0, np.int64), *found])), size)
        places, runs = self.index.runs_of(entries)
        return np.divmod(np.sort(document[places] * size + runs), size)

    def overlaps(self, document: Int64s, runs: Int64s, item_of_text: Int64s) -> Array:
        """A row for each document and text, from what `runs_in` gave."""
        document, runs = document[runs < len(self.runs.texts)], runs[runs < len(self.runs.texts)]
        texts, firsts, ends = self.runs.texts[runs], self.runs.firsts[runs], self.runs.ends[runs]
        is_first = firsts_in(document, texts)
        # A text's runs come in order, so each adds the words that lie past the end of the one before.
        added = ends - np.where(is_first, firsts, np.maximum(firsts, np.roll(ends, 1)))
        rows = np.empty(np.count_nonzero(is_first), OVERLAP)
        rows["document"], rows["item"] = document[is_first], item_of_text[texts[is_first]]
        rows["overlap"] = np.bincount(np.cumsum(is_first) - 1, added) / self.runs.judged_words[texts[is_first]]
        return rows


class OverlapFinder:
    """Gives a row for each document and item whose overlap reaches the threshold."""

    def __init__(self, items: ItemRuns, threshold: float, speller: Speller, symbol_speller: Speller | None) -> None:
        """`symbol_speller` is needed if there are runs of symbols."""
        self._threshold, self._item_of_text = threshold, items.item_of_text
        anchors = np.array([each.anchor for each in items.short_texts], np.int64).reshape(-1, 2).T
        clues = np.stack(items.letters_of_symbols)
        self._has_clues = bool((clues[1] - clues[0] >= _TELLING_LETTERS).all())
        more = np.concatenate([anchors, clues], axis=1) if self._has_clues else anchors
        context = max((each.reach for each in items.short_texts), default=0)
        self._words = _Search(items.of_words, speller, more, context)
        self._symbols = _Search(items.of_symbols, symbol_speller) if symbol_speller else None

        first_anchor = len(items.of_words.texts)
        self._first_clue = first_anchor + len(items.short_texts)
        anchored_items = np.array([each.item for each in items.short_texts], np.int64)
        self._item_of_run = np.append(items.item_of_text[items.of_words.texts], anchored_items)
        self._anchored: dict[int, list[ShortTexts]] = {}  # by the anchor's entry
        entries = self._words.index.entries_of(np.arange(first_anchor, self._first_clue))
        for entry, texts in zip(entries.tolist(), items.short_texts, strict=True):
            self._anchored.setdefault(entry, []).append(texts)
        self._is_anchor = np.zeros(len(self._words.index), np.bool_)
        self._is_anchor[entries] = True

    def __call__(self, documents: Documents) -> Array:
        near: dict[tuple[int, int], float] = {}
        hits = (self._note_short_texts(each, near) for each in self._words.hits_in(documents))
        document, runs = self._words.runs_in(documents, hits)
        found = [self._words.overlaps(document, runs, self._item_of_text)]
        found.append(np.array([(*pair, overlap) for pair, overlap in near.items()], OVERLAP))
        suspects = distinct(document[runs >= self._first_clue]) if self._has_clues else np.arange(len(documents))
        if self._symbols and len(suspects):
            place, runs = self._symbols.runs_in(documents.take(suspects) if self._has_clues else documents)
            found.append(self._symbols.overlaps(suspects[place], runs, self._item_of_text))
        rows = np.concatenate(found)
        rows = rows[rows["overlap"] >= self._threshold]
        rows = rows[np.lexsort((-rows["overlap"], rows["item"], rows["document"]))]
        return rows[firsts_in(rows["document"], rows["item"])]

    def holds_run_of(self, tokens: Array, item: int) -> bool:
        documents = Documents(tokens, np.array([0, len(tokens)]))
        _, runs = self._words.runs_in(documents)
        if item in self._item_of_run[runs[runs < self._first_clue]]:
            return True
        symbols = self._symbols
        return symbols is not None and item in self._item_of_text[symbols.runs.texts[symbols.runs_in(documents)[1]]]

    def _note_short_texts(self, hits: _Hits, overlaps: dict[tuple[int, int], float]) -> _Hits:
        chosen = self._is_anchor[hits.entries]
        columns = (column[chosen].tolist() for column in (hits.documents, hits.entries, hits.starts))
        for document, entry, start in zip(*columns, strict=True):
            for texts in self._anchored[entry]:
                if (overlap := _share_near(texts, hits.words, start)) > overlaps.get((document, texts.item), 0):
                    overlaps[document, texts.item] = overlap
        return hits


def _share_near(short: ShortTexts, words: Words, start: int) -> float:
    """Of the words of the texts, those in texts that are near the anchor, which is at the letter `start`."""
    low, high = max(start - short.reach, 0), start + short.reach
    document = int(words.document_ends.searchsorted(start, "right"))
    low = max([low, *words.document_ends[:document][-1:].tolist()])
    high = min([high, *words.document_ends[document:][:1].tolist()])
    letters = words.letters[low:high].tobytes()
    first, end = words.bounds.searchsorted([low, high + 1])
    bounds = set((words.bounds[first:end] - low).tolist())
    found = sum(
        count
        for text, count in short.texts
        if text in letters and any(at + len(text) in bounds and letters.startswith(text, at) for at in bounds)
    )
    return found / sum(count for _, count in short.texts) if found >= short.least_words else 0
