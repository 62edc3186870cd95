"""`tokenloom report`."""

from typing import Any

import tokenloom as tl
from tokenloom.cli.declare import command
from tokenloom.cli.output import say


@command("settings.tools:ReportSettings")
def report(**arguments: Any) -> None:
    """Write one web page about a dataset: sizes, columns, sample documents and what each selection removed."""
    tl.report(**arguments)
    say(f"Wrote {arguments['out']}")
