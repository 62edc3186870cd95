"""Where in its corpus each prompt starts, and where it must end to have exactly so many tokens.

The start is a function of the key, the prompt's number and the attempt. Prompts that failed try again in the next
round, in order, so the result does not depend on how the work is batched.

Decoding a range of tokens does not give the end: the text may encode differently once it is cut. So we search over
characters and ask only for counts, which works for any tokenizer. A step encodes just the stretch between two ends, so
a search costs about one pass. What it finds is then encoded whole, as the server would, and only that count is
believed. A search is a generator that yields texts and is sent their ids, so that thousands share each encoder call.
"""

import enum
import itertools
from collections import Counter
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from tokenloom.arrays import Array, Int64s, groups
from tokenloom.errors import TokenloomError, warn
from tokenloom.order.permutation import subkeys
from tokenloom.prompting.corpora import Corpus, Passage
from tokenloom.prompting.server import Server

T = TypeVar("T")
Search = Generator[list[str], list[Array], T]

_CONTEXT = 48  # characters before a stretch that may share a token with it
_FIRST_STEP = 256
_MAX_GROWTH = 16
_MAX_STEPS = 100
_MAX_CHARACTERS_PER_TOKEN = 512

OPENING_TOKENS = 16  # a block of vLLM's prefix cache
_BATCH_TOKENS = 1 << 18
_PATIENCE = 1000  # failures in a row; that of a long prompt counts as several
_ATTEMPTS_WITHOUT_WRAPPING = 32
_MAX_DISPUTES, _MAX_DISPUTED_TOKENS = 8, 1 << 14  # per prompt; a long one is nearly always disputed somewhere


class _Ending(NamedTuple):
    end: int
    tokens: int  # of the passage up to there


class Fitted(NamedTuple):
    text: str
    ids: Array


class _Barren(Exception):
    """The passage gives next to no tokens."""


def _fit(server: Server, prefix: str, passage: Passage, length: int, wanted: int) -> Search[Fitted | None]:
    """`prefix` and the start of `passage`, with `length` ids of which about `wanted` are the passage's.

    None if there is no such end: one character can add several tokens.
    """
    latest: list[Fitted] = []

    def roughly(known: _Ending, end: int) -> Search[int]:
        begin = max(min(known.end, end) - _CONTEXT, 0)
        new, old = yield [passage.slice(begin, end), passage.slice(begin, known.end)]
        return known.tokens + len(new) - len(old)

    def exactly(known: _Ending, end: int) -> Search[int]:
        text = prefix + passage.slice(0, end)
        (ids,) = yield [server.render(text)]
        latest[:] = [Fitted(text, ids.copy())]
        return wanted + len(ids) - length

    cut = yield from _search(roughly, _Ending(0, 0), wanted)
    if cut is None:
        return None
    cut = yield from _search(exactly, _Ending(cut.end, (yield from exactly(cut, cut.end))), wanted)
    return latest[0] if cut else None


def _search(count: Callable[[_Ending, int], Search[int]], cut: _Ending, wanted: int) -> Search[_Ending | None]:
    """Extrapolate until the end is overshot, then interpolate. Integers only, so every machine takes the same path."""
    low, high = _Ending(0, 0), None
    for step in range(_MAX_STEPS):
        if cut.tokens == wanted:
            return cut
        low, high = (cut, high) if cut.tokens < wanted else (low, cut)
        if high is None:
            if low.end > _MAX_CHARACTERS_PER_TOKEN * (max(low.tokens, 0) + 2):
                raise _Barren
            ahead = low.end * (wanted - low.tokens) // max(low.tokens, 1) if low.end else min(4 * wanted, _FIRST_STEP)
            end = low.end + max(min(ahead, _MAX_GROWTH * (low.end or _FIRST_STEP)), 1)
        elif (width := high.end - low.end) > 1:
            # Interpolation alone creeps along where the density of tokens changes sharply.
            ahead = width // 2 if step % 4 == 3 else width * (wanted - low.tokens) // (high.tokens - low.tokens)
            end = low.end + max(ahead, 1)
        else:
            break
        known = high if high and high.end - end < end - low.end else low
        cut = _Ending(end, (yield from count(known, end)))
    return None


def _run_together(server: Server, searches: list[Search[T]]) -> list[T]:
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


class _Failure(enum.Enum):
    BARREN = enum.auto()
    INEXACT = enum.auto()
    REPEATED = enum.auto()
    OVERRUN = enum.auto()
    DISPUTED = enum.auto()


@dataclass
class Request:
    """A text that is still to be cut, and how the attempts at it have gone."""

    corpus: Corpus
    length: int  # by the server's count
    prefix: Fitted | None = None  # its ids are the first that the server must see
    is_prefix: bool = False  # if so, other text will follow it
    siblings: Hashable = None  # its opening must differ from those of the requests that have the same
    overruns: int = 0
    wraps: bool = False
    disputes: int = 0
    is_disputed: bool = False


