"""Find phrases in tokens, however the tokenizer cut them, without decoding.

Wherever a phrase occurs, some token holds its k-th byte. Few tokens can: they must agree with the phrase wherever they
overlap it. So one byte of each phrase is taken as its anchor, the one whose tokens are rarest in a sample of the data,
and the scan is one table look-up per token. From each token that it finds, a walk to either side checks the neighbours.
Where those tokens are so many that the walks would cover the same ground again and again, the text is spelled instead.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, offsets_of, ranges
from tokenloom.arrow_buffers import take_runs
from tokenloom.documents import Documents
from tokenloom.scanning.stored_tokens import BATCH_TOKENS, looked_up
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import check_ids
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer
from tokenloom.tokenization.token_bytes import Decoding

_WALKS_AT_ONCE = 1 << 17
_SPELLED_AT_ONCE = 1 << 17
_STEPS_PER_TOKEN = 4  # that walks may take at worst. Most end at their first
_ANCHORS_TRIED = 48
_LEADING_TOKENS = 8  # decoders drop spaces only at the very start of a text


class Matches(NamedTuple):
    """Phrase `phrases[k]` lies within tokens `[begins[k], ends[k])` of a batch, all of one document."""

    phrases: Int64s
    begins: Int64s
    ends: Int64s

    def where(self, chosen: Bools) -> "Matches":
        return Matches(*(column[chosen] for column in self))


class Matcher(Protocol):
    def matches(self, documents: Documents) -> Iterator[Matches]:
        """Every occurrence, a part at a time and in no particular order."""


class Markers(NamedTuple):
    """The runs of ids that may have been put before and after a document. They are no part of its text."""

    before: set[tuple[int, ...]]
    after: set[tuple[int, ...]]

    def text_of(self, documents: Documents, chosen: Int64s) -> tuple[Int64s, Int64s]:
        """The tokens at which the text of each of these documents begins and ends."""
        firsts, ends = documents.offsets[chosen], documents.offsets[chosen + 1]

        def size_of(ids: tuple[int, ...], starts: Int64s) -> Int64s:
            tokens = documents.tokens.take(starts[:, None] + np.arange(len(ids)), mode="clip")
            return np.where((ends - firsts >= len(ids)) & (tokens == ids).all(axis=1), len(ids), 0)

        none = np.zeros_like(firsts)
        opening = np.max([none, *(size_of(ids, firsts) for ids in self.before)], axis=0)
        return firsts + opening, ends - np.max([none, *(size_of(ids, ends - len(ids)) for ids in self.after)], axis=0)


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


def text_matcher(phrases: dict[int, str], tokenizer: Tokenizer, markers: Markers, sample: Array) -> Matcher:
    """`phrases` are by their numbers. `sample` is some of the data's tokens, and decides only the speed."""
    # U+FFFD in decoded text stands for bytes that are not UTF-8, so no tokens spell it.
    if tokenizer.token_bytes.decoding is Decoding.OTHER or any("\ufffd" in each for each in phrases.values()):
        return DecodingMatcher(phrases, tokenizer, markers)
    return AnchoredMatcher(phrases, tokenizer, markers, sample)


def document_of(documents: Documents, positions: Int64s) -> Int64s:
    return documents.offsets.searchsorted(positions, "right") - 1


class IdMatcher(NamedTuple):
    """Runs of token ids."""

    runs: dict[int, list[int]]

    def matches(self, documents: Documents) -> Iterator[Matches]:
        tokens = documents.tokens
        for number, ids in self.runs.items():
            places = len(tokens) - len(ids) + 1
            for first in range(0, places, BATCH_TOKENS):
                begins = first + np.flatnonzero(tokens[first : min(first + BATCH_TOKENS, places)] == ids[0])
                for distance, wanted in enumerate(ids[1:], start=1):
                    begins = begins[tokens[begins + distance] == wanted]
                begins = begins[begins + len(ids) <= documents.offsets[document_of(documents, begins) + 1]]
                yield Matches(np.full(len(begins), number), begins, begins + len(ids))


