"""`tokenloom show`."""

import sys
from typing import Annotated, Any

from typer import Option

import tokenloom as tl
from tokenloom.cli import options
from tokenloom.cli.output import print_json, say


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
    origin = f" ← {piece['source']}" if piece["source"] else ""
    if piece["row"] is not None:
        origin += f":{piece['row']}"
    shard = piece["shard"].rpartition("/")[2]
    place = f"{shard} document {piece['document']:,}, tokens {piece['begin']:,}-{piece['end']:,}"
    say(f"── {piece['dataset']}: {place}{origin}", "cyan")
    for part in piece["text"]:
        text = f"⟦{part['text']}⟧" if masked and part["trained"] and not sys.stdout.isatty() else part["text"]
        style = "green" if part["trained"] else "dim"
        say(text, style if masked else "", end="")
    say()
