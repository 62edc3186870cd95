"""`tokenloom plan`."""

from typing import Annotated, Any

import tokenloom as tl
from tokenloom.cli import options, run_options
from tokenloom.cli.data_path import print_data_path
from tokenloom.cli.declare import Option
from tokenloom.cli.output import notice, percent, print_json, say, table
from tokenloom.quantities import short_count

_LISTED_MEMBERS = 20


def plan(
    path: options.DatasetPath,
    tokens: options.Tokens = None,
    seq_len: options.SeqLen = 2048,
    seed: run_options.Seed = 0,
    packing: Annotated[
        str | None, Option(help="Plan for this packing, and report what both waste.", metavar="concat|best_fit")
    ] = None,
    overlong: options.Overlong = "split",
    plot: Annotated[str | None, Option(help="Draw shares and epochs over the run.", metavar="FILE.png")] = None,
    data_path: Annotated[bool, Option(help="Print only Megatron's --data-path list.")] = False,
    split: options.Split = None,
    dtype: options.Dtype = None,
    json: options.Json = False,
) -> None:
    """Show what a run will draw from each source."""
    planned = tl.plan(**options.passed_on(locals(), "json"))
    if json:
        print_json(planned)
        return
    if data_path:
        print_data_path(planned["data_path"])
        return
    sources = planned["sources"]
    say(f"{short_count(planned['tokens'])} tokens: {planned['samples']:,} samples of {seq_len:,}\n")
    table(["source", "tokens", "share", "drawn", "epochs"], [row for each in sources for row in _source_rows(each)])
    if len(stages := planned["stages"]) > 1:
        say()
        rows = [[each["name"], *(percent(stage["shares"][n]) for stage in stages)] for n, each in enumerate(sources)]
        table(["stage", *(f"from {short_count(stage['from_tokens'])}" for stage in stages)], rows)
    if planned["exclusions"]:
        _print_exclusions(planned)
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


def _source_rows(source: dict[str, Any]) -> list[list[str]]:
    def row(name: str, part: dict[str, Any]) -> list[str]:
        drawn = [percent(part["share"]), short_count(part["tokens_drawn"]), f"{part['epochs']:,.2f}"]
        return [name, short_count(part["tokens"]), *drawn]

    members, rows = source["members"], [row(source["name"], source)]
    if len(members) > _LISTED_MEMBERS:
        members = sorted(members, key=lambda member: -member["share"])
    for member in members[:_LISTED_MEMBERS]:
        copies = f" (listed {member['copies']:,} times)" if member["copies"] > 1 else ""
        rows.append(row(f"  {member['name']}{copies}", member))
    if len(members) > _LISTED_MEMBERS:
        rows.append([f"  {len(members) - _LISTED_MEMBERS:,} more in --json", "", "", "", ""])
    return rows


def _print_exclusions(planned: dict[str, Any]) -> None:
    say()
    rows = [
        [each["name"], short_count(each["from_tokens"]), each["documents"], short_count(each["tokens"])]
        for each in planned["exclusions"]
    ]
    table(["excluded", "from", "documents", "tokens"], rows)
    padding, about = planned["excluded_tokens"], "about " if planned["excluded_tokens_are_estimated"] else ""
    share = percent(padding / planned["tokens"])
    say(f"That turns {about}{short_count(padding)} tokens into padding: {share} of the run.")


def _waste(source: str, packing: str, waste: dict[str, int], seq_len: int) -> list[Any]:
    padding = percent(waste["padding_tokens"] / max(waste["rows"] * seq_len, 1))
    counts = [waste[key] for key in ("cut_documents", "dropped_documents", "dropped_tokens")]
    return [source, packing, waste["rows"], padding, *counts]
