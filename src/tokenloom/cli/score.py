"""`tokenloom score`."""

import shlex
from typing import Annotated, Any

import tokenloom as tl
from tokenloom.cli import options, searching
from tokenloom.cli.declare import Option
from tokenloom.cli.output import print_json, say, table


def score(
    data: options.DatasetPath,
    out: options.OutFolder,
    name: Annotated[str, Option(help="Of the new column. It goes in front of the names of several.")] = "score",
    stats: Annotated[bool, Option(help="Add bytes_per_token, letter_share, repeated_share and token_prior.")] = False,
    tokenizer: searching.Tokenizer = None,
    split: options.Split = None,
    dtype: options.Dtype = None,
    overwrite: searching.Overwrite = False,
    workers: searching.Workers = None,
    engine: searching.Engine = "local",
    ray_address: searching.RayAddress = None,
    part: searching.Part = None,
    json: options.Json = False,
) -> None:
    """Give every document new columns, to select by."""
    scored = tl.score(**options.passed_on(locals(), "json"), progress=True)
    if json:
        print_json({"finished": True, **scored.report} if scored else {"finished": False})
    elif scored is None:
        say("This part is done. The last part to end stores the result.")
    else:
        say(f"Scored {scored.num_documents:,} documents ({scored.num_tokens:,} tokens).", "bold")
        _print_report(scored.report, out)


def _print_report(report: dict[str, Any], out: str) -> None:
    def figure(value: float | None) -> str:
        return "" if value is None else f"{value:.4g}"

    say()
    columns = report["columns"]
    rows = [[each["name"], *(figure(each[key]) for key in ("min", "mean", "max")), each["nulls"]] for each in columns]
    table(["column", "min", "mean", "max", "nulls"], rows)
    if numbers := [each["name"] for each in columns if each["mean"] is not None and each["name"].isidentifier()]:
        condition = f"percentile({numbers[0]}) >= 0.5"
        say(f"\nThey are columns of {out}. To keep the upper half of the tokens:")
        say("  " + shlex.join(["tokenloom", "select", out, "--where", condition, "--out", f"{out.rstrip('/')}-best"]))
