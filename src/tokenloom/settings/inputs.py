"""Settings that say how inputs are read."""

from collections.abc import Sequence

from tokenloom.hazards import HAZARDS
from tokenloom.inputs.formats import INPUT_FORMATS
from tokenloom.settings.declare import declared, setting, unescaped

QUOTINGS = ("double", "backslash", "none")


@declared
class FileSettings:
    """How files are read. Every command that reads text takes these."""

    input_format: str | None = setting(
        None, "The format of files whose suffix does not say.", choices=tuple(INPUT_FORMATS)
    )
    encoding: str | None = setting(
        None, "The encoding of text files that have no byte order mark.  [default: utf-8]", "NAME"
    )
    delimiter: str | None = setting(
        None, r"Between the cells of CSV; \t works.  [default: the , ; | or tab in the header]", "TEXT", parse=unescaped
    )
    quoting: str | None = setting(
        None,
        'How a quoted cell of CSV holds a quote: as "", or as \\". With none, quotes are text.  [default: double]',
        choices=QUOTINGS,
    )
    column_names: str | Sequence[str] | None = setting(
        None, "The columns of CSV that has no header row, in order.", "A,B,..."
    )
    records_field: str | None = setting(None, "The field of a JSON object that holds the list of records.", "NAME")
    allow: str | Sequence[str] | None = setting(
        None, f"Go on despite a hazard that would stop the run: {', '.join(HAZARDS)}.", "NAME", repeatable=True
    )


@declared
class ReadSettings(FileSettings):
    """How plain text is read."""

    document_per: str = setting("file", "How plain text is divided.", choices=("file", "line", "paragraph"))
    separator: str | None = setting(None, r"Divide plain text at this string; \n and \t work.", "TEXT", parse=unescaped)
    unknown_as_text: bool = setting(False, "Take files of unknown suffix as plain text, unless they are binary.")


@declared
class HubSettings:
    """Which part of a Hugging Face dataset is read."""

    config: str | None = setting(None, "Which config of a Hugging Face dataset.", "NAME")
    split: str | None = setting(
        None,
        "Which split of a Hugging Face dataset, or a part such as train[:10%]; or the only one to take of a prepared "
        "dataset.  [default: train]",
        "NAME",
    )
    revision: str | None = setting(None, "Which branch, tag or commit of a Hugging Face dataset.", "NAME")
