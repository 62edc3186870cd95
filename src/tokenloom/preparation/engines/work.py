"""What an engine needs to know of the work that it runs. It may be any work that leaves its results in storage."""

from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar


class WorkUnit(Protocol):
    @property
    def number(self) -> int: ...

    @property
    def name(self) -> str:
        """What an error calls it."""

    @property
    def size(self) -> int:
        """The bytes that it reads, for the progress bar."""


class SizedTask(Protocol):
    @property
    def size(self) -> int:
        """The bytes that it holds. With 0 it is finished before the next is asked for."""


U = TypeVar("U", bound=WorkUnit)
T = TypeVar("T", bound=SizedTask)
R = TypeVar("R")


class Mapper(Protocol):
    """Like `map`. An engine may call the function on other threads, but keeps the order."""

    def __call__(self, function: Callable[[T], R], tasks: Iterator[T], /) -> Iterator[R]: ...


# Runs one unit, and reports how many of its bytes are done. It must be safe to repeat, and able to be pickled.
Work = Callable[[U, Mapper, Callable[[int], None]], None]
