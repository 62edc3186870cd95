"""A record's values, and the checks and conversions of them that several recipes share."""

import json
import re
from typing import Any

from tokenloom.errors import RecordError
from tokenloom.hazards import Hazard
from tokenloom.inputs.records import as_utf8

RESERVED_RANGE = (0xFDD0, 0xFDEF)  # noncharacters, which serve as marks in chat templates
_RESERVED = re.compile(b"\xef\xb7[\x90-\xaf]")  # the same, in UTF-8
ITEM_TYPES = ("reasoning", "function_call", "function_call_output")  # those of the Responses API that have no role


class Values(dict[str, Any]):
    """A record's fields by their role, and what was noticed while they were read."""

    hazards: tuple[Hazard, ...] = ()
    own_system: str | None = None  # the conversation's system message, stripped
    was_read_otherwise = False  # version 1 of the rules for messages made another document of it

    def note_hazard(self, name: str, cause: str) -> None:
        self.hazards += (Hazard(name, cause),)


def checked_text(value: Any, name: str) -> str:
    if isinstance(value, str) and value.isascii():
        return value
    encoded = as_utf8(value, name)
    if reserved := _RESERVED.search(encoded):
        raise RecordError(f"the text holds the Unicode noncharacter U+{ord(reserved[0].decode()):X}. Remove it.")
    return value if isinstance(value, str) else encoded.decode()


def from_json_text(value: Any) -> Any:
    """CSV, and some datasets, hold lists as JSON text."""
    try:
        return json.loads(value or "null") if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value or value.get("type") in ITEM_TYPES)


def holds_messages(value: Any) -> bool:
    """Whether it is a message, or a list that starts with one."""
    return is_message(value[0] if isinstance(value, list) and value else value)
