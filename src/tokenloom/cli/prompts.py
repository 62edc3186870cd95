"""The command that makes benchmark prompts."""

from typing import Any

import tokenloom as tl
from tokenloom import storage
from tokenloom.cli.declare import JSON, REQUIRED, Flag, command
from tokenloom.cli.output import print_json, say, table
from tokenloom.errors import TokenloomError
from tokenloom.settings.declare import About


@command(
    "settings.prompts:PromptsSettings",
    inputs={"default": None},
    input=Flag(About("An INPUT, as vLLM spells it.", "INPUT", repeatable=True), str, None),
    out={"default": REQUIRED, "alias": "--output"},
    json=JSON,
)
def prompts(inputs: list[str], input: list[str], json: bool, **arguments: Any) -> None:
    """Cut benchmark prompts of exact token lengths from real text."""
    if not inputs + input:
        raise TokenloomError("No input was given. Name a text file, a URL or a prepared dataset.")
    made, seed = tl.prompts(storage.Paths(inputs + input), **arguments), arguments["seed"]
    if json:
        print_json(made.summary())
        return
    notes = [f"A server caches prefixes, so a second run against a warm one needs a --seed other than {seed}."]
    if made.arrivals and arguments["format"] not in ("aiperf", "guidellm"):
        notes.append("This format has no arrival times. To replay the trace's, pass --format aiperf or guidellm.")
    _report(made.summary(), arguments["out"], notes)


def _report(summary: dict[str, Any], out: str, notes: list[str]) -> None:
    count, sides = summary["num_prompts"], {side: summary[f"{side}_len"] for side in ("input", "output")}
    rows = [
        [side, *(f"{value:,.1f}" if isinstance(value, float) else value for value in figures.values())]
        for side, figures in sides.items()
    ]
    table(["tokens", *sides["input"]], rows)
    if len(summary["sources"]) > 1:
        say()
        table(["source", "prompts", "share"], [[name, n, f"{n / count:.1%}"] for name, n in summary["sources"].items()])
    say(f"\nTokens that the server adds to each prompt, counted above: {summary['overhead']:,}")
    say(f"Shared-prefix rate: {summary['shared_prefix_rate']:.1%} of the input tokens could come from a prefix cache")
    say(f"Wrote {count:,} {'prompts' if count > 1 else 'prompt'} to {out}")
    for note in notes:
        say(note)
    if summary["command"]:
        say(f"\nTo use the file as it is:\n  {summary['command']}")
