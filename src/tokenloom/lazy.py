"""Doing less: values that are worked out on first use and left out of pickles, and a pause for the collector."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    """Like `functools.cached_property`, whose one lock per class would make reads of different files queue up."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute
        self.__doc__ = compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = instance.__dict__.setdefault(self._compute.__name__, self._compute(instance))
        return value


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """While very many objects are made and none is garbage, looking for cycles takes half of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class PicklesLightly:
    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not isinstance(getattr(type(self), key, 0), lazy)}
