"""Write and read our own versioned JSON files, and say what is wrong with one that is damaged.

A shape says what a value must look like:

    int, str, dict      a value of that type
    None                null
    (int, None)         any of these shapes
    [int]               a list of values of one shape
    {str: int}          an object with any keys, and values of one shape
    {"a": int, "b?": str}   an object with these keys, of which "b" may be absent. Other keys are let through

It is checked by hand because `prepare` reads such files, and importing pydantic would double a small run's start.
msgspec starts sooner, but its errors leave out the key of a mapping.
"""

import json
from collections.abc import Iterable
from typing import Any

from tokenloom.errors import TokenloomError, check_version
from tokenloom.storage.files import read_bytes, write_bytes

Shape = Any

_RESTORE = "Restore it from a copy, or make it again."
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a decimal number",
    str: "text",
    list: "a list",
    dict: "an object",
    type(None): "null",
}


def json_bytes(content: object, indent: int | None = 1) -> bytes:
    # A file name that is not UTF-8 holds lone surrogates; their backslash form is also their JSON form.
    return (json.dumps(content, ensure_ascii=False, indent=indent) + "\n").encode(errors="backslashreplace")


def write_json(path: str, content: object, indent: int | None = 1) -> None:
    write_bytes(path, json_bytes(content, indent))


def read_json(path: str, newest_version: int, shape: Shape = dict, remedy: str = _RESTORE) -> dict[str, Any]:
    """The file's content, once its version is known and it has this shape. `remedy` ends the error if it has not."""
    return parse_json(path, read_bytes(path), newest_version, shape, remedy)


def parse_json(
    path: str, data: bytes, newest_version: int, shape: Shape = dict, remedy: str = _RESTORE
) -> dict[str, Any]:
    """`read_json`, for a caller who already holds the file's bytes."""
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise TokenloomError(f"{path}: damaged ({error}). {remedy}") from error
    if not isinstance(content, dict) or type(content.get("version")) is not int:
        raise TokenloomError(f"{path}: damaged, or not a file that tokenloom wrote, as it has no version. {remedy}")
    check_version(path, content["version"], newest_version)
    if fault := _fault(content, shape):
        raise TokenloomError(f"{path}: damaged ({fault.removeprefix('.')}). {remedy}")
    return content


def _fault(value: Any, shape: Shape) -> str | None:
    """The first place where the value departs from the shape, and how: `.files[2] is missing`."""
    alternatives = shape if isinstance(shape, tuple) else (shape,)
    for alternative in alternatives:
        if type(value) is _type_of(alternative):
            return _fault_inside(value, alternative) if isinstance(alternative, list | dict) else None
    wanted = " or ".join(_KINDS[_type_of(alternative)] for alternative in alternatives)
    return f" is {_KINDS[type(value)]} instead of {wanted}"


def _fault_inside(value: Any, shape: list[Shape] | dict[Any, Shape]) -> str | None:
    members: Iterable[tuple[Any, Shape]]
    if isinstance(shape, list):
        members = ((number, shape[0]) for number in range(len(value)))
    elif str in shape:
        members = ((key, shape[str]) for key in value)
    else:
        if missing := [key for key in shape if key not in value and not key.endswith("?")]:
            return f".{missing[0]} is missing"
        members = [(key.removesuffix("?"), inner) for key, inner in shape.items() if key.removesuffix("?") in value]
    for key, inner in members:
        # The first test spares most values the call.
        if type(value[key]) is not inner and (fault := _fault(value[key], inner)):
            return f"[{key}]{fault}" if isinstance(key, int) else f".{key}{fault}"
    return None


def _type_of(shape: Shape) -> type:
    return shape if isinstance(shape, type) else type(shape)
