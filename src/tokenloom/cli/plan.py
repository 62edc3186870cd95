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
    shuffle: run_options.Shuffle = True,
    shuffle_documents: run_options.ShuffleDocuments = False,
    packing: run_options.Packing = None,
    overlong: options.Overlong = None,
    pad_documents_to: run_options.PadDocumentsTo = None,
    plot: Annotated[str | None, Option(help="Draw shares and epochs over the run.", metavar="FILE.png")] = None,
    data_path: Annotated[bool, Option(help="Print only Megatron's --data-path list.")] = False,
    split: options.Split = None,
    dtype: options.Dtype = None,
    json: options.Json = False,
) -> None:
    """Show what a run will draw from each source."""
    arguments = options.passed_on(locals(), "json", "shuffle_documents")
    arguments["shuffle"] = run_options.shuffle_of(shuffle, shuffle_documents)
    planned = tl.plan(**arguments)
    if json:
        print_json(planned)
        return
    if data_path:
        print_data_path(planned["data_path"])
        return
    sources = planned["sources"]
    say(f"{short_count(planned['tokens'])} tokens: {planned['samples']:,} samples of {seq_len:,}\n")
    table(["source", "tokens", "share", "drawn", "epochs"], [row for each in sources for row in _source_rows(each)])
    _print_repeats(planned)
    if len(stages := planned["stages"]) > 1:
        say()
        rows = [[each["name"], *(percent(stage["shares"][n]) for stage in stages)] for n, each in enumerate(sources)]
        table(["stage", *(f"from {short_count(stage['from_tokens'])}" for stage in stages)], rows)
    if planned["exclusions"]:
        _print_exclusions(planned)
    if rows := [_waste(each, name, seq_len) for each in sources for name in each.get("packing", ())]:
        say()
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


def _print_repeats(planned: dict[str, Any]) -> None:
    """Only where the table of sources counts some document more than once."""
    repeats = planned["repeats"]
    parts = [part for source in planned["sources"] for part in source["members"] or [source] if part["epochs"]]
    distinct = sum(each["documents"] for each in repeats)
    if distinct < sum(part["documents"] for part in parts):
        mean = sum(each["epochs"] * each["documents"] for each in repeats) / distinct
        say(
            f"\nSources overlap or repeat documents. The {distinct:,} distinct ones have {mean:,.2f} epochs on "
            f"average, and {repeats[-1]['documents']:,} of them {repeats[-1]['epochs']:,.2f}."
        )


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


def _waste(source: dict[str, Any], packing: str, seq_len: int) -> list[Any]:
    waste, used = source["packing"][packing], " (used)" if packing == source["packed_by"] else ""
    padding = percent(waste["padding_tokens"] / max(waste["rows"] * seq_len, 1))
    counts = [waste[key] for key in ("cut_documents", "dropped_documents", "dropped_tokens")]
    return [source["name"], packing + used, waste["rows"], padding, *counts]
