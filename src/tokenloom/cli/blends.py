"""The commands that make and explain blends: `discover`, `plan` and `schema`."""

import re
import shlex
import sys
from typing import Any

import tokenloom as tl
from tokenloom.cli.declare import JSON, Flag, command, with_flags
from tokenloom.cli.output import list_left_out, notice, print_json, say, table
from tokenloom.display import counted, percent, printable
from tokenloom.errors import TokenloomError
from tokenloom.quantities import short_count
from tokenloom.settings.declare import About

_LISTED_MEMBERS = 20
_TAKEN_APART = re.compile(r"[ \t\n*?]")


@command("settings.tools:DiscoverSettings", data_path=Flag(About("Print only Megatron's --data-path list.")), json=JSON)
def discover(data_path: bool, json: bool, **arguments: Any) -> None:
    """Find the shards in a tree of folders, and write a blend of them."""
    found, out = tl.discover(**arguments), arguments["out"]
    if json:
        print_json(found)
    elif not data_path:
        rows = [
            ["  " * row["depth"] + row["name"].rpartition("/")[2], row["shards"], row["tokens"], percent(row["share"])]
            for row in found["tree"]
        ]
        table(["folder", "shards", "tokens", "share"], rows)
        list_left_out(found["left_out"], with_flags)
        say(f"Wrote {out}" if out else "Pass --out to write the blend.")
    else:
        from tokenloom.blending.data_path import NEEDS_CONVERTING  # it loads NumPy, which --help does without

        if found["data_path"] is None:
            raise TokenloomError(" ".join(found["data_path_cautions"]) or NEEDS_CONVERTING)
        _print_data_path(found["data_path"])
        for caution in found["data_path_cautions"]:
            notice("Warning", with_flags(caution))


@command("settings.tools:PlanSettings", json=JSON)
def plan(json: bool, **arguments: Any) -> None:
    """Show what a run will draw from each source."""
    planned = tl.plan(**arguments)
    if json:
        print_json(planned)
        return
    if arguments["data_path"]:
        _print_data_path(planned["data_path"])
        return
    sources, seq_len = planned["sources"], planned["seq_len"]
    say(f"{short_count(planned['tokens'])} tokens: {counted(planned['samples'], 'sample')} of {seq_len:,}\n")
    table(["source", "tokens", "share", "drawn", "epochs"], [row for each in sources for row in _source_rows(each)])
    _print_repeats(planned)
    if len(stages := planned["stages"]) > 1:
        say()
        rows = [[each["name"], *(percent(stage["shares"][n]) for stage in stages)] for n, each in enumerate(sources)]
        table(["stage", *(f"from {short_count(stage['from_tokens'])}" for stage in stages)], rows)
    if planned["exclusions"]:
        _print_exclusions(planned)
    row_len = arguments["max_seq_len"] or seq_len
    if rows := [_waste(each, name, row_len) for each in sources for name in each.get("packing", ())]:
        say()
        table(["per epoch", "packing", "rows", "padding", "documents cut", "documents dropped", "tokens dropped"], rows)
    for warning in planned["warnings"]:
        notice("Warning", with_flags(warning))
    if plot := arguments["plot"]:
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


def _waste(source: dict[str, Any], packing: str, row_len: int) -> list[Any]:
    waste, used = source["packing"][packing], " (used)" if packing == source["packed_by"] else ""
    padding = percent(waste["padding_tokens"] / max(waste["rows"] * row_len, 1))
    counts = [waste[key] for key in ("cut_documents", "dropped_documents", "dropped_tokens")]
    return [source["name"], packing + used, waste["rows"], padding, *counts]


def _print_data_path(words: list[str]) -> None:
    """From a terminal the list is pasted, which takes quotes. `$(...)` would keep quotes as part of the paths."""
    if sys.stdout.isatty():
        say(shlex.join(words))
        return
    for word in words:
        if _TAKEN_APART.search(word) or printable(word) != word:
            raise TokenloomError(
                f"{word}: a shell's $(...) would not keep this path whole, as it has a blank, a wildcard or a control "
                "character. Rename its folder, or reach it through a link with a plain name."
            )
    say(" ".join(words))


@command()
def schema() -> None:
    """Print the JSON Schema of config files, for editors."""
    from tokenloom.config.models import json_schema

    print_json(json_schema())
