"""`tokenloom discover`."""

from typing import Annotated

import tokenloom as tl
from tokenloom.cli import options
from tokenloom.cli.data_path import print_data_path
from tokenloom.cli.declare import Argument, Option
from tokenloom.cli.output import list_left_out, notice, percent, print_json, say, table


def discover(
    path: Annotated[str, Argument(help="The top of the tree.", metavar="DIR")],
    out: Annotated[str | None, Option(help="The config to write.", metavar="FILE")] = None,
    split: Annotated[str, Option(help="Whose shards to take, or all.", metavar="NAME")] = "train",
    ignore: Annotated[list[str] | None, Option(help="Leave out what matches; repeatable.", metavar="GLOB")] = None,
    dtype: options.Dtype = None,
    on_error: Annotated[str, Option(help="What an unreadable shard does.", metavar="fail|skip")] = "fail",
    temperature: Annotated[float, Option(help="Weigh top-level folders by tokens ** (1 / T).", metavar="T")] = 1.0,
    max_epochs: Annotated[float | None, Option(help="Cap each top-level folder; needs --tokens.", metavar="N")] = None,
    tokens: options.Tokens = None,
    data_path: Annotated[bool, Option(help="Print only Megatron's --data-path list.")] = False,
    json: options.Json = False,
) -> None:
    """Find the shards in a tree of folders, and write a blend of them."""
    ignore = ignore or []
    found = tl.discover(**options.passed_on(locals(), "json", "data_path"))
    if json:
        print_json(found)
    elif not data_path:
        rows = [
            ["  " * row["depth"] + row["name"].rpartition("/")[2], row["shards"], row["tokens"], percent(row["share"])]
            for row in found["tree"]
        ]
        table(["folder", "shards", "tokens", "share"], rows)
        list_left_out(found["left_out"])
        say(f"Wrote {out}" if out else "Pass --out to write the blend.")
    else:
        from tokenloom.tools.data_path import NEEDS_CONVERTING  # it loads NumPy, which --help does without

        if found["data_path"] is None:
            raise tl.TokenloomError(" ".join(found["data_path_cautions"]) or NEEDS_CONVERTING)
        print_data_path(found["data_path"])
        for caution in found["data_path_cautions"]:
            notice("Warning", caution)
