"""Settings that say how inputs are read."""

from dataclasses import dataclass

from tokenloom.inputs.formats import INPUT_FORMATS
from tokenloom.settings.declare import setting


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


@dataclass(frozen=True, kw_only=True)
class HubSettings:
    """Which part of a Hugging Face dataset is read."""

    config: str | None = setting(None, help="Of a Hugging Face dataset.", metavar="NAME")
    split: str | None = setting(None, help="Of a Hugging Face dataset.  [default: train]", metavar="NAME")
    revision: str | None = setting(None, help="Of a Hugging Face dataset.", metavar="NAME")
