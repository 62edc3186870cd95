"""The command that builds a character or word vocabulary."""

import unicodedata
from typing import Annotated

import tokenloom as tl
from tokenloom.cli import options
from tokenloom.cli.declare import Argument, Option
from tokenloom.cli.output import print_json, say, table
from tokenloom.settings import Settings

_LISTED = 10


def vocab(
    inputs: Annotated[list[str], Argument(help="Files, folders, globs or URLs.")],
    out: Annotated[str | None, Option(help="The file to write. Without it, only report.", metavar="FILE")] = None,
    min_count: Annotated[int, Option(help="Leave out what occurs less often.", metavar="N")] = 1,
    max_size: Annotated[int | None, Option(help="The most items to keep, <unk> included.", metavar="N")] = None,
    coverage: Annotated[float, Option(help="Stop once this share of the text is covered.", metavar="SHARE")] = 1.0,
    unk: Annotated[bool, Option(help="Give id 0 to <unk>; without it unknowns are errors.")] = True,
    split_on_char: Annotated[bool, Option(help="Count characters, or else words.")] = True,
    document_delimiter: Annotated[str, Option(help=r"What ends a document; \n and \t work.", metavar="TEXT")] = r"\n",
    whole: Annotated[bool, Option(help="Read each text whole, with no document delimiter.")] = False,
    format: Annotated[
        str | None, Option(help="[default: flair for .pkl and .pickle, or else json]", metavar="json|flair")
    ] = None,
    text_field: options.TextField = Settings.text_field,
    input_format: options.InputFormat = None,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    quoting: options.Quoting = None,
    column_names: options.ColumnNames = None,
    records_field: options.RecordsField = None,
    allow: options.Allow = None,
    json: options.Json = False,
) -> None:
    """Build a vocabulary of characters or words. Show how much of the text it covers."""
    arguments = options.passed_on(locals(), "json", "whole")
    arguments["document_delimiter"] = None if whole else options.unescape(document_delimiter)
    arguments["delimiter"] = options.unescape(delimiter)
    vocabulary = tl.vocab(**arguments)
    counts = vocabulary.counts
    kept = [item for item in vocabulary.items if counts[item]]
    dropped = sorted((item for item in counts if item not in vocabulary), key=lambda item: (-counts[item], item))
    total, unknown = counts.total(), sum(counts[item] for item in dropped)
    lists = {"rarest_kept": kept[::-1][:_LISTED], "commonest_dropped": dropped[:_LISTED]}
    if json:
        figures = {"size": len(vocabulary), "total": total, "distinct": len(counts), "unknown": unknown}
        listed = {name: [{"item": item, "count": counts[item]} for item in items] for name, items in lists.items()}
        print_json({"out": out, **figures, "coverage": vocabulary.coverage, **listed})
        return
    units = "characters" if split_on_char else "words"
    say(f"Kept {len(kept):,} of {len(counts):,} distinct {units}: {len(vocabulary):,} ids, {vocabulary.dtype}")
    share = (total - unknown) * 10**6 // total / 10**6  # rounded down, so that 100% means all
    say(f"Coverage: {share:.4%} of {total:,} {units} ({unknown:,} unknown)")
    for name, items in lists.items():
        if items:
            say()
            table([name.replace("_", " "), "count"], [[_label(item, split_on_char), counts[item]] for item in items])
    say(f"\nSaved: {out}" if out else "\nNothing was saved. Pass --out FILE.")


def _label(item: str, is_character: bool) -> str:
    """Rare characters are often invisible, or look like common ones."""
    if is_character:
        return f"U+{ord(item):04X} {item!r} {unicodedata.name(item, '').lower()}"
    return item if len(item) <= 60 else item[:57] + "..."
