"""Where must a passage end to have exactly so many tokens?

Decoding a range of tokens does not say: the text may encode differently once it is cut. So we search over characters
and ask only for counts, which works for any tokenizer. A step encodes just the stretch between two ends, so a search
costs about one pass. What it finds is then encoded whole, as the server would, and only that count is believed.

A search is a generator that yields texts and is sent their ids, so that thousands of them share each encoder call.
"""

import itertools
from collections.abc import Callable, Generator
from typing import NamedTuple, TypeVar

from tokenloom.arrays import Array
from tokenloom.prompting.corpus import Passage
from tokenloom.prompting.server import Server

T = TypeVar("T")
Search = Generator[list[str], list[Array], T]

_CONTEXT = 48  # characters before a stretch that may share a token with it
_FIRST_STEP = 256
_MAX_GROWTH = 16
_MAX_STEPS = 100
_MAX_CHARACTERS_PER_TOKEN = 512


class Cut(NamedTuple):
    end: int
    tokens: int  # of the passage up to there


class Fitted(NamedTuple):
    text: str
    ids: Array


class Barren(Exception):
    """The passage gives next to no tokens."""


def fit(server: Server, prefix: str, passage: Passage, length: int, wanted: int) -> Search[Fitted | None]:
    """`prefix` and the start of `passage`, with `length` ids of which about `wanted` are the passage's.

    None if there is no such end: one character can add several tokens.
    """
    latest: list[Fitted] = []

    def roughly(known: Cut, end: int) -> Search[int]:
        begin = max(min(known.end, end) - _CONTEXT, 0)
        new, old = yield [passage.slice(begin, end), passage.slice(begin, known.end)]
        return known.tokens + len(new) - len(old)

    def exactly(known: Cut, end: int) -> Search[int]:
        text = prefix + passage.slice(0, end)
        (ids,) = yield [server.render(text)]
        latest[:] = [Fitted(text, ids.copy())]
        return wanted + len(ids) - length

    cut = yield from _search(roughly, Cut(0, 0), wanted)
    if cut is None:
        return None
    cut = yield from _search(exactly, Cut(cut.end, (yield from exactly(cut, cut.end))), wanted)
    return latest[0] if cut else None


def _search(count: Callable[[Cut, int], Search[int]], cut: Cut, wanted: int) -> Search[Cut | None]:
    """Extrapolate until the end is overshot, then interpolate. Integers only, so every machine takes the same path."""
    low, high = Cut(0, 0), None
    for step in range(_MAX_STEPS):
        if cut.tokens == wanted:
            return cut
        low, high = (cut, high) if cut.tokens < wanted else (low, cut)
        if high is None:
            if low.end > _MAX_CHARACTERS_PER_TOKEN * (max(low.tokens, 0) + 2):
                raise Barren
            ahead = low.end * (wanted - low.tokens) // max(low.tokens, 1) if low.end else min(4 * wanted, _FIRST_STEP)
            end = low.end + max(min(ahead, _MAX_GROWTH * (low.end or _FIRST_STEP)), 1)
        elif (width := high.end - low.end) > 1:
            # Interpolation alone creeps along where the density of tokens changes sharply.
            ahead = width // 2 if step % 4 == 3 else width * (wanted - low.tokens) // (high.tokens - low.tokens)
            end = low.end + max(ahead, 1)
        else:
            break
        known = high if high and high.end - end < end - low.end else low
        cut = Cut(end, (yield from count(known, end)))
    return None


def run_together(server: Server, searches: list[Search[T]]) -> list[T]:
    """Run the searches side by side, with one call of the encoder for each round. Returns their results."""
    results: dict[int, T] = {}
    answers: dict[int, list[Array] | None] = dict.fromkeys(range(len(searches)))
    while answers:
        asked = {}
        for number, answer in answers.items():
            try:
                asked[number] = next(searches[number]) if answer is None else searches[number].send(answer)
            except StopIteration as stop:
                results[number] = stop.value
        encoded = server.encode([text for texts in asked.values() for text in texts])
        bounds = encoded.offsets.tolist()
        ids = (encoded.tokens[begin:end] for begin, end in itertools.pairwise(bounds))
        answers = {number: [next(ids) for _ in texts] for number, texts in asked.items()}
    return [results[number] for number in range(len(searches))]
