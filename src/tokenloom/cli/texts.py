"""The commands that make one file of raw text: `prompts` and `vocab`."""

import unicodedata
from typing import Any

import tokenloom as tl
from tokenloom import storage
from tokenloom.cli.declare import JSON, REQUIRED, Flag, command
from tokenloom.cli.output import print_json, say, table
from tokenloom.errors import TokenloomError
from tokenloom.settings.declare import About

_LISTED = 10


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
    _print_prompts(made.summary(), arguments["out"], notes)


def _print_prompts(summary: dict[str, Any], out: str, notes: list[str]) -> None:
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


@command("settings.characters:VocabSettings", json=JSON)
def vocab(json: bool, **arguments: Any) -> None:
    """Build a vocabulary of characters or words. Show how much of the text it covers."""
    out, split_on_char = arguments["out"], arguments["split_on_char"]
    vocabulary = tl.vocab(**arguments)
    counts = vocabulary.counts
    kept = [item for item in vocabulary.items if counts[item]]
    dropped = sorted((item for item in counts if item not in vocabulary), key=lambda item: (-counts[item], item))
    total, unknown = counts.total(), sum(counts[item] for item in dropped)
    lists = {"rarest_kept": kept[::-1][:_LISTED], "commonest_dropped": dropped[:_LISTED]}
    if json:
        figures = {"size": len(vocabulary), "total": total, "distinct": len(counts), "unknown": unknown}
        listed = {name: [{"item": item, "count": counts[item]} for item in items] for name, items in lists.items()}
        print_json({"out": out, **figures, "coverage": vocabulary.coverage, **listed})
        return
    units = "characters" if split_on_char else "words"
    say(f"Kept {len(kept):,} of {len(counts):,} distinct {units}: {len(vocabulary):,} ids, {vocabulary.dtype}")
    share = (total - unknown) * 10**6 // total / 10**6  # rounded down, so that 100% means all
    say(f"Coverage: {share:.4%} of {total:,} {units} ({unknown:,} unknown)")
    for name, items in lists.items():
        if items:
            say()
            table([name.replace("_", " "), "count"], [[_label(item, split_on_char), counts[item]] for item in items])
    say(f"\nSaved: {out}" if out else "\nNothing was saved. Pass --out FILE.")


def _label(item: str, is_character: bool) -> str:
    """Rare characters are often invisible, or look like common ones."""
    if is_character:
        return f"U+{ord(item):04X} {item!r} {unicodedata.name(item, '').lower()}"
    return item if len(item) <= 60 else item[:57] + "..."
