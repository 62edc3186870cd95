"""Users' text and shares, as a terminal, a picture or a page shows them."""

import re

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    """With control characters, and those that reorder text, spelled out."""
    return CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def one_line(text: object, longest: int) -> str:
    """Printable, for a label."""
    line = printable(text).replace("\n", "\\n").replace("\t", "\\t")
    return line if len(line) <= longest else line[: longest - 1] + "…"


def percent(share: float) -> str:
    return f"{share:.2%}" if share >= 1e-4 or not share else f"{100 * share:.2g}%"
