"""Pick a place for each prompt, and another if that one will not do.

A place is a function of the key, the prompt's number and the attempt. Prompts that failed try again in the next round,
in order, so the result does not depend on how the work is batched.
"""

import enum
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Int64s, groups
from tokenloom.errors import TokenloomError, warn
from tokenloom.order.permutation import subkeys
from tokenloom.prompting.corpus import Corpus, Passage
from tokenloom.prompting.exact_length import Barren, Fitted, Search, fit, run_together
from tokenloom.prompting.server import Server

OPENING_TOKENS = 16  # a block of vLLM's prefix cache
_BATCH_TOKENS = 1 << 18
_PATIENCE = 1000  # failures in a row; that of a long prompt counts as several
_ATTEMPTS_WITHOUT_WRAPPING = 32
_MAX_DISPUTES, _MAX_DISPUTED_TOKENS = 8, 1 << 14  # per prompt; a long one is nearly always disputed somewhere


class _Failure(enum.Enum):
    BARREN = enum.auto()
    INEXACT = enum.auto()
    REPEATED = enum.auto()
    OVERRUN = enum.auto()
    DISPUTED = enum.auto()


@dataclass
class Request:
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
            outcomes = dict(zip(numbers, run_together(self.server, searches), strict=True))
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
            fitted = yield from fit(server, head, passage, request.length, wanted)
        except Barren:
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
    """Once they have all been drawn."""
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
