"""Decide, from the most preferred document to the least, which are near copies of one that stays.

A bucket is the documents that share a band. It remembers only documents that stay, and only a few, so a document is
compared with a bounded number of others, and never with one that is itself a copy. No chain of small changes can then
lead from a document to one that is unlike it.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, Int64s, distinct, firsts_in, is_among, offsets_of
from tokenloom.corpus.stream import Stream
from tokenloom.deduplication.minhash import LONG_SHINGLE, NO_SHINGLE, SHINGLE, gathered, shingles_of
from tokenloom.deduplication.same_document import are_of_one_record
from tokenloom.deduplication.signatures import PROMPT, Compared, Turns, has_prompts
from tokenloom.documents import Documents
from tokenloom.scanning.stored_tokens import BATCH_TOKENS
from tokenloom.storage.files import naming_failures

# A document in a bucket, and how many bands have just the documents of that bucket.
CANDIDATE = np.dtype([("document", "<i8"), ("rank", "<i8"), ("bucket", "<u8"), ("bands", "<u2")])
NEAR_COPY = np.dtype([("document", "<i8"), ("duplicate_of", "<i8"), ("similarity", "<f8")])

_REMEMBERED = 8  # per bucket: the first seven that stay, and the latest
_TRIED = 8  # per document, of all that its buckets remember
_ZEROS_AT_ONCE = 1 << 20
_BLOCK_ROWS = 1 << 15

_Buckets = list[tuple[list[int], int]]  # of one document: what each remembers, and its bands

_AT_ONCE = 1 << 20  # shingles
_FEW_WORDS, _FIRST_WORDS = 8, 256  # so many different ones, among so many
_END_WORDS = 40  # at each end of a prompt's turn, or a quarter of it if that is less
_PHRASE_WORDS = 3


def mapped_zeros(path: str, shape: tuple[int, ...], dtype: type[np.generic] = np.int64) -> Array:
    """They are written out first: in a file with holes, a full disk would kill the process when a page is touched."""
    count = math.prod(shape)
    with naming_failures(path):
        with open(path, "wb") as file:
            for first in range(0, count, _ZEROS_AT_ONCE):
                file.write(bytes(np.dtype(dtype).itemsize * min(_ZEROS_AT_ONCE, count - first)))
        return np.memmap(path, dtype, "r+", shape=shape)


class NearCopies:
    def __init__(self, stream: Stream, compared: Compared, threshold: float, buckets: Array, path: str) -> None:
        """What the ascending `buckets` remember is kept in a new file at `path`, as memory may not hold it."""
        self._stream, self._compared, self._threshold, self._buckets = stream, compared, threshold, buckets
        self._has_prompts = any(map(has_prompts, stream.shards))
        # Documents are stored plus one, so that zeros are free places.
        self._remembered = mapped_zeros(path, (max(len(buckets), 1), _REMEMBERED))

    def among(self, candidates: Array) -> Iterator[Array]:
        """They are all the rows of some documents, by rank, and follow those of the call before.

        As many documents are taken at once as can be read together with all that they may be compared with.
        """
        if not len(candidates):
            return
        firsts = np.flatnonzero(firsts_in(candidates["document"]))
        documents = candidates["document"][firsts]
        if len(documents) == 1 or len(candidates) <= _BLOCK_ROWS:
            used, places = np.unique(self._buckets.searchsorted(candidates["bucket"]), return_inverse=True)
            remembered = np.array(self._remembered[used]) - 1
            needed = distinct(np.append(documents, remembered[remembered >= 0]))
            if len(documents) == 1 or self._stream.lengths_of(needed).sum() <= 2 * BATCH_TOKENS:
                staying = _as_lists(remembered)
                rows = list(zip(map(staying.__getitem__, places.tolist()), candidates["bands"].tolist(), strict=True))
                if len(documents) == 1:  # all that its buckets remember may be too much to read
                    needed = distinct(np.array([documents[0], *_likeliest(rows)]))
                own = (rows[low:high] for low, high in itertools.pairwise([*firsts.tolist(), len(rows)]))
                copies = self._compare(zip(documents.tolist(), own, strict=True), needed)
                self._remembered[used] = _as_rows(staying) + 1
                yield np.array(copies, NEAR_COPY)
                return
        for half in np.split(candidates, [firsts[len(firsts) // 2]]):
            yield from self.among(half)

    def _compare(self, documents: Iterable[tuple[int, _Buckets]], needed: Int64s) -> list[tuple[int, int, float]]:
        """A document that stays is added to what its buckets remember."""
        places = {document: place for place, document in enumerate(needed.tolist())}
        similarities = Similarities(self._compared, self._compared.read_words(self._stream, needed))
        copies = []
        for document, buckets in documents:
            for other in _likeliest(buckets):
                found = similarities.between(places[document], places[other], self._threshold)
                if found >= self._threshold and not self._goes_on_from(document, other):
                    copies.append((document, other, found))
                    break
            else:
                for bucket, _ in buckets:
                    bucket[_REMEMBERED - 1 :] = [document]
        return copies

    def _goes_on_from(self, document: int, other: int) -> bool:
        """Whether both are turns of one conversation, so that the prompt of one holds that of the other."""
        if self._compared.on == "trained" or not self._has_prompts:
            return False
        return bool(are_of_one_record(self._stream, np.array([document]), np.array([other]))[0])


def _as_lists(rows: Array) -> list[list[int]]:
    """Without the -1 that fills each up."""
    values, bounds = rows[rows >= 0].tolist(), offsets_of((rows >= 0).sum(axis=1)).tolist()
    return [values[first:end] for first, end in itertools.pairwise(bounds)]


def _as_rows(lists: list[list[int]]) -> Array:
    rows = np.full((len(lists), _REMEMBERED), -1)
    rows[np.arange(_REMEMBERED) < np.c_[list(map(len, lists))]] = list(itertools.chain.from_iterable(lists))
    return rows


def _likeliest(buckets: _Buckets) -> list[int]:
    """Pages of one template fill their buckets, so to share a full one says little."""
    weights: dict[int, int] = defaultdict(int)
    for bucket, bands in buckets:
        weight = 64 * bands if len(bucket) < _REMEMBERED else bands
        for other in bucket:
            weights[other] += weight
    return sorted(sorted(weights), key=weights.__getitem__, reverse=True)[:_TRIED]


class _Part(NamedTuple):
    role: int
    words: Array
    shingles: Array  # distinct and ascending
    in_order: Array  # of a prompt's turn: the shingle that begins at each word


class Similarities:
    """How alike two documents are: as much as the least alike of their parts.

    The parts are each turn of the prompt, all that is trained on, and a pair's rejected answer. Two parts are compared
    by the Jaccard similarity of their shingles. If all of both was left out as shared, they must have the same words.

    A share of shingles cannot tell two questions about one long passage apart. So turns of a prompt must also agree
    wherever a question may stand.

    The documents of `words` were read together, and are numbered from 0.
    """

    def __init__(self, compared: Compared, words: Turns) -> None:
        self._words, self._shingles = words, gathered(compared.shingles(words), len(words.content.tokens))
        self._parts: dict[int, list[_Part]] = {}

    def between(self, one: int, other: int, least: float) -> float:
        """Exact if it is `least` or more."""
        ours, theirs, found = self._parts_of(one), self._parts_of(other), 1.0
        if not ours or [part.role for part in ours] != [part.role for part in theirs]:
            return 0
        for our, their in zip(ours, theirs, strict=True):
            fewer, more = sorted((len(our.shingles), len(their.shingles)))
            if more and fewer / more < least:
                return 0
            if not more:
                found = min(found, float(np.array_equal(our.words, their.words)))
            elif (found := min(found, jaccard(our.shingles, their.shingles))) >= least:
                found = min(found, _by_long_shingles(our, their))
                if our.role == PROMPT and not (_asks_nothing_else(our, their) and _asks_nothing_else(their, our)):
                    return 0
            if found < least:
                break
        return found

    def _parts_of(self, document: int) -> list[_Part]:
        if document not in self._parts:
            turns = range(*self._words.bounds[document : document + 2].tolist())
            roles = self._words.roles[turns.start : turns.stop].tolist()
            prompt = [self._part([turn]) for turn, role in zip(turns, roles, strict=True) if role == PROMPT]
            # Opening turns that many documents share, such as a system prompt, may differ or be missing.
            opening = next((number for number, part in enumerate(prompt) if len(part.shingles)), 0)
            self._parts[document] = prompt[opening:] + [
                self._part([turn for turn, role in zip(turns, roles, strict=True) if role == answer])
                for answer in sorted(set(roles) - {PROMPT})
            ]
        return self._parts[document]

    def _part(self, turns: list[int]) -> _Part:
        """It sorts their shingles where they lie, as a document may be large. So it is called once for each turn."""
        content = self._words.content
        stretches = [slice(*content.offsets[turn : turn + 2].tolist()) for turn in turns]
        words, shingles = (
            values[stretches[0]] if len(turns) == 1 else np.concatenate([values[each] for each in stretches])
            for values in (content.tokens, self._shingles)
        )
        role = int(self._words.roles[turns[0]])
        in_order = shingles.copy() if role == PROMPT else shingles[:0]
        shingles.sort()
        shingles[~firsts_in(shingles)] = NO_SHINGLE
        shingles.sort()
        return _Part(role, words, shingles[: shingles.searchsorted(NO_SHINGLE)], in_order)


def jaccard(one: Array, other: Array) -> float:
    """Of two ascending arrays of distinct values."""
    if not len(one) or not len(other):
        return 0
    blocks = (one[first : first + _AT_ONCE] for first in range(0, len(one), _AT_ONCE))
    shared = sum(int(np.count_nonzero(is_among(block, other))) for block in blocks)
    return shared / (len(one) + len(other) - shared)


def _asks_nothing_else(turn: _Part, other: _Part) -> bool:
    """Whether the other has the same words at both ends, and lacks no whole phrase between them.

    An end reaches into the turn's own text, past any that many documents share: they may all ask one question.
    """
    own = np.flatnonzero(turn.in_order != NO_SHINGLE)
    reach = min(_END_WORDS, len(own) // 4)
    ours, theirs = (each.words[_instructions_in(each) :] for each in (turn, other))
    opening = reach + SHINGLE + max(int(own[0]) - _instructions_in(turn), 0)
    closing = min(reach + len(turn.words) - int(own[-1]), len(ours))
    if not np.array_equal(ours[:opening], theirs[:opening]) or not np.array_equal(ours[-closing:], theirs[-closing:]):
        return False
    found = np.flatnonzero(is_among(turn.in_order[own], other.shingles))
    return bool((np.diff(found) < SHINGLE + _PHRASE_WORDS).all())


def _instructions_in(turn: _Part) -> int:
    """How many words open it that many documents share, if they are too many for a question."""
    first_own = int((turn.in_order != NO_SHINGLE).argmax())
    return first_own + SHINGLE - 1 if first_own > _END_WORDS else 0


def _by_long_shingles(one: _Part, other: _Part) -> float:
    """Texts of a few words in random order have all short shingles in common. Only long ones tell them apart.

    Such a text has few words in all, or its short shingles recur twice as often as its long ones. Others give 1.
    """
    has_few_words = len(distinct(one.words[:_FIRST_WORDS])) <= _FEW_WORDS and len(one.words) > LONG_SHINGLE
    if (not has_few_words and len(one.words) <= 2 * len(one.shingles)) or np.array_equal(one.words, other.words):
        return 1
    stride = len(one.words) // _AT_ONCE + 1  # of a large document, one shingle in so many is enough to tell

    def sampled(part: _Part, width: int) -> Array:
        words, limit = Documents(part.words, np.array([0, len(part.words)])), NO_SHINGLE // np.uint64(stride)
        return np.concatenate([each.hashes[each.hashes < limit] for each in shingles_of(words, width)])

    short, long = sampled(one, SHINGLE), sampled(one, LONG_SHINGLE)
    if not has_few_words and len(short) * len(distinct(long)) <= 2 * len(long) * len(distinct(short)):
        return 1
    return jaccard(distinct(long), distinct(sampled(other, LONG_SHINGLE)))
