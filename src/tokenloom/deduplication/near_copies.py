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

from tokenloom.arrays import Array, Bools, Int64s, distinct, firsts_in, groups, is_among
from tokenloom.corpus.stream import Stream
from tokenloom.deduplication.minhash import LONG_SHINGLE, NO_SHINGLE, SHINGLE, gathered, shingles_of
from tokenloom.deduplication.signatures import PROMPT, Compared, Turns, has_prompts
from tokenloom.documents import Documents
from tokenloom.scanning.stored_tokens import BATCH_TOKENS
from tokenloom.shards.description import UNKNOWN_ROW
from tokenloom.shards.origins import origins_of
from tokenloom.storage.files import naming_failures

NEAR_COPY = np.dtype([("document", "<i8"), ("duplicate_of", "<i8"), ("similarity", "<f8")])

_REMEMBERED = 8  # per bucket: the first seven that stay, and the latest
_TRIED = 8  # per document, of all that its buckets remember
_ZEROS_AT_ONCE = 1 << 20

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
    def __init__(self, stream: Stream, compared: Compared, threshold: float, num_buckets: int, path: str) -> None:
        """What the buckets remember is kept in a new file at `path`, as there may be more than memory holds."""
        self._stream, self._compared, self._threshold = stream, compared, threshold
        self._has_prompts = any(map(has_prompts, stream.shards))
        # Documents are stored plus one, so that zeros are free places.
        self._remembered = mapped_zeros(path, (max(num_buckets, 1), _REMEMBERED))

    def among(self, members: Iterable[tuple[Int64s, Int64s]]) -> Iterator[Array]:
        """`members` are blocks of documents and their buckets, a pair to a row, and the preferred documents first."""
        documents = buckets = np.zeros(0, np.int64)
        for more_documents, more_buckets in members:
            documents, buckets = np.append(documents, more_documents), np.append(buckets, more_buckets)
            whole = (documents == documents[-1]).argmax()  # the last document's rows may go on in the next block
            yield from self._decide(documents[:whole], buckets[:whole])
            documents, buckets = documents[whole:], buckets[whole:]
        yield from self._decide(documents, buckets)

    def _decide(self, documents: Int64s, buckets: Int64s) -> Iterator[Array]:
        """Take as many documents at once as can be read together with all that they may be compared with."""
        if not len(documents):
            return
        firsts, used = np.flatnonzero(firsts_in(documents)), distinct(buckets)
        remembered = np.array(self._remembered[used]) - 1
        needed = distinct(np.append(documents[firsts], remembered[remembered >= 0]))
        if len(firsts) > 1 and self._stream.lengths_of(needed).sum() > 2 * BATCH_TOKENS:
            middle = firsts[len(firsts) // 2]
            yield from self._decide(documents[:middle], buckets[:middle])
            yield from self._decide(documents[middle:], buckets[middle:])
            return
        staying = [[each for each in row if each >= 0] for row in remembered.tolist()]
        if len(firsts) == 1:  # all that its buckets remember may be too much to read
            needed = distinct(np.array([documents[0], *_likeliest(staying)]))
        places, bounds = used.searchsorted(buckets).tolist(), [*firsts.tolist(), len(documents)]
        own_buckets = ([staying[place] for place in places[low:high]] for low, high in itertools.pairwise(bounds))
        copies = self._compare(zip(documents[firsts].tolist(), own_buckets, strict=True), needed)
        self._remembered[used] = np.array([row + [-1] * (_REMEMBERED - len(row)) for row in staying]) + 1
        yield np.array(copies, NEAR_COPY)

    def _compare(
        self, documents: Iterable[tuple[int, list[list[int]]]], needed: Int64s
    ) -> list[tuple[int, int, float]]:
        """Each document comes with what its buckets remember. One that stays is added to those."""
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
                for bucket in buckets:
                    bucket[_REMEMBERED - 1 :] = [document]
        return copies

    def _goes_on_from(self, document: int, other: int) -> bool:
        """Whether both are turns of one conversation, so that the prompt of one holds that of the other."""
        if self._compared.on == "trained" or not self._has_prompts:
            return False
        return bool(are_of_one_record(self._stream, np.array([document]), np.array([other]))[0])


def are_of_one_record(stream: Stream, documents: Int64s, others: Int64s) -> Bools:
    """Such documents are always in one shard."""
    (places, numbers), (other_places, other_numbers) = stream.locate(documents), stream.locate(others)
    are_one: Bools = places == other_places
    together = np.flatnonzero(are_one)
    for place, at in groups(places[together]):
        pairs, origins = together[at], origins_of(stream.shards[place])
        if origins is None:
            are_one[pairs] = False
            continue
        _, inputs, rows = origins.take(numbers[pairs])
        _, other_inputs, other_rows = origins.take(other_numbers[pairs])
        are_one[pairs] = (inputs == other_inputs) & (rows == other_rows) & (rows != UNKNOWN_ROW)
    return are_one


def _likeliest(buckets: list[list[int]]) -> list[int]:
    """Pages of one template fill their buckets, so to share a full one says little."""
    weights = defaultdict[int, float](float)
    for bucket in buckets:
        weight = 1 if len(bucket) < _REMEMBERED else 1 / 64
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
    if not has_few_words and len(one.words) <= 2 * len(one.shingles):
        return 1
    stride = len(one.words) // _AT_ONCE + 1  # of a large document, one shingle in so many is enough to tell

    def sampled(part: _Part, width: int) -> Array:
        words, limit = Documents(part.words, np.array([0, len(part.words)])), NO_SHINGLE // np.uint64(stride)
        return np.concatenate([each.hashes[each.hashes < limit] for each in shingles_of(words, width)])

    short, long = sampled(one, SHINGLE), sampled(one, LONG_SHINGLE)
    if not has_few_words and len(short) * len(distinct(long)) <= 2 * len(long) * len(distinct(short)):
        return 1
    return jaccard(distinct(long), distinct(sampled(other, LONG_SHINGLE)))
