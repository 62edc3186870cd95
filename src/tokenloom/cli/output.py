"""Terminal output. Whatever came from the user's data is printed as text: never as markup or control codes."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tokenloom.display import CONTROL, printable
from tokenloom.errors import TokenloomError

_LISTED = 10


def say(text: object = "", style: str = "", end: str = "\n") -> None:
    if style and sys.stdout.isatty():
        from rich.console import Console
        from rich.text import Text

        Console(soft_wrap=True).print(Text(printable(text), style), end=end)
    else:
        encoding = sys.stdout.encoding or "utf-8"
        _write(printable(text).encode(encoding, "backslashreplace").decode(encoding) + end)


def _write(text: str) -> None:
    """Flushes at once, since a write that fails only as Python exits can leave the exit code at 0."""
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:  # as after `| head`; Click ends quietly on it
        raise
    except OSError as error:
        raise TokenloomError(f"Cannot write the output: {error.strerror}. Send it somewhere else.") from error


def notice(kind: str, message: str) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr)


def print_json(content: Any) -> None:
    text = json.dumps(content, ensure_ascii=(sys.stdout.encoding or "utf-8").lower() != "utf-8", indent=2)
    _write(CONTROL.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """The first column is names and the others are figures. Nothing is cut to fit the terminal."""
    body = [
        [f"{cell:,}" if isinstance(cell, int) else printable(cell).replace("\n", "\\n") for cell in row] for row in rows
    ]
    widths = [max(map(_width, column)) for column in zip(header, *body, strict=True)]
    for number, row in enumerate([list(header), *body]):
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [row[0] + gaps[0], *(gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))]
        say("  ".join(cells).rstrip(), "" if number else "bold")


def _width(text: str) -> int:
    if text.isascii() and text.isprintable():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def list_left_out(left_out: dict[str, str], with_flags: Callable[[str], str]) -> None:
    for path, why in list(left_out.items())[:_LISTED]:
        say(f"Left out {path} ({with_flags(why)})")
    if len(left_out) > _LISTED:
        say(f"Left out {len(left_out) - _LISTED:,} more; --json lists them all.")
