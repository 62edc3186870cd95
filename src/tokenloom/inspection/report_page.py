"""The page of `tl.report`. Every value passes through `printable` and Jinja's escaping on its way into the template."""

import importlib.resources
from typing import Any

import jinja2

from tokenloom._version import __version__
from tokenloom.display import label_of, one_line, percent, printable
from tokenloom.quantities import short_count

_LABEL_LENGTH = 120
_OPENING_CHARACTERS, _OPENING_LINES = 320, 7


def page_of(facts: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        autoescape=True, finalize=_finalized, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "number": "{:,}".format,
        "short": short_count,
        "share_of": lambda part, whole: percent(part / max(whole, 1)),
        "label": lambda row: one_line(row["name"] if "name" in row else label_of(row), _LABEL_LENGTH),
        "value": lambda number: f"{number:.5g}" if isinstance(number, float) else str(number),
        "opening": _opening,
    }
    template = importlib.resources.files(__package__).joinpath("report_page.html").read_text("utf-8")
    return environment.from_string(template).render(facts, version=__version__)


def _finalized(value: object) -> object:
    """What a macro gives is HTML already, and stays so."""
    return value if hasattr(value, "__html__") else printable(value)


def _opening(text: str) -> str:
    """What shows of a document until the reader asks for more."""
    return "\n".join(text[:_OPENING_CHARACTERS].split("\n")[:_OPENING_LINES])