@dataclass(frozen=True)
class PlacePicker:
    server: Server
    key: int
    what: str  # "prompt", "prefix" or "answer"
    distinct: bool
    rival: Server | None = None  # another way to count; passages on which both agree are preferred

    def draw(self, requests: list[Request]) -> Iterator[tuple[int, Fitted]]:
        """Every request's number and text, in no particular order."""
        openings: set[tuple[Hashable, bytes]] = set()
        failures: Counter[_Failure] = Counter()  # since the last success
        pending, attempt = np.arange(len(requests)), 0
        while len(pending):
            again = []
            for number, outcome in self._round(requests, pending, attempt):
                request = requests[number]
                if isinstance(outcome, Fitted):
                    opening = request.siblings, self._opening(request, outcome)
                    if not self.distinct or opening not in openings:
                        openings.add(opening)
                        failures.clear()
                        yield number, outcome
                        continue
                    outcome = _Failure.REPEATED
                again.append(number)
                if outcome not in (_Failure.OVERRUN, _Failure.DISPUTED):  # those end by themselves
                    failures[outcome] += 1 + min(request.length >> 13, 15)
                if failures.total() >= _PATIENCE:
                    raise self._error(request, failures, len(openings), len(requests))
            pending, attempt = np.array(again), attempt + 1

    def _round(self, requests: list[Request], pending: Int64s, attempt: int) -> Iterator[tuple[int, Fitted | _Failure]]:
        draws = subkeys(subkeys(self.key, pending), attempt)
        tokens = np.cumsum([requests[number].length + 64 for number in pending])
        for _, batch in groups(tokens // _BATCH_TOKENS):
            numbers = pending[batch].tolist()
            pairs = zip(numbers, draws[batch].tolist(), strict=True)
            searches = [self._try(requests[number], draw, attempt) for number, draw in pairs]
            outcomes = dict(zip(numbers, _run_together(self.server, searches), strict=True))
            if self.rival:
                outcomes |= dict.fromkeys(_disputed(self.rival, requests, outcomes), _Failure.DISPUTED)
            yield from outcomes.items()

    def _try(self, request: Request, draw: int, attempt: int) -> Search[Fitted | _Failure]:
        prefix, server = request.prefix, self.server
        may_wrap = attempt >= _ATTEMPTS_WITHOUT_WRAPPING
        places = request.corpus.size >> (0 if may_wrap else request.overruns)  # each overrun moves it nearer the start
        wanted = request.length - server.overhead - (self._start(request) - server.lead)
        passage = Passage(request.corpus, draw % max(places, 1), wanted, with_blank=prefix is not None)
        head = prefix.text if prefix else ""
        try:
            fitted = yield from _fit(server, head, passage, request.length, wanted)
        except _Barren:
            return _Failure.BARREN
        if fitted is None or (prefix and not np.array_equal(fitted.ids[: len(prefix.ids)], prefix.ids)):
            return _Failure.INEXACT
        if not fitted.text.strip():
            return _Failure.BARREN
        if request.is_prefix and fitted.text[-1].isspace():  # it would join the blank that follows
            return _Failure.INEXACT
        end = len(fitted.text) - len(head)
        request.wraps = passage.wraps(end)
        if request.wraps and not may_wrap and not passage.exceeds_the_text(end):
            request.overruns += 1
            return _Failure.OVERRUN
        return fitted

    def _start(self, request: Request) -> int:
        """The first of the ids that are the request's own."""
        return len(request.prefix.ids) if request.prefix else self.server.lead

    def _opening(self, request: Request, fitted: Fitted) -> bytes:
        return fitted.ids[self._start(request) :][:OPENING_TOKENS].astype(np.uint32).tobytes()

    def _error(self, request: Request, failures: Counter[_Failure], found: int, count: int) -> TokenloomError:
        name = request.corpus.name
        if failures[_Failure.REPEATED]:
            return TokenloomError(
                f"{name} is too small or too repetitive for {count:,} {_plural(self.what)} that differ in their first "
                f"{OPENING_TOKENS} tokens: {found:,} were found. A server's prefix cache would inflate the result. "
                "Give more text, ask for fewer, or pass `allow_repeats=True`."
            )
        if not failures[_Failure.INEXACT]:
            return TokenloomError(f"{name} yields no tokens, or only white space. Check the text and `tokenizer`.")
        return TokenloomError(
            f"{name}: found no {self.what} of exactly {request.length:,} tokens ({self.server.overhead:,} of them the "
            "server's), as each cut between characters gave more or fewer. Change the length, or give other text."
        )


def warn_of_wrapping(requests: list[Request], what: str) -> None:
    """Warn if any of these requests, all drawn by now, ran past the end of its corpus."""
    if wrapped := [request for request in requests if request.wraps]:
        warn(
            f"{wrapped[0].corpus.name} is too short for {len(wrapped):,} of the {len(requests):,} {_plural(what)}: "
            "they wrap round from its end to its start, and may repeat themselves. Give a longer text."
        )


def _plural(what: str) -> str:
    return "prefixes" if what == "prefix" else f"{what}s"


def _disputed(rival: Server, requests: list[Request], outcomes: dict[int, Fitted | _Failure]) -> list[int]:
    """The requests whose text the rival counts differently, and that have a try left."""
    texts = {number: rival.render(each.text) for number, each in outcomes.items() if isinstance(each, Fitted)}
    again = []
    for number, length in zip(texts, rival.encode(list(texts.values())).lengths.tolist(), strict=True):
        request = requests[number]
        request.is_disputed = length != request.length
        if request.is_disputed and request.disputes < min(_MAX_DISPUTES, _MAX_DISPUTED_TOKENS // request.length):
            request.disputes += 1
            again.append(number)
    return again
