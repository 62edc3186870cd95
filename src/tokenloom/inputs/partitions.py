"""Hive partitions: a folder named `lang=en` gives a field to every record below it that has no such value itself."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from tokenloom.inputs.blocks import Block
from tokenloom.inputs.columns import ArrowColumn
from tokenloom.inputs.options import Field

_NULL = "=__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(r"-?[0-9]{1,18}")


class FolderValue(NamedTuple):
    text: str
    is_number: bool


def partitions_of(paths: list[str]) -> list[dict[str, FolderValue]]:
    """Each file's fields. As in pyarrow, one holds whole numbers if all its values spell them, and otherwise text."""
    spelled = [_spelled_in(path) for path in paths]
    are_text = {name for each in spelled for name, text in each.items() if not _WHOLE_NUMBER.fullmatch(text)}
    return [{name: FolderValue(text, name not in are_text) for name, text in each.items()} for each in spelled]


def _spelled_in(path: str) -> dict[str, str]:
    pairs = (each.split("=", 1) for each in path.split("/")[:-1] if "=" in each and not each.endswith(_NULL))
    return {unquote(name): unquote(text).encode(errors="backslashreplace").decode() for name, text in pairs}


def with_values(parse: Callable[[], Block], values: Mapping[Field, FolderValue]) -> Block:
    """The block, with these values of stored fields in place of null."""
    block = parse()
    for field, value in values.items():
        own = block.stored(field)
        scalar = pa.scalar(int(value.text) if value.is_number and field.stored_as == "found" else value.text)
        if own.null_count == len(own):
            block.columns[field.key] = ArrowColumn(pa.repeat(scalar, len(own)))
        elif own.null_count:
            with contextlib.suppress(pa.ArrowException):  # the file's column of that name is something else
                block.columns[field.key] = ArrowColumn(own.fill_null(scalar.cast(own.type)))
    return block
