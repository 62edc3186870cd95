"""The commands that write shards."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import tokenloom as tl
from tokenloom.cli import options
from tokenloom.cli.output import list_left_out, print_json, say, table

if TYPE_CHECKING:
    from tokenloom.preparation.job import Summary


def _field(purpose: str) -> object:
    return Option(help=purpose, metavar="FIELD")


def prepare(
    inputs: Annotated[list[str], Argument(help="Files, folders, globs, URLs or hf://org/dataset.")],
    out: options.OutFolder,
    tokenizer: Annotated[str | None, Option(help=options.TOKENIZER_HELP, metavar="NAME")] = None,
    text_field: options.TextField = "text",
    ids_field: Annotated[str | None, _field("Ready token ids, used as they are.")] = None,
    messages_field: Annotated[str | None, _field("A conversation; loss falls on the assistant's turns.")] = None,
    tools_field: Annotated[str | None, _field("A conversation's tool definitions.")] = None,
    chat_template: Annotated[str | None, Option(help="In place of the tokenizer's.", metavar="FILE")] = None,
    prompt_field: Annotated[str | None, _field("Text that takes no loss, followed by --completion-field.")] = None,
    completion_field: Annotated[str | None, _field("Text that takes the loss.")] = None,
    spans_field: Annotated[str | None, _field("[first, last] characters of the text that take no loss.")] = None,
    input_format: options.InputFormat = None,
    encoding: options.Encoding = None,
    document_per: options.DocumentPer = "file",
    separator: options.Separator = None,
    config: Annotated[str | None, Option(help="Of a Hugging Face dataset.", metavar="NAME")] = None,
    split: Annotated[str | None, Option(help="Of a Hugging Face dataset.  [default: train]", metavar="NAME")] = None,
    revision: Annotated[str | None, Option(help="Of a Hugging Face dataset.", metavar="NAME")] = None,
    bos: Annotated[bool | None, Option(help="Start each document with BOS.  [default: if the tokenizer would]")] = None,
    eos: Annotated[bool | None, Option(help="End each document with EOS.  [default: yes, except chat and ids]")] = None,
    eos_token: Annotated[str | None, Option(help="In place of the configured one.", metavar="TOKEN")] = None,
    parse_special_tokens: Annotated[
        bool, Option("--parse-special-tokens", help="Read special tokens in the text as such, and not as text.")
    ] = False,
    splits: Annotated[str | None, Option(help="Such as train=0.99,validation=0.01.", metavar="SHARES")] = None,
    seed: Annotated[int, Option(help="Of the hash that assigns --splits.", metavar="N")] = 0,
    on_error: Annotated[str, Option(help="What a bad record does.", metavar="fail|skip")] = "fail",
    shard_size: options.ShardSize = "256MB",
    format: options.Format = "megatron",
    overwrite: options.Overwrite = False,
    workers: Annotated[int | None, Option(help="[default: one per core]", metavar="N")] = None,
    engine: Annotated[str, Option(help="Where the work runs.", metavar="local|ray")] = "local",
    ray_address: Annotated[str | None, Option(help="The Ray cluster to join.", metavar="ADDRESS")] = None,
    part: Annotated[str | None, Option(help="Run one share; auto asks Slurm or torchrun.", metavar="I/N|auto")] = None,
    json: options.Json = False,
) -> None:
    """Tokenize raw text into shards. Run it again to go on after a crash."""
    arguments: dict[str, Any] = options.passed_on(locals(), "json") | {"separator": options.unescape(separator)}
    arguments["inputs"] = options.as_paths(inputs)
    _report(tl.prepare(**arguments, progress=True), json)


def convert(
    path: options.DatasetPath,
    out: options.OutFolder,
    format: options.Format = "megatron",
    split: options.Split = None,
    dtype: options.Dtype = None,
    shard_size: options.ShardSize = "256MB",
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Write any dataset again in Megatron's or Fast-LLM's format."""
    _report(tl.convert(**options.passed_on(locals(), "json"), progress=True), json)


def _report(summary: "Summary", as_json: bool) -> None:
    if as_json:
        print_json(asdict(summary))
        return
    columns = ["documents", "tokens", "trained_tokens", "shards"]
    if all(split["trained_tokens"] == split["tokens"] for split in summary.splits.values()):
        columns.remove("trained_tokens")
    rows = [[name, *(split[column] for column in columns)] for name, split in summary.splits.items()]
    table(["split", *(column.replace("_", " ") for column in columns)], rows)
    skips = f" ({summary.empty:,} empty, {summary.bad:,} bad)" * bool(summary.skipped)
    say(f"\n{summary.records:,} records read = {summary.documents:,} documents + {summary.skipped:,} skipped{skips}")
    if summary.bad and summary.finished:
        say(f"The bad records are listed in {summary.out}/skipped.jsonl")
    if summary.quoting_special_tokens:
        say(f"Documents that quote a special token, kept as text: {summary.quoting_special_tokens:,}")
    if summary.encoder:
        say(f"Encoder: {summary.encoder}")
    list_left_out(summary.left_out)
    say(f"Ready: {summary.out}" if summary.finished else "This part is done. The last part to end writes the configs.")


def cache(
    clear: Annotated[bool, Option("--clear", help="Delete the entries.")] = False, json: options.Json = False
) -> None:
    """List or clear the cache. It holds the tokens of load_chunks and of text entries in configs."""
    entries = tl.cache(clear=clear)
    if json:
        print_json(entries)
        return
    from tokenloom.storage import cache_folder

    rows = [
        [", ".join(each["sources"][:2]), each["documents"], each["tokens"], f"{each['bytes'] / 1e6:,.1f}"]
        for each in entries
    ]
    if rows:
        table(["source", "documents", "tokens", "MB"], rows)
    say(f"{'Deleted entries' if clear else 'Entries'} in {cache_folder()}: {len(entries)}")
