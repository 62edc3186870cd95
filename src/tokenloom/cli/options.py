"""Options that several commands share, so that each is spelled and explained once."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

DatasetPath = Annotated[str, Argument(help="A prepared folder, a config file or a shard.", metavar="PATH")]
Split = Annotated[str | None, Option(help="Which split of a folder.  [default: train]", metavar="NAME")]
Dtype = Annotated[str | None, Option(help="The token width of files that do not record it.", metavar="uint16|uint32")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
SeqLen = Annotated[int, Option(help="Input tokens per sample.", metavar="N")]
Overlong = Annotated[
    str, Option(help="What best_fit does to a document longer than a row.", metavar="split|truncate|drop")
]

OutFolder = Annotated[str, Option(help="The folder to write: a path or a URL.", metavar="DIR")]
Format = Annotated[str, Option(help="The shards' format.", metavar="megatron|fast-llm")]
ShardSize = Annotated[str, Option(help="Bytes of input per shard.", metavar="SIZE")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what an earlier run wrote in the folder.")]

TOKENIZER_HELP = "A hub name (NAME or NAME@REVISION), a folder, a tokenizer.json, a character vocabulary, or bytes."
TextField = Annotated[str, Option(help="The field or column of the text; meta.text for a nested one.", metavar="FIELD")]
InputFormat = Annotated[
    str | None, Option(help="For files whose suffix does not say.", metavar="json|parquet|arrow|csv|tsv|text")
]
Encoding = Annotated[
    str | None, Option(help="Of text files that have no byte order mark.  [default: utf-8]", metavar="NAME")
]
DocumentPer = Annotated[str, Option(help="How plain text is divided.", metavar="file|line|paragraph")]
Separator = Annotated[str | None, Option(help=r"Divide plain text at this string; \n and \t work.", metavar="TEXT")]


def passed_on(arguments: dict[str, Any], *own: str) -> dict[str, Any]:
    """A command's arguments, less its `own`, are those of the function of the same name."""
    return {name: value for name, value in arguments.items() if name not in own}


def as_paths(names: list[str]) -> list[str | Path]:
    """So that a slip in typing one is an error: a list of strings could be taken for texts."""
    return [name if "://" in name else Path(name) for name in names]


def unescape(separator: str | None) -> str | None:
    return separator and separator.replace("\\n", "\n").replace("\\t", "\t")
