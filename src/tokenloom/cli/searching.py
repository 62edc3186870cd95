"""What `find`, `duplicates` and `leaks` share: their options, and how they end."""

import json
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from tokenloom import storage
from tokenloom.cli.declare import Option
from tokenloom.cli.output import percent, print_json, printable, say

if TYPE_CHECKING:
    from tokenloom.curation.findings import Findings

Out = Annotated[
    str | None,
    Option(help="Store what is found as a selection here. The search then resumes if killed.", metavar="DIR"),
]
Tokenizer = Annotated[str | None, Option(help="For shards that do not record theirs.", metavar="NAME")]
Overwrite = Annotated[bool, Option(help="Replace a selection that is in --out.")]
Workers = Annotated[int | None, Option(help="[default: one per core]", metavar="N")]
Engine = Annotated[str, Option(help="Where the search runs.", metavar="local|ray")]
RayAddress = Annotated[str | None, Option(help="The Ray cluster to join.", metavar="ADDRESS")]
Part = Annotated[str | None, Option(help="Search one share; auto asks Slurm or torchrun.", metavar="I/N|auto")]

_WIDEST = 160


def print_findings(
    found: "Findings | None", arguments: dict[str, Any], print_report: Callable[[dict[str, Any]], None], what: str
) -> None:
    """`arguments` are the command's. `what` says of the documents why they were found."""
    if found is None:
        if arguments["json"]:
            print_json({"finished": False})
        else:
            say("This part is done. The last part to end stores the selection.")
        return
    if arguments["json"]:
        print_json({"finished": True, "documents": found.num_documents, "tokens": found.num_tokens, **found.report})
        return
    searched = found.report["searched"]
    share = percent(found.num_tokens / (searched["tokens"] or 1))
    say(f"{found.num_documents:,} of {searched['documents']:,} documents {what} ({share} of the tokens).", "bold")
    print_report(found.report)
    if found.num_documents:
        _print_next_step(arguments)
        _print_exclusion(arguments["out"] or "found", found.report.get("run", {}).get("tokens_taken"))


def _print_next_step(arguments: dict[str, Any]) -> None:
    out, data = arguments["out"], arguments["data"]
    if out is None:
        say("\nTo subtract them, run this again with --out found, and then:")
    else:
        say(f"\nThey are the selection {out}. To subtract them:")
    out = out or "found"
    opening = [word for name in ("split", "dtype") if arguments[name] for word in (f"--{name}", arguments[name])]
    say(
        "  "
        + shlex.join(["tokenloom", "select", data, *opening, "--without", out, "--out", f"{out.rstrip('/')}-removed"])
    )


def _print_exclusion(out: str, tokens_taken: int | None) -> None:
    if tokens_taken is not None:
        say("That is for a new run. To go on from this state without them, add to the stages of the run's config:")
        say(f"  - {{from_tokens: {tokens_taken}, exclude: [{json.dumps(storage.absolute(out), ensure_ascii=False)}]}}")


def title_of(example: dict[str, Any]) -> str:
    dataset = f" ({example['dataset']})" if example["dataset"] else ""
    return f"document {example['document']:,}{dataset}: {example['place']}"


def side_by_side(left: tuple[str, str], right: tuple[str, str]) -> None:
    """Two texts, each under its title."""
    import shutil

    from rich.cells import cell_len
    from rich.console import Console
    from rich.text import Text

    width, console = max((min(shutil.get_terminal_size().columns, _WIDEST) - 3) // 2, 20), Console()
    for texts, style in zip(zip(left, right, strict=True), ("cyan", ""), strict=True):
        columns = [Text(printable(" ".join(text.split()))).wrap(console, width, overflow="fold") for text in texts]
        for row in range(max(map(len, columns))):
            one, other = (column[row].plain.rstrip() if row < len(column) else "" for column in columns)
            say(f"{one}{' ' * (width - cell_len(one))} │ {other}".rstrip(), style)
