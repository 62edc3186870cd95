"""The commands that make a mix and say what it will do."""

import shlex
from typing import Annotated, Any

from typer import Argument, Option

import tokenloom as tl
from tokenloom.cli import options
from tokenloom.cli.output import list_left_out, notice, print_json, say, table
from tokenloom.quantities import short_count

Tokens = Annotated[str | None, Option(help="The length of the run, such as 1.4T.", metavar="COUNT")]


def _percent(share: float) -> str:
    return f"{share:.2%}" if share >= 1e-4 or not share else f"{100 * share:.2g}%"


def discover(
    path: Annotated[str, Argument(help="The top of the tree.", metavar="DIR")],
    out: Annotated[str | None, Option(help="The config to write.", metavar="FILE")] = None,
    split: Annotated[str, Option(help="Whose shards to take, or all.", metavar="NAME")] = "train",
    ignore: Annotated[list[str] | None, Option(help="Leave out what matches; repeatable.", metavar="GLOB")] = None,
    dtype: options.Dtype = None,
    on_error: Annotated[str, Option(help="What an unreadable shard does.", metavar="fail|skip")] = "fail",
    temperature: Annotated[float, Option(help="Weigh top-level folders by tokens ** (1 / T).", metavar="T")] = 1.0,
    max_epochs: Annotated[float | None, Option(help="Cap each top-level folder; needs --tokens.", metavar="N")] = None,
    tokens: Tokens = None,
    data_path: Annotated[bool, Option("--data-path", help="Print only Megatron's --data-path list.")] = False,
    json: options.Json = False,
) -> None:
    """Find the shards in a tree of folders, and write a blend of them."""
    ignore = ignore or []
    found = tl.discover(**options.passed_on(locals(), "json", "data_path"))
    if json:
        print_json(found)
    elif not data_path:
        rows = [
            ["  " * row["depth"] + row["name"].rpartition("/")[2], row["shards"], row["tokens"], _percent(row["share"])]
            for row in found["tree"]
        ]
        table(["folder", "shards", "tokens", "share"], rows)
        list_left_out(found["left_out"])
        say(f"Wrote {out}" if out else "Pass --out to write the blend.")
    elif found["data_path"] is None:
        raise tl.TokenloomError(
            "Megatron cannot read all of these shards whole. Run `tokenloom convert` on them first."
        )
    else:
        say(shlex.join(found["data_path"]))


def plan(
    path: options.DatasetPath,
    tokens: Tokens = None,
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
            _percent(each["share"]),
            short_count(each["tokens_drawn"]),
            f"{each['epochs']:,.2f}",
        ]
        for each in sources
    ]
    table(["source", "tokens", "share", "drawn", "epochs"], rows)
    if len(stages := planned["stages"]) > 1:
        say()
        rows = [[each["name"], *(_percent(stage["shares"][n]) for stage in stages)] for n, each in enumerate(sources)]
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
    padding = _percent(waste["padding_tokens"] / max(waste["rows"] * seq_len, 1))
    counts = [waste[key] for key in ("cut_documents", "dropped_documents", "dropped_tokens")]
    return [source, packing, waste["rows"], padding, *counts]


def schema() -> None:
    """Print the JSON Schema of config files, for editors."""
    from tokenloom.config.models import json_schema

    print_json(json_schema())
