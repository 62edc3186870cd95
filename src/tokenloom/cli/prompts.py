"""The command that makes benchmark prompts."""

from typing import Annotated, Any

import tokenloom as tl
from tokenloom.cli import options
from tokenloom.cli.declare import Argument, Option
from tokenloom.cli.output import print_json, say, table
from tokenloom.settings import Settings
from tokenloom.settings.tokens import TOKENIZER_HELP
from tokenloom.storage import Paths


def _number(purpose: str) -> Option:
    return Option(help=purpose, metavar="N")


def _hub(purpose: str = "") -> Option:
    return Option(help=f"Of a Hugging Face dataset{purpose}.", metavar="NAME")


def prompts(
    out: Annotated[str, Option(help="The file to write.", metavar="FILE", alias="--output")],
    tokenizer: Annotated[str, Option(help=f"The server's. {TOKENIZER_HELP}", metavar="NAME")],
    inputs: Annotated[
        list[str] | None,
        Argument(help="What prepare reads, http(s) URLs, or one dataset, selection or blend.", metavar="INPUT..."),
    ] = None,
    input: Annotated[list[str] | None, Option(help="An INPUT, as vLLM spells it.", metavar="INPUT")] = None,
    num_prompts: Annotated[int | None, _number("[default: 1000, or all of --trace]")] = None,
    input_len: Annotated[int | None, _number("Tokens per prompt, as the server counts.  [default: 1024]")] = None,
    output_len: Annotated[int | None, _number("Tokens to ask for.  [default: 128]")] = None,
    range_ratio: Annotated[
        str, Option(help='Spread lengths evenly by this share; or {"input": R, "output": R}.', metavar="R")
    ] = "0",
    input_std: Annotated[float, _number("Spread input lengths normally, with this deviation.")] = 0,
    output_std: Annotated[float, _number("The same for output lengths.")] = 0,
    trace: Annotated[str | None, Option(help="Replay its lengths, shared prefixes and times.", metavar="FILE")] = None,
    trace_block_size: Annotated[int | None, _number("Tokens for each of the trace's hash_ids.  [default: 512]")] = None,
    trace_time_unit: Annotated[
        str | None, Option(help="Of its times, if its layout does not say.", metavar="s|ms")
    ] = None,
    prefix_len: Annotated[int, _number("So many of a prompt's tokens are a shared prefix.")] = 0,
    num_prefixes: Annotated[int, _number("How many different prefixes there are.")] = 1,
    allow_repeats: Annotated[bool, Option(help="Let prompts start with the same tokens.")] = False,
    chat: Annotated[bool, Option(help="Count the chat template round one user message.")] = False,
    chat_template: Annotated[
        str | None, Option(help="In place of the tokenizer's; implies --chat.", metavar="FILE")
    ] = None,
    seed: Annotated[int, _number("Of the lengths and the places.")] = 0,
    format: Annotated[
        str, Option(help="Whose file to write.", metavar="vllm|aiperf|guidellm|sglang|openai|ids")
    ] = "vllm",
    model: Annotated[str | None, Option(help="The served model.  [default: the tokenizer]", metavar="NAME")] = None,
    url: Annotated[str | None, Option(help="The server's address, for the printed command.", metavar="ADDRESS")] = None,
    text_field: options.TextField = Settings.text_field,
    input_format: options.InputFormat = None,
    encoding: options.Encoding = None,
    delimiter: options.Delimiter = None,
    quoting: options.Quoting = None,
    column_names: options.ColumnNames = None,
    records_field: options.RecordsField = None,
    allow: options.Allow = None,
    unknown_as_text: options.UnknownAsText = False,
    config: Annotated[str | None, _hub()] = None,
    split: Annotated[str | None, _hub(" or a prepared folder")] = None,
    revision: Annotated[str | None, _hub()] = None,
    timeout: Annotated[float, Option(help="For each download.", metavar="SECONDS")] = 60,
    max_size: Annotated[str, Option(help="The most that is downloaded, or unpacked.", metavar="SIZE")] = "1GB",
    json: options.Json = False,
) -> None:
    """Cut benchmark prompts of exact token lengths from real text."""
    arguments = options.passed_on(locals(), "inputs", "input", "json")
    given = [*(inputs or []), *(input or [])]
    if not given:
        raise tl.TokenloomError("No input was given. Name a text file, a URL or a prepared dataset.")
    arguments["delimiter"] = options.unescape(delimiter)
    made = tl.prompts(Paths(given), **arguments)
    if json:
        print_json(made.summary())
        return
    notes = [f"A server caches prefixes, so a second run against a warm one needs a --seed other than {seed}."]
    if made.arrivals and format not in ("aiperf", "guidellm"):
        notes.append("This format has no arrival times. To replay the trace's, pass --format aiperf or guidellm.")
    _report(made.summary(), out, notes)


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