class DecodingMatcher(NamedTuple):
    """The slow way, for text that is not its tokens' bytes back to back. A match is given as its whole document."""

    phrases: dict[int, str]
    tokenizer: Tokenizer
    markers: Markers

    def matches(self, documents: Documents) -> Iterator[Matches]:
        check_ids(documents.tokens, self.tokenizer.vocab_size, self.tokenizer.name)
        for begin, end in zip(*self.markers.text_of(documents, np.flatnonzero(documents.lengths)), strict=True):
            text = self.tokenizer.decode(documents.tokens[begin:end])
            numbers = np.repeat(list(self.phrases), [text.count(phrase) for phrase in self.phrases.values()])
            if len(numbers):
                yield Matches(numbers, np.full(len(numbers), begin), np.full(len(numbers), end))


class AnchoredMatcher:
    """A placement is a token with a phrase and a start: the byte of the phrase at which the token's first would lie.

    The start is negative for a token that begins before the phrase does.
    """

    def __init__(self, phrases: dict[int, str], tokenizer: Tokenizer, markers: Markers, sample: Array) -> None:
        self._markers = markers
        self._phrases, self._tokenizer, self._vocabulary = phrases, tokenizer, tokenizer.token_bytes
        encoded = [phrase.encode() for phrase in phrases.values()]
        self._text = np.frombuffer(b"".join(encoded), np.uint8)
        self._lengths = np.array([len(each) for each in encoded])
        self._offsets = offsets_of(self._lengths)

        check_ids(sample, len(self._vocabulary), tokenizer.name)
        # A token that the sample lacks is rare, and is left out while anchors are compared.
        counts = np.bincount(sample.astype(np.int64), minlength=len(self._vocabulary))
        seen, every = self._bytes_of(np.flatnonzero(counts)), self._bytes_of(np.arange(len(counts)))
        placed, self._anchor_bytes = [], []
        for phrase, length in enumerate(self._lengths.tolist()):
            anchors = np.arange(0, length, -(-length // _ANCHORS_TRIED))
            tried, ids, _ = self._placements(phrase, anchors, seen)
            rarest = np.bincount(tried, counts[ids], len(anchors)).argmin()
            _, ids, starts = self._placements(phrase, anchors[rarest : rarest + 1], every)
            self._anchor_bytes.append(int(anchors[rarest]))
            placed.append(np.stack([ids, np.full(len(ids), phrase), starts]))
        table = np.concatenate(placed, axis=1)
        self._placed_ids, self._placed_phrases, self._placed_starts = table[:, np.argsort(table[0], kind="stable")]
        self._placement_counts = np.bincount(self._placed_ids, minlength=len(counts))
        self._first_placements = offsets_of(self._placement_counts)
        self._is_anchor = self._placement_counts > 0

    def matches(self, documents: Documents) -> Iterator[Matches]:
        tokens, numbers = documents.tokens, np.array(list(self._phrases))
        for first in range(0, len(tokens), BATCH_TOKENS):
            for matches in self._anchored_in(tokens, first, min(first + BATCH_TOKENS, len(tokens))):
                yield self._within_texts(matches._replace(phrases=numbers[matches.phrases]), documents)

    def _anchored_in(self, tokens: Array, first: int, end: int) -> Iterator[Matches]:
        """The matches whose anchor is in tokens `[first, end)`."""
        check_ids(tokens[first:end], len(self._vocabulary), self._tokenizer.name)
        found = first + np.flatnonzero(looked_up(self._is_anchor, tokens[first:end]))
        counts = np.bincount(tokens[found].astype(np.int64), minlength=len(self._vocabulary))
        most_steps = np.bincount(self._placed_phrases, counts[self._placed_ids], len(self._lengths)) * self._lengths
        is_walked = most_steps <= _STEPS_PER_TOKEN * (end - first)
        for phrase in np.flatnonzero(~is_walked).tolist():
            for low in range(first, end, _SPELLED_AT_ONCE):
                yield self._spelled(phrase, tokens, low, min(low + _SPELLED_AT_ONCE, end))
        if is_walked.any():
            walks = np.cumsum(self._placement_counts[tokens[found]])
            for anchors in np.split(found, np.flatnonzero(np.diff(walks // _WALKS_AT_ONCE)) + 1):
                yield self._walk(tokens, anchors, is_walked)

    def _spelled(self, phrase: int, tokens: Array, first: int, end: int) -> Matches:
        """As `_anchored_in`, for one phrase, in time that does not depend on it."""
        wanted = self._text[self._offsets[phrase] : self._offsets[phrase + 1]].tobytes()
        low = max(first - len(wanted), 0)
        ids = tokens[low : end + len(wanted)].astype(np.int64).clip(0, len(self._vocabulary) - 1)
        text = take_runs(self._vocabulary.data, self._vocabulary.offsets, ids).tobytes()
        starts, offsets = _occurrences(wanted, text), offsets_of(self._vocabulary.lengths[ids])
        anchors = starts + self._anchor_bytes[phrase]
        starts = starts[(anchors >= offsets[first - low]) & (anchors < offsets[end - low])]
        begins, ends = offsets.searchsorted(starts, "right") - 1, offsets.searchsorted(starts + len(wanted))
        return Matches(np.full(len(starts), phrase), low + begins, low + ends)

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

    def _walk(self, tokens: Array, anchors: Int64s, is_walked: Bools) -> Matches:
        """Grow each placement of these tokens by a token at a time, until it holds its phrase or disagrees with it."""
        ids, lengths = tokens[anchors], self._vocabulary.lengths
        placements = ranges(self._first_placements[ids], self._placement_counts[ids])
        begins = np.repeat(anchors, self._placement_counts[ids])
        phrases, starts = self._placed_phrases[placements], self._placed_starts[placements]
        # Tokens `[begin, end)` agree with bytes `[start, stop)` of the phrase.
        walks = np.stack([phrases, begins, begins + 1, starts, starts + lengths[tokens[begins]]])
        walks, whole = walks[:, is_walked[phrases]], [walks[:3, :0]]
        while walks.shape[1]:
            phrases, begins, ends, starts, stops = walks
            goes_left = starts > 0
            is_whole = ~goes_left & (stops >= self._lengths[phrases])
            whole.append(walks[:3, is_whole])
            neighbours = np.where(goes_left, begins - 1, ends)
            ids = tokens[neighbours.clip(0, len(tokens) - 1)].clip(0, len(lengths) - 1)
            places = np.where(goes_left, starts - lengths[ids], stops)
            going = np.flatnonzero(~is_whole & (neighbours >= 0) & (neighbours < len(tokens)))
            going = going[self._fit(ids[going], phrases[going], places[going])]
            neighbours, places, walks = neighbours[going], places[going], walks[:, going]
            walks[1], walks[2] = np.minimum(walks[1], neighbours), np.maximum(walks[2], neighbours + 1)
            walks[3], walks[4] = np.minimum(walks[3], places), np.maximum(walks[4], places + lengths[ids[going]])
        return Matches(*np.concatenate(whole, axis=1))

    def _within_texts(self, matches: Matches, documents: Documents) -> Matches:
        """Without those that rest on a marker, on the next document, or on a first space that decoding drops."""
        firsts, ends = self._markers.text_of(documents, document_of(documents, matches.begins))
        holds = (matches.begins >= firsts) & (matches.ends <= ends)
        if self._vocabulary.decoding is Decoding.JOINED:
            return matches.where(holds)
        for match in np.flatnonzero(holds & (matches.begins - firsts < _LEADING_TOKENS)).tolist():
            if (phrase := self._phrases[matches.phrases[match]]).startswith(" "):
                holds[match] = phrase in self._tokenizer.decode(documents.tokens[firsts[match] : matches.ends[match]])
        return matches.where(holds)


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
