"""`tokenloom plan`."""

from typing import Annotated, Any

from typer import Option

import tokenloom as tl
from tokenloom.cli import options
from tokenloom.cli.output import notice, percent, print_json, say, table
from tokenloom.quantities import short_count


def plan(
    path: options.DatasetPath,
    tokens: options.Tokens = None,
    seq_len: options.SeqLen = 2048,
    packing: Annotated[
        str | None, Option(help="Plan for this packing, and report what both waste.", metavar="concat|best_fit")
    ] = None,
    overlong: options.Overlong = "split",
    plot: Annotated[str | None, Option(help="Draw shares and epochs over the run.", metavar="FILE.png")] = None,
    split: options.Split = None,
    dtype: options.Dtype = None,
    json: options.Json = False,
) -> None:
    """Show what a run will draw from each source."""
    planned = tl.plan(**options.passed_on(locals(), "json"))
    if json:
        print_json(planned)
        return
    sources = planned["sources"]
    say(f"{short_count(planned['tokens'])} tokens: {planned['samples']:,} samples of {seq_len:,}\n")
    rows = [
        [
            each["name"],
            short_count(each["tokens"]),
            percent(each["share"]),
            short_count(each["tokens_drawn"]),
            f"{each['epochs']:,.2f}",
        ]
        for each in sources
    ]
    table(["source", "tokens", "share", "drawn", "epochs"], rows)
    if len(stages := planned["stages"]) > 1:
        say()
        rows = [[each["name"], *(percent(stage["shares"][n]) for stage in stages)] for n, each in enumerate(sources)]
        table(["stage", *(f"from {short_count(stage['from_tokens'])}" for stage in stages)], rows)
    if packing:
        say()
        rows = [
            _waste(each["name"], name, waste, seq_len) for each in sources for name, waste in each["packing"].items()
        ]
        table(["per epoch", "packing", "rows", "padding", "documents cut", "documents dropped", "tokens dropped"], rows)
    for warning in planned["warnings"]:
        notice("Warning", warning)
    if plot:
        say(f"Wrote {plot}")


def _waste(source: str, packing: str, waste: dict[str, int], seq_len: int) -> list[Any]:
    padding = percent(waste["padding_tokens"] / max(waste["rows"] * seq_len, 1))
    counts = [waste[key] for key in ("cut_documents", "dropped_documents", "dropped_tokens")]
    return [source, packing, waste["rows"], padding, *counts]
