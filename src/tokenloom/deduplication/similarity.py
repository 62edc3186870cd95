"""How alike two documents are: as much as the least alike of their parts.

The parts are each turn of the prompt, all that is trained on, and a pair's rejected answer. Two parts are compared by
the Jaccard similarity of their shingles. If all of both was left out as shared, they must have the same words.

A share of shingles cannot tell two questions about one long passage apart. So turns of a prompt must also agree
wherever a question may stand.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Array, distinct, firsts_in, is_among
from tokenloom.deduplication.minhash import LONG_SHINGLE, NO_SHINGLE, SHINGLE, gathered, shingles_of
from tokenloom.deduplication.signatures import PROMPT, Compared, Turns
from tokenloom.documents import Documents

_AT_ONCE = 1 << 20  # shingles
_FEW_WORDS, _FIRST_WORDS = 8, 256  # so many different ones, among so many
_END_WORDS = 40  # at each end of a prompt's turn, or a quarter of it if that is less
_PHRASE_WORDS = 3


class Part(NamedTuple):
    role: int
    words: Array
    shingles: Array  # distinct and ascending
    in_order: Array  # of a prompt's turn: the shingle that begins at each word


def parts_of(compared: Compared, words: Turns) -> Iterator[list[Part]]:
    """Those of each document."""
    all_shingles = gathered(compared.shingles(words), len(words.content.tokens))
    roles, offsets = words.roles.tolist(), words.content.offsets.tolist()

    def part(turns: list[int]) -> Part:
        """It sorts their shingles where they lie, as a document may be large. So it is called once for each turn."""
        stretches = [slice(offsets[turn], offsets[turn + 1]) for turn in turns]
        own_words, shingles = (
            values[stretches[0]] if len(turns) == 1 else np.concatenate([values[each] for each in stretches])
            for values in (words.content.tokens, all_shingles)
        )
        in_order = shingles.copy() if roles[turns[0]] == PROMPT else shingles[:0]
        shingles.sort()
        shingles[~firsts_in(shingles)] = NO_SHINGLE
        shingles.sort()
        return Part(roles[turns[0]], own_words, shingles[: shingles.searchsorted(NO_SHINGLE)], in_order)

    for turns in itertools.starmap(range, itertools.pairwise(words.bounds.tolist())):
        prompt = [part([turn]) for turn in turns if roles[turn] == PROMPT]
        # Opening turns that many documents share, such as a system prompt, may differ or be missing.
        opening = next((number for number, each in enumerate(prompt) if len(each.shingles)), 0)
        answers = sorted({roles[turn] for turn in turns} - {PROMPT})
        yield prompt[opening:] + [part([turn for turn in turns if roles[turn] == answer]) for answer in answers]


def similarity(ours: list[Part], theirs: list[Part], least: float) -> float:
    """Exact if it is `least` or more."""
    found = 1.0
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


def jaccard(one: Array, other: Array) -> float:
    """Of two ascending arrays of distinct values."""
    if not len(one) or not len(other):
        return 0
    shared = 0
    for first in range(0, len(one), _AT_ONCE):
        shared += int(np.count_nonzero(is_among(one[first : first + _AT_ONCE], other)))
    return shared / (len(one) + len(other) - shared)


def _asks_nothing_else(turn: Part, other: Part) -> bool:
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


def _instructions_in(turn: Part) -> int:
    """How many words open it that many documents share, if they are too many for a question."""
    first_own = int((turn.in_order != NO_SHINGLE).argmax())
    return first_own + SHINGLE - 1 if first_own > _END_WORDS else 0


def _by_long_shingles(one: Part, other: Part) -> float:
    """Texts of a few words in random order have all short shingles in common. Only long ones tell them apart.

    Such a text has few words in all, or its short shingles recur twice as often as its long ones. Others give 1.
    """
    has_few_words = len(distinct(one.words[:_FIRST_WORDS])) <= _FEW_WORDS and len(one.words) > LONG_SHINGLE
    if (not has_few_words and len(one.words) <= 2 * len(one.shingles)) or np.array_equal(one.words, other.words):
        return 1
    stride = len(one.words) // _AT_ONCE + 1  # of a large document, one shingle in so many is enough to tell

    def sampled(part: Part, width: int) -> Array:
        words, limit = Documents(part.words, np.array([0, len(part.words)])), NO_SHINGLE // np.uint64(stride)
        return np.concatenate([each.hashes[each.hashes < limit] for each in shingles_of(words, width)])

    short, long = sampled(one, SHINGLE), sampled(one, LONG_SHINGLE)
    if not has_few_words and len(short) * len(distinct(long)) <= 2 * len(long) * len(distinct(short)):
        return 1
    return jaccard(distinct(long), distinct(sampled(other, LONG_SHINGLE)))
