"""The commands that write tokens: `prepare`, `convert`, and `cache` for those that were written on the way."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import tokenloom as tl
from tokenloom import storage
from tokenloom.cli.declare import JSON, command, with_flags
from tokenloom.cli.output import list_left_out, print_json, say, table
from tokenloom.display import counted
from tokenloom.own_process import reuse_large_buffers

if TYPE_CHECKING:
    from tokenloom.preparation.summary import Summary


@command("settings:Settings", json=JSON)
def prepare(json: bool, **arguments: Any) -> None:
    """Tokenize raw text into shards. Run it again to go on after a crash."""
    from tokenloom.tokenization.sources import loading_early

    reuse_large_buffers()
    with loading_early(arguments["tokenizer"]):
        _print_summary(tl.prepare(**arguments), json)


@command("settings.tools:ConvertSettings", json=JSON)
def convert(json: bool, **arguments: Any) -> None:
    """Write any dataset again in another format, or a run's samples in training order."""
    _print_summary(tl.convert(**arguments), json)


def _print_summary(summary: "Summary", as_json: bool) -> None:
    if as_json:
        print_json(asdict(summary))
        return
    columns = ["documents", "tokens", "trained_tokens", "shards"]
    if all(split["trained_tokens"] == split["tokens"] for split in summary.splits.values()):
        columns.remove("trained_tokens")
    rows = [[name, *(split[column] for column in columns)] for name, split in summary.splits.items()]
    table(["split", *(column.replace("_", " ") for column in columns)], rows)
    skips = f" ({summary.empty:,} empty, {summary.bad:,} bad)" if summary.skipped else ""
    records, documents = counted(summary.records, "record"), counted(summary.documents, "document")
    say(f"\n{records} read = {documents} + {summary.skipped:,} skipped{skips}")
    if summary.further_turns:
        conversations = counted(summary.records - summary.further_turns, "conversation")
        say(f"Each turn counts as a record: the input has {conversations}")
    if summary.bad and summary.finished:
        say(f"The bad records are listed in {summary.out}/skipped.jsonl")
    if summary.quoting_special_tokens:
        say(f"Documents that quote a special token, kept as text: {summary.quoting_special_tokens:,}")
    if summary.markers:
        before, after = ("".join(summary.markers[side]) or "nothing" for side in ("bos", "eos"))
        say(f"Markers: {before} before each document, {after} after it")
    if summary.encoder:
        say(f"Encoder: {summary.encoder}")
    if summary.read_by:
        say(f"Read by: {summary.read_by}")
    list_left_out(summary.left_out, with_flags)
    say(f"Ready: {summary.out}" if summary.finished else "This part is done. The last part to end writes the configs.")


@command("settings.datasets:CacheSettings", json=JSON)
def cache(json: bool, clear: bool) -> None:
    """List or clear the cache. It holds the tokens of load_chunks and of text entries in configs."""
    entries = tl.cache(clear=clear)
    if json:
        print_json(entries)
        return
    rows = [
        [", ".join(each["sources"][:2]), each["documents"], each["tokens"], f"{each['bytes'] / 1e6:,.1f}"]
        for each in entries
    ]
    if rows:
        table(["source", "documents", "tokens", "MB"], rows)
    say(f"{'Deleted entries' if clear else 'Entries'} in {storage.cache_folder()}: {len(entries)}")
