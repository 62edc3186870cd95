"""Find phrases, however the tokenizer cut them. Only documents whose tokens may spell one need be decoded.

Wherever a phrase occurs, some token holds its k-th byte. Few tokens can: they must agree with the phrase wherever they
overlap it. So one byte of each phrase is taken as its anchor, the one whose tokens are rarest in a sample of the data,
and the scan is one table look-up per token. From each token that it finds, a walk to either side checks the neighbours.
Where those tokens are so many that walks would cost more than decoding, all documents that have one are suspects.
"""

import re
from collections.abc import Iterator

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, distinct, groups, offsets_of, ranges, text_buffers
from tokenloom.arrow_buffers import as_arrow, looked_up
from tokenloom.documents import Documents
from tokenloom.scanning.stored_tokens import BATCH_TOKENS
from tokenloom.spans import Spans
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import check_ids
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer
from tokenloom.tokenization.text_map import TextMap
from tokenloom.tokenization.token_bytes import Decoding

_WALKS_AT_ONCE = 1 << 17
_STEPS_PER_TOKEN = 1  # that walks may take at worst. Most end at their first
_ANCHORS_TRIED = 48


def as_stored(phrase: str, tokenizer: Tokenizer) -> str:
    """The phrase as it is decoded from a document that had it: a tokenizer may change case, accents and spacing."""
    if not isinstance(tokenizer, HuggingFaceTokenizer) or tokenizer.special_pattern.search(phrase):
        return phrase
    if not tokenizer.pipeline.get("normalizer") and tokenizer.token_bytes.decoding is Decoding.JOINED:
        return phrase  # without building the encoder, which takes longer than a small search
    # White space at the ends of a text may be dropped or added, so a digit stands beyond any that the phrase has.
    before, after = ("0" if end.isspace() else "" for end in (phrase[0], phrase[-1]))
    ids = tokenizer.encode_exactly([before + phrase + after], parse_special_tokens=False).tokens
    if np.isin(ids, list(tokenizer.special_tokens.values())).any():  # the unknown token would match any other text
        return phrase
    return tokenizer.decode(ids).strip(" ").removeprefix(before).removesuffix(after) or phrase


class Phrases:
    """Searches for phrases, which are known by their numbers. `sample`, some of the data, decides only the speed."""

    def __init__(self, phrases: dict[int, str], tokenizer: Tokenizer, sample: Array) -> None:
        self._phrases = phrases
        # U+FFFD in decoded text stands for bytes that are not UTF-8, so no tokens spell it.
        is_joined = tokenizer.token_bytes.decoding is not Decoding.OTHER
        self._anchored = [number for number, phrase in phrases.items() if is_joined and "\ufffd" not in phrase]
        self._unanchored = sorted(set(phrases) - set(self._anchored))
        self._anchors = Anchors([phrases[n] for n in self._anchored], tokenizer, sample) if self._anchored else None

    def suspects(self, documents: Documents) -> Iterator[tuple[int, Int64s]]:
        """Each phrase with the documents that may hold it."""
        yield from ((number, np.arange(len(documents))) for number in self._unanchored)
        if self._anchors:
            pairs = [
                distinct(phrases * len(documents) + documents.offsets.searchsorted(places, "right") - 1)
                for phrases, places in self._anchors.found_in(documents.tokens)
            ]
            phrases, rows = np.divmod(distinct(np.concatenate([np.zeros(0, np.int64), *pairs])), len(documents))
            yield from ((self._anchored[phrase], rows[at]) for phrase, at in groups(phrases))

    def matches(self, text: TextMap) -> Iterator[tuple[int, Spans]]:
        """For each phrase the bytes of all its occurrences, also of those that overlap."""
        for number, rows in self.suspects(text.documents):
            phrase, (data, bounds) = self._phrases[number].encode(), text_buffers(text.texts.take(as_arrow(rows)))
            found = Spans.within(bounds, _occurrences(phrase, data.tobytes()), len(phrase))
            yield number, Spans.of(rows[found.rows], found.begins, found.ends, len(text.documents))


