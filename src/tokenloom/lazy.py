"""Ways to put work off until it is needed, so that starting up and pickling stay cheap."""

import contextlib
import functools
import gc
import importlib
import pkgutil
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


class PicklesLightly:
    """Leaves its `lazy` values out of pickles. The process that receives one works them out again."""

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not isinstance(getattr(type(self), key, 0), lazy)}


@functools.cache
def listed_class(package: str, place: str) -> Any:
    """The class at `module:Name` in a package. A table that names its classes so can be read without importing them."""
    return pkgutil.resolve_name(f"{package}.{place}")


class ImportedOnUse:
    """Stands for a module, which is imported when one of its names is first asked for."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module), name)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Switch the garbage collector off while very many lasting objects are made. It would take half of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
