"""Print Megatron's `--data-path` list so that the shell hands each word on as it is."""

import re
import shlex
import sys

from tokenloom.cli.output import printable, say
from tokenloom.errors import TokenloomError

_TAKEN_APART = re.compile(r"[ \t\n*?]")


def print_data_path(words: list[str]) -> None:
    """From a terminal the list is pasted, which takes quotes. `$(...)` would keep quotes as part of the paths."""
    if sys.stdout.isatty():
        say(shlex.join(words))
        return
    for word in words:
        if _TAKEN_APART.search(word) or printable(word) != word:
            raise TokenloomError(
                f"{word}: a shell's $(...) would not keep this path whole, as it has a blank, a wildcard or a control "
                "character. Rename its folder, or reach it through a link with a plain name."
            )
    say(" ".join(words))
