"""The command that builds a character or word vocabulary."""

import unicodedata
from typing import Any

import tokenloom as tl
from tokenloom.cli.declare import JSON, command
from tokenloom.cli.output import print_json, say, table

_LISTED = 10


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
