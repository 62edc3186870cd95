"""Users' text, values and shares, as a terminal, a picture or a page shows them."""

import re
from collections.abc import Mapping
from typing import Any

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """With control characters, and those that reorder text, spelled out."""
    return CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def one_line(text: object, longest: int) -> str:
    """Printable, for a label."""
    line = printable(text).replace("\n", "\\n").replace("\t", "\\t")
    return line if len(line) <= longest else line[: longest - 1] + "…"


def label_of(row: Mapping[str, Any]) -> str:
    """The value or the range of a row of a breakdown, in words."""
    if "other_values" in row:
        return f"({row['other_values']:,} other values)"
    if "value" in row:
        return "(null)" if row["value"] is None else str(row["value"])
    low, high = row["from"], row["to"]
    if low is None:
        return "any" if high is None else f"under {high}"
    return f"{low} and up" if high is None else f"{low} to under {high}"


def counted(count: int, one: str, several: str = "") -> str:
    """Such as "1 document" or "1,200 documents". `several` is for a plural that does not just add an s."""
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def percent(share: float) -> str:
    return f"{share:.2%}" if share >= 1e-4 or not share else f"{100 * share:.2g}%"
