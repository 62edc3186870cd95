"""How much of each benchmark item a document holds.

An item is cut where one of its fields ends, and round the text that it shares with many other items. Each stretch that
remains gives every run of `words` words in it; a shorter one is a run as a whole; a very short one gives none. The
overlap of a document with an item is the share of the words of those stretches that lie in runs which the document has.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from tokenloom.arrays import Array, Bools, Int64s, offsets_of, ranges
from tokenloom.curation.sorted_rows import distinct, firsts_in
from tokenloom.curation.word_runs import RunIndex, hashes_of
from tokenloom.curation.words import Speller, Words
from tokenloom.documents import Documents

OVERLAP = np.dtype([("document", "<i8"), ("item", "<i8"), ("overlap", "<f8")])


class Rules(NamedTuple):
    words: int  # in a run
    min_words: int  # in a stretch that is worth matching, and in a run that can be common
    common: int  # text that so many different items have does not count
    threshold: float  # the least overlap that is reported


@dataclass(frozen=True)
class Items:
    """The words of one benchmark. Each document of `words` is a field of an item."""

    words: Words
    item_of_field: Int64s
    count: int


class _Runs(NamedTuple):
    """Of one benchmark."""

    items: Int64s  # run k is of this item, and is words `[firsts[k], ends[k])` of the benchmark
    firsts: Int64s
    ends: Int64s
    judged_words: Int64s  # per item
    same_as: Int64s  # per item: the first with the same letters. Only that one has runs


def _runs_of(items: Items, rules: Rules) -> _Runs:
    words = items.words
    field_of_word = words.document_ends.searchsorted(words.bounds[:-1], "right")
    item_of_word = items.item_of_field[field_of_word]
    same_as = _first_of_same(words, item_of_word.searchsorted(np.arange(items.count + 1)))
    counts = same_as[item_of_word] == item_of_word
    counts &= ~_is_common(words, item_of_word, counts, rules)

    firsts, lengths = _stretches(counts, field_of_word, rules.min_words)
    # An item whose fields are each too short may be long enough with them joined.
    counts &= ~np.isin(item_of_word, item_of_word[firsts])
    joined_firsts, joined_lengths = _stretches(counts, item_of_word, rules.min_words)
    order = np.argsort(np.append(firsts, joined_firsts))
    firsts, lengths = np.append(firsts, joined_firsts)[order], np.append(lengths, joined_lengths)[order]

    run_lengths = np.minimum(lengths, rules.words)
    runs = ranges(firsts, lengths - run_lengths + 1)
    judged_words = np.bincount(item_of_word[firsts], lengths, items.count).astype(np.int64)
    ends = runs + np.repeat(run_lengths, lengths - run_lengths + 1)
    return _Runs(item_of_word[runs], runs, ends, judged_words, same_as)


def _first_of_same(words: Words, first_words: Int64s) -> Int64s:
    letters, firsts = words.letters.data, dict[bytes, int]()
    bounds = itertools.pairwise(words.bounds[first_words].tolist())
    hashes = (xxhash.xxh3_128_digest(letters[begin:end]) for begin, end in bounds)
    return np.array([firsts.setdefault(each, item) for item, each in enumerate(hashes)], np.int64)


def _is_common(words: Words, item_of_word: Int64s, counts: Bools, rules: Rules) -> Bools:
    """Which words lie in a run of `min_words` that `common` or more items have."""
    stretches, lengths = _stretches(counts, item_of_word, rules.min_words)
    firsts = ranges(stretches, lengths - rules.min_words + 1)
    starts = words.bounds[firsts]
    hashes = hashes_of(words.letters, starts, words.bounds[firsts + rules.min_words] - starts)
    order = np.argsort(hashes, kind="stable")
    hashes, firsts = hashes[order], firsts[order]
    run = np.cumsum(firsts_in(hashes)) - 1
    items_with_run = np.bincount(run[firsts_in(hashes, item_of_word[firsts])])
    common, size = firsts[items_with_run[run] >= rules.common], len(counts) + 1
    covering = np.cumsum(np.bincount(common, minlength=size) - np.bincount(common + rules.min_words, minlength=size))
    return covering[:-1] > 0


def _stretches(counts: Bools, owners: Int64s, shortest: int) -> tuple[Int64s, Int64s]:
    """The first word and the length of each unbroken stretch of words that count and have one owner."""
    firsts = np.flatnonzero(firsts_in(owners, counts))
    lengths = np.diff(firsts, append=len(counts))
    is_kept = counts[firsts] & (lengths >= shortest)
    return firsts[is_kept], lengths[is_kept]


class OverlapFinder:
    """Gives a row for each document and item whose overlap reaches the threshold. Items count on across benchmarks.

    Of items with the same letters, rows name the first.
    """

    def __init__(self, benchmarks: list[Items], rules: Rules, speller: Speller) -> None:
        self._speller, self._threshold = speller, rules.threshold
        self.item_bounds = offsets_of([items.count for items in benchmarks])
        letter_bounds = offsets_of([len(items.words.letters) for items in benchmarks])
        runs, starts, lengths = [], [], []
        for items, first_item, first_letter in zip(benchmarks, self.item_bounds, letter_bounds, strict=False):
            own, bounds = _runs_of(items, rules), items.words.bounds
            runs.append(own._replace(items=own.items + first_item, same_as=own.same_as + first_item))
            starts.append(bounds[own.firsts] + first_letter)
            lengths.append(bounds[own.ends] - bounds[own.firsts])
        self._runs = _Runs(*map(np.concatenate, zip(*runs, strict=True)))
        self.same_as = self._runs.same_as
        self.is_judged = self._runs.judged_words[self.same_as] > 0
        letters = np.concatenate([items.words.letters for items in benchmarks])
        self._index = RunIndex(letters, np.concatenate(starts), np.concatenate(lengths))

    def __call__(self, documents: Documents) -> Array:
        document, runs = self._runs_in(documents)
        items, firsts, ends = self._runs.items[runs], self._runs.firsts[runs], self._runs.ends[runs]
        is_first = firsts_in(document, items)
        # An item's runs come in order, so each adds the words that lie past the end of the one before.
        added = ends - np.where(is_first, firsts, np.maximum(firsts, np.roll(ends, 1)))
        rows = np.empty(np.count_nonzero(is_first), OVERLAP)
        rows["document"], rows["item"] = document[is_first], items[is_first]
        rows["overlap"] = np.bincount(np.cumsum(is_first) - 1, added) / self._runs.judged_words[rows["item"]]
        return rows[rows["overlap"] >= self._threshold]

    def holds_run_of(self, tokens: Array, item: int) -> bool:
        _, runs = self._runs_in(Documents(tokens, np.array([0, len(tokens)])))
        return item in self._runs.items[runs]

    def _runs_in(self, documents: Documents) -> tuple[Int64s, Int64s]:
        """Each document with each run that it has, once, sorted by both."""
        size = len(self._runs.items) + 1  # a pair is one number, so that it sorts quickly
        found, ended, carried = [np.zeros(0, np.int64)], 0, np.zeros(0, np.uint8)
        for piece in self._speller.pieces(documents):
            words = Words.of(np.concatenate([carried, piece]))
            found += [distinct((ended + within) * size + entries) for within, entries in self._index.found_in(words)]
            ended, carried = ended + len(words.document_ends), words.last(self._index.longest)
        document, entries = np.divmod(distinct(np.concatenate(found)), size)
        places, runs = self._index.runs_of(entries)
        return np.divmod(np.sort(document[places] * size + runs), size)
