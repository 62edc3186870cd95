"""`tokenloom show`."""

import sys
from json import dumps
from typing import Annotated, Any

import tokenloom as tl
from tokenloom.cli import options, run_options
from tokenloom.cli.declare import Option
from tokenloom.cli.output import print_json, say

_SEQ_LEN = 2048
_TOKEN_BOUND = "│"


def show(
    path: options.DatasetPath,
    document: Annotated[int | None, Option(help="Print this document, counted from 0.", metavar="N")] = None,
    state: run_options.State = None,
    step: Annotated[int, Option(help="Counted from 0.", metavar="N")] = 0,
    seq_len: options.SeqLen = _SEQ_LEN,
    global_batch_size: run_options.GlobalBatchSize = None,
    seed: run_options.Seed = 0,
    shuffle: run_options.Shuffle = True,
    shuffle_documents: run_options.ShuffleDocuments = False,
    packing: run_options.Packing = None,
    overlong: options.Overlong = None,
    max_seq_len: run_options.MaxSeqLen = None,
    pad_documents_to: run_options.PadDocumentsTo = None,
    mark_tokens: Annotated[bool, Option(help="Put a bar after each token.")] = False,
    tokenizer: Annotated[str | None, Option(help="For shards that do not record theirs.", metavar="NAME")] = None,
    split: options.Split = None,
    dtype: options.Dtype = None,
    json: options.Json = False,
) -> None:
    """Print the text of a training step or a document, and where it came from."""
    arguments = options.passed_on(locals(), "path", "split", "dtype", "json", "shuffle_documents")
    from tokenloom.datasets.dataset import node_of

    if state and seq_len == _SEQ_LEN:
        arguments["seq_len"] = None
    arguments["global_batch_size"] = run_options.batch_size_of(global_batch_size)
    arguments["shuffle"] = run_options.shuffle_of(shuffle, shuffle_documents)
    dataset = tl.load(path, split=split, dtype=dtype)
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
            say(f"━━ step {step:,}, row {row['row']:,}: sample {row['sample']:,}", "bold")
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
