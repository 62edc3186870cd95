"""`tokenloom select`."""

from typing import Annotated

import tokenloom as tl
from tokenloom.cli import options
from tokenloom.cli.declare import Option
from tokenloom.cli.info import show_selection
from tokenloom.cli.output import print_json, say


def select(
    data: options.DatasetPath,
    out: Annotated[str, Option(help="The folder to store the selection in.", metavar="DIR")],
    where: Annotated[
        str | None,
        Option(
            help='Keep documents for which this holds: "score >= 3".',
            metavar="SQL",
            if_repeated='Join conditions with "and".',
        ),
    ] = None,
    repeat: Annotated[
        str | None,
        Option(help="How often to list each; may be fractional.", metavar="SQL", if_repeated="Join factors with *."),
    ] = None,
    without: Annotated[
        list[str] | None, Option(help="Leave out its documents; repeatable.", metavar="SELECTION")
    ] = None,
    join: Annotated[
        str | None,
        Option(
            help="More columns, from Parquet, CSV or JSON Lines.",
            metavar="FILE",
            if_repeated="For more columns, select again from the result: it keeps those that were joined.",
        ),
    ] = None,
    on: Annotated[
        str | None,
        Option(
            help="What matches --join's rows to documents.",
            metavar="COLUMN,...",
            if_repeated="Join columns with commas.",
        ),
    ] = None,
    tokens: Annotated[
        str | None, Option(help="Keep a random subset of this size, such as 10B.", metavar="COUNT")
    ] = None,
    seed: Annotated[int, Option(help="For --tokens and a fractional --repeat.", metavar="N")] = 0,
    overwrite: Annotated[bool, Option(help="Replace a selection that is in --out.")] = False,
    split: options.Split = None,
    dtype: options.Dtype = None,
    json: options.Json = False,
) -> None:
    """Choose, repeat and subsample documents by their columns, without copying tokens."""
    arguments = options.passed_on(locals(), "json")
    from tokenloom.datasets.dataset import node_of
    from tokenloom.tools.info import selection_facts

    facts = selection_facts(node_of(tl.select(**arguments)))
    assert facts is not None
    if json:
        print_json(facts)
    else:
        show_selection(facts)
        say(f"Wrote {out}")
