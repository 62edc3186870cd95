"""`tokenloom info`."""

import itertools

import tokenloom as tl
from tokenloom.cli import options
from tokenloom.cli.output import print_json, say, table
from tokenloom.errors import and_more

_BAR_WIDTH = 40
_LISTED_RANGES = 50


def info(
    path: options.DatasetPath, split: options.Split = None, dtype: options.Dtype = None, json: options.Json = False
) -> None:
    """Show counts, tokenizer, markers and document lengths. Of an unfinished folder, show what it lacks."""
    facts = tl.info(path, split=split, dtype=dtype)
    if json:
        print_json(facts)
        return
    if not facts["finished"]:
        missing = facts["missing_units"]
        say(f"Unfinished: {facts['units'] - len(missing):,} of {facts['units']:,} work units are done.")
        say(
            f"Missing units: {_as_ranges(missing)}. Unit U belongs to part U mod N."
            if missing
            else "Only the configs are missing."
        )
        return
    tokenizer, markers = facts["tokenizer"], facts["markers"]
    lines = {
        "dataset": facts["name"],
        "documents": f"{facts['documents']:,}",
        "tokens": f"{facts['tokens']:,}",
        "trained on": f"{facts['trained_tokens'] / max(facts['tokens'], 1):.1%} of the tokens",
        "shards": f"{facts['shards']:,} ({', '.join(facts['formats'] + facts['dtypes'])})",
        "tokenizer": f"{tokenizer['name']} ({tokenizer['vocab_size']:,} ids)" if tokenizer else "not recorded",
        "markers": ", ".join(
            f"{kind.upper()} {' '.join(map(str, ids)) or 'none'}" for kind, ids in (markers or {}).items()
        )
        or "not recorded, or mixed",
    }
    for name, value in lines.items():
        say(f"{name:<12}{value}")
    if len(facts["splits"] or ()) > 1:
        say()
        table(
            ["split", "documents", "tokens"],
            [[name, s["documents"], s["tokens"]] for name, s in facts["splits"].items()],
        )
    if lengths := facts["lengths"]:
        say(f"\nTokens per document: least {lengths['min']:,}, median {lengths['median']:,}, most {lengths['max']:,}")
        tallest = max(each["documents"] for each in lengths["histogram"])
        for each in lengths["histogram"]:
            bar = "█" * -(-each["documents"] * _BAR_WIDTH // tallest)
            say(f"{each['from']:>9,} - {each['to']:<9,} {each['documents']:>11,} {bar}")


def _as_ranges(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:_LISTED_RANGES])
    return listed + and_more(_LISTED_RANGES, len(runs))
