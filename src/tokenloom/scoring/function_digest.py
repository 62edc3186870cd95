"""A digest of what a Python function does, by which to tell that stored values came from another one.

It covers the function's code and all that the code names: defaults, enclosed and global values, and the user's other
functions, classes and modules. Of an installed library, its version counts, and the file that defines what is named.
Comments, line numbers and the process do not count. In doubt two digests differ, which only costs work.

A pickle would not do: it holds only the name of an imported function, and differs from process to process.
"""

import copyreg
import dis
import functools
import importlib.util
import itertools
import site
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import xxhash

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_LOADS_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_LOADS_ENCLOSED = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_LOADS_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


def function_digest(function: object) -> int:
    """63 bits. The function may also be a class, or an object that can be called."""
    try:
        content = _digest(function, {})
    except RecursionError:  # too deep to read, so it is like no other
        content = uuid.uuid4().bytes
    return xxhash.xxh3_64_intdigest(content) >> 1


def _digest(value: Any, known: dict[int, tuple[object, bytes]]) -> bytes:
    """`known` holds on to each value, so that its id is not given to another."""
    if value is None or type(value) in (bool, int, float, str):
        return xxhash.xxh3_128_digest(ascii(value).encode())
    if type(value) is bytes:
        return xxhash.xxh3_128_digest(value, seed=1)
    if id(value) not in known:
        known[id(value)] = value, b"itself"
        parts = [_digest(each, known) for each in _parts_of(value)]
        if isinstance(value, set | frozenset):
            parts.sort()
        known[id(value)] = value, xxhash.xxh3_128_digest(b"".join([type(value).__name__.encode(), *parts]))
    return known[id(value)][1]


def _parts_of(value: Any) -> list[object]:
    if type(value) in (list, tuple) or isinstance(value, set | frozenset):
        return list(value)
    if type(value) in (dict, MappingProxyType):
        return [*value.keys(), *value.values()]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_exceptiontable]
    if isinstance(value, FunctionType):
        module = value.__globals__.get("__name__", "__main__")
        library = None if _is_the_users(module) else _release_of(module)
        return [value.__code__, value.__defaults__, value.__kwdefaults__, library, *_used_by(value, value.__code__)]
    if isinstance(value, type | ModuleType):
        return _members_of(value)
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod | functools._lru_cache_wrapper):
        return [value.__wrapped__]
    return _state_of(value)


def _members_of(value: type | ModuleType) -> list[object]:
    module = value.__module__ if isinstance(value, type) else value.__name__
    if not _is_the_users(module):
        return [value.__name__, _release_of(module)]
    # Python keeps notes of its own under such names, and adds some as a program runs.
    members = {name: each for name, each in vars(value).items() if callable(each) or not name.startswith("__")}
    return [members, getattr(value, "__bases__", None)]


def _state_of(value: Any) -> list[object]:
    """What pickle would store of it. Of a lock, a connection and the like, that leaves the class and attributes."""
    try:
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):  # its pickle holds its address
            content = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return [str(value.dtype), tuple(value.shape), xxhash.xxh3_128_digest(content)]
        reduce = copyreg.dispatch_table.get(type(value))
        state = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:  # each class refuses in its own way
        return [type(value), getattr(value, "__dict__", None)]
    if isinstance(state, str):  # the name of a global
        return [state, getattr(value, "__wrapped__", None)]
    return [list(each) if isinstance(each, Iterator) and place > 2 else each for place, each in enumerate(state)]


def _used_by(function: FunctionType, code: CodeType) -> Iterator[object]:
    """The values from outside that the code names, with those of the functions within it."""
    is_the_users = _is_the_users(function.__globals__.get("__name__", "__main__"))
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        if step.opname in _LOADS_ENCLOSED and step.argval in cells:
            try:
                value = cells[step.argval].cell_contents
            except ValueError:  # not assigned yet
                continue
            yield _narrowed(value, steps[place + 1 :])
        elif step.opname in _LOADS_GLOBAL and is_the_users:
            yield _narrowed(function.__globals__.get(step.argval), steps[place + 1 :])
        elif step.opname == "IMPORT_NAME" and is_the_users:
            level, names = (each.argval for each in steps[place - 2 : place])
            if level or _is_the_users(step.argval.partition(".")[0]):
                yield _imported(function, step.argval, names, level)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _used_by(function, inner)


def _narrowed(value: Any, following: list[dis.Instruction]) -> object:
    """Of `arguments.model`, only that attribute: another of the arguments may be the number of the part."""
    for step in itertools.takewhile(lambda each: each.opname in _LOADS_ATTRIBUTE, following):
        is_whole = isinstance(value, type) or (isinstance(value, ModuleType) and not _is_the_users(value.__name__))
        if is_whole or step.argval not in getattr(value, "__dict__", ()):
            break
        value = vars(value)[step.argval]
    return value


def _imported(function: FunctionType, name: str, names: tuple[str, ...] | None, level: int) -> object:
    try:
        module = __import__(name, function.__globals__, None, names or (), level)
    except ImportError:  # the function's to deal with
        return None
    return [getattr(module, each, None) for each in names] if names else module


@functools.cache
def _release_of(module: str) -> tuple[object, ...]:
    """Of a library's module. The user may have installed their own code again without a new version."""
    version = getattr(sys.modules.get(module.partition(".")[0]), "__version__", None)
    source = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    is_readable = source.suffix == ".py" and source.is_file()
    return module, str(version), is_readable and xxhash.xxh3_128_digest(source.read_bytes())


@functools.cache
def _is_the_users(module: str) -> bool:
    """Whether it is anything but a part of Python or an installed library."""
    if module == "__main__":
        return True
    if (package := module.partition(".")[0]) in sys.stdlib_module_names or package == "tokenloom":
        return False
    if loaded := sys.modules.get(package):
        places = [getattr(loaded, "__file__", None), *getattr(loaded, "__path__", ())]
    else:
        spec = importlib.util.find_spec(package)
        places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return not any(place and place.startswith(_LIBRARIES) for place in places)
