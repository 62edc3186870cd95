"""`tokenloom show`."""

import sys
from json import dumps
from typing import Any

import tokenloom as tl
from tokenloom.cli.declare import JSON, command
from tokenloom.cli.output import print_json, say

_TOKEN_BOUND = "│"


@command("settings.tools:ShowSettings", json=JSON)
def show(json: bool, path: str, **arguments: Any) -> None:
    """Print the text of a training step or a document, and where it came from."""
    from tokenloom.datasets.dataset import node_of

    if arguments["state"] and arguments["seq_len"] == show.flags["seq_len"].default:
        arguments["seq_len"] = None
    dataset = tl.load(path, split=arguments.pop("split"), dtype=arguments.pop("dtype"))
    rows = tl.show(dataset, **arguments)
    if json:
        print_json(rows)
        return
    masked = any(not part["trained"] for row in rows for piece in row["pieces"] for part in piece["text"])
    masked |= any(shard.has_loss_mask for shard in node_of(dataset).shards)
    if masked:
        say(
            "Green text is trained on; dim text is not." if sys.stdout.isatty() else "⟦Text in brackets⟧ is trained on."
        )
    for row in rows:
        if row["sample"] is not None:
            say(f"━━ step {arguments['step']:,}, row {row['row']:,}: sample {row['sample']:,}", "bold")
        for piece in row["pieces"]:
            _print_piece(piece, masked)


def _print_piece(piece: dict[str, Any], masked: bool) -> None:
    origin = f" ← {piece['source']}" if piece["source"] else ""
    if piece["row"] is not None:
        origin += f":{piece['row']}"
    shard = piece["shard"].rpartition("/")[2]
    place = f"{shard} document {piece['document']:,}, tokens {piece['begin']:,}-{piece['end']:,}"
    say(f"── document {piece['index']:,} ({piece['dataset']}: {place}){origin}", "cyan")
    for name, value in piece["columns"].items():
        say(f"   {name}: {dumps(value, ensure_ascii=False)}", "cyan")
    for part in piece["text"]:
        text = "".join(token + _TOKEN_BOUND for token in part["tokens"]) if "tokens" in part else part["text"]
        if masked and part["trained"] and not sys.stdout.isatty():
            text = f"⟦{text}⟧"
        style = "green" if part["trained"] else "dim"
        say(text, style if masked else "", end="")
    say()
