"""Settings that say how inputs are read."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenloom.hazards import HAZARDS
from tokenloom.inputs.formats import INPUT_FORMATS
from tokenloom.settings.declare import setting

QUOTINGS = ("double", "backslash", "none")


@dataclass(frozen=True, kw_only=True)
class ReadSettings:
    """How files are read."""

    input_format: str | None = setting(
        None, help="For files whose suffix does not say.", metavar="|".join(INPUT_FORMATS)
    )
    encoding: str | None = setting(
        None, help="Of text files that have no byte order mark.  [default: utf-8]", metavar="NAME"
    )
    document_per: str = setting("file", help="How plain text is divided.", metavar="file|line|paragraph")
    separator: str | None = setting(
        None, help=r"Divide plain text at this string; \n and \t work.", metavar="TEXT", escapes=True
    )
    delimiter: str | None = setting(
        None,
        help=r"Between the cells of CSV; \t works.  [default: the , ; | or tab in the header]",
        metavar="TEXT",
        escapes=True,
    )
    quoting: str | None = setting(
        None,
        help='How a quoted cell of CSV holds a quote: as "", or as \\". With none, quotes are text.  [default: double]',
        metavar="|".join(QUOTINGS),
    )
    column_names: str | Sequence[str] | None = setting(
        None, help="The columns of CSV that has no header row, in order.", metavar="A,B,..."
    )
    records_field: str | None = setting(
        None, help="The field of a JSON object that holds the list of records.", metavar="NAME"
    )
    unknown_as_text: bool = setting(False, help="Take files of unknown suffix as plain text, unless they are binary.")
    allow: str | Sequence[str] | None = setting(
        None,
        help=f"Go on despite a hazard that would stop the run: {', '.join(HAZARDS)}. May be repeated.",
        metavar="NAME",
        flag_type=list[str] | None,
    )


@dataclass(frozen=True, kw_only=True)
class HubSettings:
    """Which part of a Hugging Face dataset is read."""

    config: str | None = setting(None, help="Of a Hugging Face dataset.", metavar="NAME")
    split: str | None = setting(
        None, help="Of a Hugging Face dataset; or a part, such as train[:10%].  [default: train]", metavar="NAME"
    )
    revision: str | None = setting(None, help="Of a Hugging Face dataset.", metavar="NAME")
