"""Find phrases in tokens, however the tokenizer cut them, without decoding.

Wherever a phrase occurs, some token holds its k-th byte. Few tokens can: they must agree with the phrase wherever they
overlap it. So one byte of each phrase is taken as its anchor, the one whose tokens are rarest in a sample of the data,
and the scan is one table look-up per token. From each token that it finds, a walk to either side checks the neighbours.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, offsets_of, ranges
from tokenloom.curation.stored_tokens import BATCH_TOKENS, check_ids, looked_up
from tokenloom.documents import Documents
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.token_bytes import Decoding

_WALKS_AT_ONCE = 1 << 17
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


def text_matcher(phrases: dict[int, str], tokenizer: Tokenizer, sample: Array) -> Matcher:
    """`phrases` are by their numbers. `sample` is some of the data's tokens, and decides only the speed."""
    # U+FFFD in decoded text stands for bytes that are not UTF-8, so no tokens spell it.
    if tokenizer.token_bytes.decoding is Decoding.OTHER or any("\ufffd" in each for each in phrases.values()):
        return DecodingMatcher(phrases, tokenizer)
    return AnchoredMatcher(phrases, tokenizer, sample)


def document_of(documents: Documents, positions: Int64s) -> Int64s:
    return documents.offsets.searchsorted(positions, "right") - 1


def _within_documents(matches: Matches, documents: Documents) -> Matches:
    return matches.where(matches.ends <= documents.offsets[document_of(documents, matches.begins) + 1])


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
                yield _within_documents(Matches(np.full(len(begins), number), begins, begins + len(ids)), documents)


class DecodingMatcher(NamedTuple):
    """The slow way, for text that is not its tokens' bytes back to back. A match is given as its whole document."""

    phrases: dict[int, str]
    tokenizer: Tokenizer

    def matches(self, documents: Documents) -> Iterator[Matches]:
        check_ids(documents.tokens, self.tokenizer.vocab_size, self.tokenizer.name)
        for document in range(len(documents)):
            text = self.tokenizer.decode(documents[document])
            numbers = np.repeat(list(self.phrases), [text.count(phrase) for phrase in self.phrases.values()])
            if len(numbers):
                begin, end = documents.offsets[document : document + 2]
                yield Matches(numbers, np.full(len(numbers), begin), np.full(len(numbers), end))


class AnchoredMatcher:
    """A placement is a token with a phrase and a start: the byte of the phrase at which the token's first would lie.

    The start is negative for a token that begins before the phrase does.
    """

    def __init__(self, phrases: dict[int, str], tokenizer: Tokenizer, sample: Array) -> None:
        self._phrases, self._tokenizer, self._vocabulary = phrases, tokenizer, tokenizer.token_bytes
        encoded = [phrase.encode() for phrase in phrases.values()]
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
        ids, self._placed_phrases, self._placed_starts = table[:, np.argsort(table[0], kind="stable")]
        self._placement_counts = np.bincount(ids, minlength=len(counts))
        self._first_placements = offsets_of(self._placement_counts)
        self._is_anchor = self._placement_counts > 0

    def matches(self, documents: Documents) -> Iterator[Matches]:
        tokens, numbers = documents.tokens, np.array(list(self._phrases))
        for first in range(0, len(tokens), BATCH_TOKENS):
            found = first + self._anchors_in(tokens[first : first + BATCH_TOKENS])
            walks = np.cumsum(self._placement_counts[tokens[found]])
            for anchors in np.split(found, np.flatnonzero(np.diff(walks // _WALKS_AT_ONCE)) + 1):
                matches = _within_documents(self._walk(tokens, anchors), documents)
                yield self._as_decoded(matches._replace(phrases=numbers[matches.phrases]), documents)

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

    def _anchors_in(self, tokens: Array) -> Int64s:
        check_ids(tokens, len(self._vocabulary), self._tokenizer.name)
        return np.flatnonzero(looked_up(self._is_anchor, tokens))

    def _walk(self, tokens: Array, anchors: Int64s) -> Matches:
        """Grow each placement of these tokens by a token at a time, until it holds its phrase or disagrees with it."""
        ids, lengths = tokens[anchors], self._vocabulary.lengths
        placements = ranges(self._first_placements[ids], self._placement_counts[ids])
        begins = np.repeat(anchors, self._placement_counts[ids])
        phrases, starts = self._placed_phrases[placements], self._placed_starts[placements]
        # Tokens `[begin, end)` agree with bytes `[start, stop)` of the phrase.
        walks = np.stack([phrases, begins, begins + 1, starts, starts + lengths[tokens[begins]]])
        whole = [walks[:3, :0]]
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

    def _as_decoded(self, matches: Matches, documents: Documents) -> Matches:
        """Without the matches that rest on a space which decoding drops from the start of a document."""
        if self._vocabulary.decoding is Decoding.JOINED:
            return matches
        firsts = documents.offsets[document_of(documents, matches.begins)]
        holds = np.ones(len(firsts), np.bool_)
        for match in np.flatnonzero(matches.begins - firsts < _LEADING_TOKENS).tolist():
            if (phrase := self._phrases[matches.phrases[match]]).startswith(" "):
                holds[match] = phrase in self._tokenizer.decode(documents.tokens[firsts[match] : matches.ends[match]])
        return matches.where(holds)