class Anchors:
    """Tells from tokens alone where phrases may occur.

    A placement is a way in which a token can overlap a phrase: the token, the phrase, and the byte of the phrase at
    which the token starts. That start is negative for a token that begins before the phrase does.
    """

    def __init__(self, phrases: list[str], tokenizer: Tokenizer, sample: Array) -> None:
        self._tokenizer, self._vocabulary = tokenizer, tokenizer.token_bytes
        encoded = [phrase.encode() for phrase in phrases]
        self._text = np.frombuffer(b"".join(encoded), np.uint8)
        self._lengths = np.array([len(each) for each in encoded])
        self._offsets = offsets_of(self._lengths)

        check_ids(sample, len(self._vocabulary), tokenizer.name)
        # A token that the sample lacks is rare, and is left out while anchors are compared.
        counts = np.bincount(sample.astype(np.int64), minlength=len(self._vocabulary))
        seen, every = self._bytes_of(np.flatnonzero(counts)), self._bytes_of(np.arange(len(counts)))
        placed = []
        for phrase, length in enumerate(self._lengths.tolist()):
            anchors = np.arange(0, length, -(-length // _ANCHORS_TRIED))
            tried, ids, _ = self._placements(phrase, anchors, seen)
            rarest = np.bincount(tried, counts[ids], len(anchors)).argmin()
            _, ids, starts = self._placements(phrase, anchors[rarest : rarest + 1], every)
            placed.append(np.stack([ids, np.full(len(ids), phrase), starts]))
        table = np.concatenate(placed, axis=1)
        self._placed_ids, self._placed_phrases, self._placed_starts = table[:, np.argsort(table[0], kind="stable")]
        self._placement_counts = np.bincount(self._placed_ids, minlength=len(counts))
        self._first_placements = offsets_of(self._placement_counts)
        self._is_anchor = self._placement_counts > 0

    def found_in(self, tokens: Array) -> Iterator[tuple[Int64s, Int64s]]:
        """Pairs of a phrase and a place in `tokens`. Every occurrence has one, and some may be no occurrence."""
        for first in range(0, len(tokens), BATCH_TOKENS):
            some = tokens[first : first + BATCH_TOKENS]
            check_ids(some, len(self._vocabulary), self._tokenizer.name)
            found = first + np.flatnonzero(looked_up(self._is_anchor, some))
            counts = np.bincount(tokens[found].astype(np.int64), minlength=len(self._vocabulary))
            steps = np.bincount(self._placed_phrases, counts[self._placed_ids], len(self._lengths)) * self._lengths
            is_walked = steps <= _STEPS_PER_TOKEN * len(some)
            for phrase in np.flatnonzero(~is_walked).tolist():
                is_its_anchor = np.zeros_like(self._is_anchor)
                is_its_anchor[self._placed_ids[self._placed_phrases == phrase]] = True
                places = found[is_its_anchor[tokens[found]]]
                yield np.full(len(places), phrase), places
            if is_walked.any():
                walks = np.cumsum(self._placement_counts[tokens[found]])
                for anchors in np.split(found, np.flatnonzero(np.diff(walks // _WALKS_AT_ONCE)) + 1):
                    yield self._walk(tokens, anchors, is_walked)

    def _bytes_of(self, ids: Int64s) -> tuple[Int64s, Int64s, Int64s]:
        """Each byte of these tokens as an id and a place in that token, ordered by value; and each value's first."""
        lengths = self._vocabulary.lengths[ids]
        owners, places = np.repeat(ids, lengths), ranges(np.zeros_like(ids), lengths)
        values = self._vocabulary.data[self._vocabulary.offsets[owners] + places]
        order = np.argsort(values, kind="stable")
        return owners[order], places[order], offsets_of(np.bincount(values, minlength=256))

    def _placements(
        self, phrase: int, anchors: Int64s, among: tuple[Int64s, Int64s, Int64s]
    ) -> tuple[Int64s, Int64s, Int64s]:
        """Every way for a token to hold one of these bytes of a phrase: the place in `anchors`, the id, the start."""
        owners, places, firsts = among
        values = self._text[self._offsets[phrase] + anchors].astype(np.int64)
        counts = np.diff(firsts)[values]
        tried, chosen = np.repeat(np.arange(len(anchors)), counts), ranges(firsts[values], counts)
        ids, starts = owners[chosen], anchors[tried] - places[chosen]
        fits = self._fit(ids, np.full(len(ids), phrase), starts)
        return tried[fits], ids[fits], starts[fits]

    def _fit(self, ids: Array, phrases: Int64s, starts: Int64s) -> Bools:
        """Whether each token agrees with its phrase wherever they overlap."""
        low = np.maximum(starts, 0)
        sizes = np.minimum(starts + self._vocabulary.lengths[ids], self._lengths[phrases]) - low
        in_tokens, in_phrases = self._vocabulary.offsets[ids] + low - starts, self._offsets[phrases] + low
        fits, undecided, compared = np.ones(len(ids), np.bool_), np.flatnonzero(sizes), 0
        while len(undecided):
            ours, theirs = in_tokens[undecided] + compared, in_phrases[undecided] + compared
            fits[undecided] = agree = self._vocabulary.data[ours] == self._text[theirs]
            compared += 1
            undecided = undecided[agree & (sizes[undecided] > compared)]
        return fits

    def _walk(self, tokens: Array, anchors: Int64s, is_walked: Bools) -> tuple[Int64s, Int64s]:
        """Grow each placement of these tokens by a token at a time, until it holds its phrase or disagrees with it.

        Returns the phrase and the first token of those that hold.
        """
        ids, lengths = tokens[anchors], self._vocabulary.lengths
        placements = ranges(self._first_placements[ids], self._placement_counts[ids])
        begins = np.repeat(anchors, self._placement_counts[ids])
        phrases, starts = self._placed_phrases[placements], self._placed_starts[placements]
        # Tokens `[begin, end)` agree with bytes `[start, stop)` of the phrase.
        walks = np.stack([phrases, begins, begins + 1, starts, starts + lengths[tokens[begins]]])
        walks, whole = walks[:, is_walked[phrases]], [walks[:2, :0]]
        while walks.shape[1]:
            phrases, begins, ends, starts, stops = walks
            goes_left = starts > 0
            is_whole = ~goes_left & (stops >= self._lengths[phrases])
            whole.append(walks[:2, is_whole])
            neighbours = np.where(goes_left, begins - 1, ends)
            ids = tokens[neighbours.clip(0, len(tokens) - 1)].clip(0, len(lengths) - 1)
            places = np.where(goes_left, starts - lengths[ids], stops)
            going = np.flatnonzero(~is_whole & (neighbours >= 0) & (neighbours < len(tokens)))
            going = going[self._fit(ids[going], phrases[going], places[going])]
            neighbours, places, walks = neighbours[going], places[going], walks[:, going]
            walks[1], walks[2] = np.minimum(walks[1], neighbours), np.maximum(walks[2], neighbours + 1)
            walks[3], walks[4] = np.minimum(walks[3], places), np.maximum(walks[4], places + lengths[ids[going]])
        phrases, begins = np.concatenate(whole, axis=1)
        return phrases, begins


def _occurrences(phrase: bytes, text: bytes) -> Int64s:
    """Where each starts. Those that overlap by all but the phrase's period, as in "0 0 0", are found in one step."""
    period = next(step for step in range(1, len(phrase) + 1) if phrase.startswith(memoryview(phrase)[step:]))
    chain = re.compile(b"%s(?:%s)*+" % (re.escape(phrase), re.escape(phrase[-period:])))
    spans, place = [], 0
    while found := chain.search(text, place):
        spans.append(found.span())
        place = found.end() - len(phrase) + 1
    begins, ends = np.array(spans, np.int64).reshape(-1, 2).T
    counts = (ends - begins - len(phrase)) // period + 1
    return np.repeat(begins, counts) + period * ranges(np.zeros_like(begins), counts)
