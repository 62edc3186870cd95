"""What a document must hold for a benchmark's item to have leaked.

An item is a list of texts: its fields, and the members of those that are lists. Any one of them can make a leak.

- Most texts are cut round the words that they share with many other items. Each stretch that remains gives every run
  of `words` words in it, and a shorter one is a run as a whole.
- A whole text that several items have, such as a stock answer, makes no leak alone.
- A text that a template made is one long run, since other instances of the template have any part of it.
- In a text that says more in symbols than in words, or a template's with a formula, each symbol counts as a word.
- Texts that are too short for any of this, such as a brief question and its choices, are looked for near one another.

Items may have tens of millions of words, so places among them are 32-bit, and most work is done a block at a time.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow.compute as pc
import xxhash

from tokenloom.arrays import Array, Bools, Int64s, firsts_in, numbers_in_blocks, offsets_of, ranges
from tokenloom.arrow_buffers import as_flags, strings_over
from tokenloom.leakage.word_runs import AT_ONCE, hashes_of_ranges
from tokenloom.scanning.words import PADDING, Words

_PHRASE_WORDS = 4  # the slots of a template may leave no longer run for its items to share
_ODD = np.uint64(0x2545F4914F6CDD1D)
_LABEL_LETTERS = 24  # room before each short text for a label such as "Option B:", or for markup


class Rules(NamedTuple):
    words: int  # in a run
    min_words: int  # in a stretch that is worth matching, and in a run that can be common
    common: int  # text that so many different items have does not count
    threshold: float  # the least overlap that is reported


@dataclass(frozen=True)
class Items:
    """The items of one benchmark or several. Each document of `words` is a text, and each symbol is a word."""

    words: Words
    item_of_text: Int64s
    is_listed: Bools  # per text: whether it is one of several in its field
    count: int

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        sizes, counts = offsets_of([part.words.bounds[-1] for part in parts]), offsets_of([p.count for p in parts])
        shifted = list(zip((part.words for part in parts), sizes.tolist(), strict=False))
        words = Words(
            np.concatenate([*(words.letters[:-PADDING] for words, _ in shifted), np.zeros(PADDING, np.uint8)]),
            np.concatenate([[0], *(words.bounds[1:] + size for words, size in shifted)], dtype=np.int32),
            np.concatenate([words.document_ends + size for words, size in shifted]),
        )
        item_of_text = np.concatenate([part.item_of_text + first for part, first in zip(parts, counts, strict=False)])
        return cls(words, item_of_text, np.concatenate([part.is_listed for part in parts]), int(counts[-1]))


class Runs(NamedTuple):
    """Run k is words `[firsts[k], ends[k])` of `words`, in the text `texts[k]`. They ascend."""

    words: Words
    texts: Array
    firsts: Array
    ends: Array
    judged_words: Int64s  # per text: how many its runs cover


class ShortTexts(NamedTuple):
    """The short texts of one item, which a document may hold in any order and with labels between them."""

    item: int
    anchor: tuple[int, int]  # the range of letters of the one that is looked up. The others must be near it
    texts: list[tuple[bytes, int]]  # the letters of each, and its number of words
    least_words: int  # fewer are no match

    @property
    def reach(self) -> int:
        """The letters on either side of the anchor that are near it."""
        return sum(len(letters) + _LABEL_LETTERS for letters, _ in self.texts)


class ItemRuns:
    """All that is looked for: runs `of_words`, runs `of_symbols`, and `short_texts`.

    Of items that are the same, only the first is looked for. `same_as` has its number for each item.
    `benchmark_of_item` keeps benchmarks apart: what is common in one is not so in another.
    """

    def __init__(self, items: Items, benchmark_of_item: Int64s, rules: Rules) -> None:
        self.item_of_text, self.same_as = items.item_of_text, _first_of_same(items, benchmark_of_item)
        is_wanted = self.same_as[items.item_of_text] == items.item_of_text
        is_symbol, is_prose = _kinds_of(items.words)
        bare, bare_bounds = _without(items.words, is_symbol)
        plain = _Texts(bare, items, benchmark_of_item, is_wanted, rules)

        # A hyphen or a bracket beside a word of prose is only punctuation.
        symbols = _counts(is_symbol & ~np.roll(is_prose, 1) & ~np.roll(is_prose, -1), _text_bounds(items.words))
        own_prose = plain.count(is_prose[~is_symbol] & ~plain.is_common)
        is_templated = plain.are_templated()
        is_symbolic = is_wanted & np.where(is_templated, symbols > 0, (symbols > own_prose) & (own_prose < rules.words))

        self.of_words = plain.runs(is_wanted & ~is_symbolic, is_templated, rules.words)
        none = np.zeros(0, np.int32)
        self.of_symbols = Runs(items.words, none, none, none, np.zeros(len(is_wanted), np.int64))
        if is_symbolic.any():
            with_symbols = _Texts(items.words, items, benchmark_of_item, is_wanted, rules)
            # A symbol says less than a word, so these runs are longer.
            self.of_symbols = with_symbols.runs(is_symbolic, is_templated, 2 * rules.words)
        # The letters of each run of symbols, as a range of those of `of_words`.
        self.letters_of_symbols = bare_bounds[self.of_symbols.firsts], bare_bounds[self.of_symbols.ends]

        is_judged = self.of_words.judged_words + self.of_symbols.judged_words > 0
        self.short_texts = list(_short_texts(plain, is_wanted & ~is_judged, items.item_of_text, rules))
        judged = [*items.item_of_text[is_judged].tolist(), *(each.item for each in self.short_texts)]
        self.is_judged = np.isin(self.same_as, judged)


def _first_of_same(items: Items, benchmark_of_item: Int64s) -> Int64s:
    ends = np.append(0, items.words.document_ends)[items.item_of_text.searchsorted(np.arange(items.count + 1))]
    letters, firsts = items.words.letters.data, dict[object, int]()
    hashes = (xxhash.xxh3_128_digest(letters[begin:end]) for begin, end in itertools.pairwise(ends.tolist()))
    keys = zip(benchmark_of_item.tolist(), hashes, strict=True)
    return np.array([firsts.setdefault(key, item) for item, key in enumerate(keys)], np.int64)


def _kinds_of(words: Words) -> tuple[Bools, Bools]:
    """Which words are symbols, and which are prose: over two letters, and no digit."""
    is_symbol, is_prose = np.zeros((2, len(words.bounds) - 1), np.bool_)
    for first in range(0, len(is_symbol), AT_ONCE):
        bounds = words.bounds[first : first + AT_ONCE + 1].astype(np.int64)
        spelled = strings_over(words.letters, bounds)
        is_symbol[first : first + AT_ONCE] = ~as_flags(pc.utf8_is_alnum(spelled))
        is_prose[first : first + AT_ONCE] = as_flags(pc.utf8_is_alpha(spelled)) & (np.diff(bounds) > 2)
    return is_symbol, is_prose


def _text_bounds(words: Words) -> Int64s:
    """The first word of each text, and the end of the last."""
    return words.bounds.searchsorted(np.append(0, words.document_ends).astype(words.bounds.dtype))


def _totals(values: Array) -> Array:
    """As `offsets_of`, in half the room."""
    totals = np.zeros(len(values) + 1, np.int32)
    totals[1:] = values
    return np.cumsum(totals, out=totals)


def _counts(flags: Bools, bounds: Int64s) -> Int64s:
    return np.diff(_totals(flags)[bounds]).astype(np.int64)


def _without(words: Words, is_dropped: Bools) -> tuple[Words, Array]:
    """The other words, and the place among their letters of each of the old bounds."""
    if not is_dropped.any():
        return words, words.bounds
    lengths = np.diff(words.bounds)
    is_kept = np.ones(len(words.letters), np.bool_)
    is_kept[ranges(words.bounds[:-1][is_dropped], lengths[is_dropped])] = False
    lengths[is_dropped] = 0
    moved = _totals(lengths)
    ends = moved[_text_bounds(words)[1:]].astype(np.int64)
    return Words(words.letters[is_kept], moved[np.append(~is_dropped, True)], ends), moved


class _Texts:
    """The words of all texts, and which of them the wanted texts share."""

    def __init__(self, words: Words, items: Items, benchmark_of_item: Int64s, is_wanted: Bools, rules: Rules) -> None:
        self.words, self._items, self._is_wanted, self._rules = words, items, is_wanted, rules
        self._benchmark_of_text = benchmark_of_item[items.item_of_text].astype(np.uint64)
        self.bounds = _text_bounds(words)
        self.lengths = np.diff(self.bounds)
        self._text_of_word = np.repeat(np.arange(len(is_wanted), dtype=np.int32), self.lengths)
        self._common_runs, self._sharers = self._shared_runs(rules.min_words)
        self.is_common = self._covered(self._common_runs, rules.min_words)
        self.is_stock = self._are_stock()

    def count(self, flags: Bools) -> Int64s:
        """How many of each text's words are flagged."""
        return _counts(flags, self.bounds)

    def sharers_of(self, firsts: Int64s, ends: Int64s) -> Array:
        """For each of these ascending ranges of words, how many items have one with the same letters."""
        starts = self.words.bounds[firsts]
        hashes = hashes_of_ranges(self.words.letters, starts, self.words.bounds[ends] - starts)
        return self._items_with(self._text_of_word[firsts], lambda block: (block, hashes[block]))

    def _items_with(self, texts: Array, hashes_in: Callable[[Int64s], tuple[Int64s, Array]]) -> Array:
        """For each place in the ascending `texts`, how many items of its benchmark have its hash.

        `hashes_in` gives those of some places that have a hash, and their hashes. The others count 0.
        """
        # Each hash makes room for its place in its low bits, since a plain sort is far quicker than `argsort`.
        bits, keys, count = np.uint64(len(texts).bit_length()), np.empty(len(texts), np.uint64), 0
        for places, hashes in map(hashes_in, numbers_in_blocks(len(texts), AT_ONCE)):
            keys[count:][: len(places)] = (hashes ^ self._benchmark_of_text[texts[places]]) << bits | places.view("u8")
            count += len(places)
        keys, low_bits = keys[:count], (np.uint64(1) << bits) - np.uint64(1)
        keys.sort()
        sharers = np.zeros(len(texts), np.int32)
        for block in np.split(keys, keys.searchsorted(keys[AT_ONCE::AT_ONCE] & ~low_bits)):  # between two hashes
            hashes, places = block >> bits, (block & low_bits).view(np.int64)
            is_first = firsts_in(hashes)
            shared = np.flatnonzero(~is_first | ~np.roll(is_first, -1))
            group, items = np.cumsum(is_first[shared]) - 1, self._items.item_of_text[texts[places[shared]]]
            sharers[places] = 1
            sharers[places[shared]] = np.bincount(group[firsts_in(group, items)])[group]
        return sharers

    def _are_stock(self) -> Bools:
        """Which texts several items have whole. That says more than a shared run, so half as many are enough."""
        _, size_of, counts = np.unique(np.diff(self.words.bounds[self.bounds]), return_inverse=True, return_counts=True)
        # A long text is slow to hash, and seldom has the size of another.
        texts = np.flatnonzero(self._is_wanted & (self.lengths > 0) & (counts[size_of] > 1))
        is_stock = np.zeros(len(self.lengths), np.bool_)
        is_stock[texts] = self.sharers_of(self.bounds[texts], self.bounds[texts + 1]) >= max(self._rules.common / 2, 2)
        return is_stock

    def are_templated(self) -> Bools:
        """Which texts have few words that are not in phrases which many items share."""
        phrase = min(_PHRASE_WORDS, self._rules.min_words)
        is_stock = self._covered(self._shared_runs(phrase)[0], phrase)
        is_number = self.words.letters[self.words.bounds[:-1]] <= ord("9")
        is_stock |= is_number & np.repeat(self.count(is_stock) > 0, self.lengths)  # they are what most slots hold
        firsts, lengths = self._stretches(~self.is_common)
        texts, stock = self._text_of_word[firsts], _totals(is_stock)
        own = np.bincount(texts, lengths, len(self.lengths))
        novel = own - np.bincount(texts, stock[firsts + lengths] - stock[firsts], len(self.lengths))
        return (2 * novel <= own) & (novel < 2 * self._rules.words)

    def runs(self, chosen: Bools, is_templated: Bools, size: int) -> Runs:
        """The runs of the chosen texts. A listed choice is often a stock phrase, so it must be a whole run long."""
        chosen = chosen & ~self.is_stock
        chosen &= self.lengths >= np.where(self._items.is_listed, self._rules.words, self._rules.min_words)
        firsts, lengths = self._stretches(np.repeat(chosen & ~is_templated, self.lengths) & ~self.is_common)
        core_firsts, core_ends = self._cores(np.flatnonzero(chosen & is_templated), size)

        sizes = np.append(np.minimum(lengths, size), core_ends - core_firsts)
        firsts, lengths = np.append(firsts, core_firsts), np.append(lengths, core_ends - core_firsts)
        judged_words = np.bincount(self._text_of_word[firsts], lengths, len(chosen)).astype(np.int64)
        order = np.argsort(firsts)
        counts = (lengths - sizes + 1)[order]
        runs = np.repeat((firsts[order] - offsets_of(counts)[:-1]).astype(np.int32), counts)
        runs += np.arange(len(runs), dtype=np.int32)
        ends = runs + np.repeat(sizes[order].astype(np.int32), counts)
        return Runs(self.words, np.repeat(self._text_of_word[firsts[order]], counts), runs, ends, judged_words)

    def _cores(self, texts: Int64s, size: int) -> tuple[Int64s, Int64s]:
        """Each text without the opening and ending that all of its template's items have, unless it is common."""
        most, owners = np.zeros(len(self.lengths), np.int64), self._text_of_word[self._common_runs]
        np.maximum.at(most, owners, self._sharers)
        is_fixed = self._covered(self._common_runs[self._sharers >= 0.9 * most[owners]], self._rules.min_words)
        is_varying = ~is_fixed & np.repeat(np.isin(np.arange(len(self.lengths)), texts), self.lengths)
        varying = np.concatenate([[-1], np.flatnonzero(is_varying), [len(is_fixed)]])
        lows, highs = self.bounds[texts], self.bounds[texts + 1]
        firsts, ends = varying[varying.searchsorted(lows)], varying[varying.searchsorted(highs) - 1] + 1
        firsts, ends = np.where(firsts < ends, firsts, lows), np.where(firsts < ends, ends, highs)
        # A lone slot means nothing without the words round it.
        is_short = ends - firsts < self._rules.min_words
        wider = np.maximum(np.minimum((firsts + ends - size) // 2, highs - size), lows)
        firsts, ends = np.where(is_short, wider, firsts), np.where(is_short, np.minimum(wider + size, highs), ends)
        is_own = self.sharers_of(firsts, ends) < self._rules.common
        return firsts[is_own], ends[is_own]

    def _shared_runs(self, size: int) -> tuple[Int64s, Array]:
        """The first word of each run of `size` that is common, and how many items have it."""

        def hashes_in(block: Int64s) -> tuple[Int64s, Array]:
            texts = self._text_of_word[block]
            firsts = block[self._is_wanted[texts] & (block + size <= self.bounds[texts + 1])]
            bounds = self.words.bounds[block[0] : block[-1] + size + 1]
            of_words = hashes_of_ranges(self.words.letters, bounds[:-1], np.diff(bounds))
            hashes = np.zeros(max(len(of_words) - size + 1, 0), np.uint64)
            for step in range(size if len(firsts) else 0):
                hashes *= _ODD
                hashes += of_words[step : step + len(hashes)]
            return firsts, hashes[firsts - block[0]]

        sharers = self._items_with(self._text_of_word, hashes_in)
        firsts = np.flatnonzero(sharers >= self._rules.common)
        return firsts, sharers[firsts]

    def _covered(self, firsts: Int64s, size: int) -> Bools:
        """Which words lie in runs of `size` that start at these."""
        is_covered = np.zeros(len(self._text_of_word), np.bool_)
        for step in range(size if len(firsts) else 0):
            is_covered[firsts + step] = True
        return is_covered

    def _stretches(self, counts: Bools) -> tuple[Int64s, Int64s]:
        """The first word and the length of each long stretch of words that count and are in one text."""
        firsts = np.flatnonzero(firsts_in(self._text_of_word, counts))
        lengths = np.diff(firsts, append=len(counts))
        is_kept = counts[firsts] & (lengths >= self._rules.min_words)
        return firsts[is_kept], lengths[is_kept]


def _short_texts(texts: _Texts, is_short: Bools, item_of_text: Int64s, rules: Rules) -> Iterator[ShortTexts]:
    """Each item's short texts before its first long one. The choices after a long question would prove nothing."""
    longer = offsets_of(~is_short)
    firsts, ends = (item_of_text.searchsorted(item_of_text, side) for side in ("left", "right"))
    chosen = np.flatnonzero((longer[1:] == longer[firsts]) & (texts.lengths > 0))
    lengths, edges = texts.lengths.tolist(), texts.words.bounds[texts.bounds].tolist()
    for item, group in itertools.groupby(chosen.tolist(), item_of_text.__getitem__):
        every = list(group)
        own = [text for text in every if lengths[text] < rules.min_words or not texts.is_stock[text]]  # no instruction
        if (words := sum(lengths[text] for text in own)) >= rules.min_words:
            least = min(words, rules.words)
        elif longer[ends[every[0]]] == longer[firsts[every[0]]]:  # the item has nothing else to be known by
            own, least = every, sum(lengths[text] for text in every)
        else:
            continue
        if least >= rules.min_words:
            anchor = max(own, key=lambda text: (not texts.is_stock[text], edges[text + 1] - edges[text]))
            found = [(texts.words.letters[edges[text] : edges[text + 1]].tobytes(), lengths[text]) for text in own]
            yield ShortTexts(int(item), (edges[anchor], edges[anchor + 1]), found, least)
