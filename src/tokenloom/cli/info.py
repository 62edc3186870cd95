"""The commands that look into a dataset."""

import itertools
import sys
from typing import Annotated, Any

from typer import Option

import tokenloom as tl
from tokenloom.cli import options
from tokenloom.cli.output import print_json, say, table

_BAR_WIDTH = 40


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
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs[:50]) + ", ..." * (
        len(runs) > 50
    )


def verify(path: options.DatasetPath, dtype: options.Dtype = None) -> None:
    """Check every file against its checksum."""
    counts = tl.verify(path, dtype=dtype)
    say(f"Shards that match their checksums: {counts['shards_with_checksums']:,}")
    if others := counts["shards"] - counts["shards_with_checksums"]:
        say(f"Shards of other tools, which have no checksums, with a sound index: {others:,}")


def show(
    path: options.DatasetPath,
    seq_len: options.SeqLen = 2048,
    global_batch_size: Annotated[int, Option(help="Rows per step over all ranks.", metavar="N")] = 1,
    step: Annotated[int, Option(help="Counted from 0.", metavar="N")] = 0,
    seed: Annotated[int, Option(help="Of the run.", metavar="N")] = 0,
    shuffle: Annotated[bool, Option(help="As in the run.")] = True,
    packing: Annotated[str, Option(help="As in the run.", metavar="concat|best_fit")] = "concat",
    overlong: options.Overlong = "split",
    tokenizer: Annotated[str | None, Option(help="For shards that do not record theirs.", metavar="NAME")] = None,
    split: options.Split = None,
    dtype: options.Dtype = None,
    json: options.Json = False,
) -> None:
    """Print a training step's text and where it came from."""
    rows = tl.show(**options.passed_on(locals(), "json"))
    if json:
        print_json(rows)
        return
    masked = any(not part["trained"] for row in rows for piece in row["pieces"] for part in piece["text"])
    if masked:
        say(
            "Green text is trained on; dim text is not." if sys.stdout.isatty() else "⟦Text in brackets⟧ is trained on."
        )
    for row in rows:
        say(f"━━ step {step:,}, row {row['row']:,}: sample {row['sample']:,}", "bold")
        for piece in row["pieces"]:
            _print_piece(piece, masked)


def _print_piece(piece: dict[str, Any], masked: bool) -> None:
    origin = f" ← {piece['source']}" + f":{piece['row']}" * (piece["row"] is not None) if piece["source"] else ""
    shard = piece["shard"].rpartition("/")[2]
    place = f"{shard} document {piece['document']:,}, tokens {piece['begin']:,}-{piece['end']:,}"
    say(f"── {piece['dataset']}: {place}{origin}", "cyan")
    for part in piece["text"]:
        text = f"⟦{part['text']}⟧" if masked and part["trained"] and not sys.stdout.isatty() else part["text"]
        say(text, ("green" if part["trained"] else "dim") * masked, end="")
    say()
