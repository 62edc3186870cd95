"""`tokenloom leaks`."""

from typing import Annotated, Any

import tokenloom as tl
from tokenloom.cli import options, searching
from tokenloom.cli.declare import Option
from tokenloom.cli.output import percent, say, table
from tokenloom.storage import Paths

_SHOWN_EXAMPLES = 6


def leaks(
    data: options.DatasetPath,
    against: Annotated[
        list[str],
        Option(help="A benchmark: any input that prepare reads, or a dataset. May be repeated.", metavar="FILE"),
    ],
    fields: Annotated[
        list[str] | None, Option(help="Of an item. Any one can leak.  [default: text]", metavar="question,answer")
    ] = None,
    out: searching.Out = None,
    threshold: Annotated[float, Option(help="How much of a field a document must hold.", metavar="SHARE")] = 0.5,
    words: Annotated[int, Option(help="How many in a row make a match.", metavar="N")] = 13,
    min_words: Annotated[int, Option(help="An item with fewer is too short to judge.", metavar="N")] = 8,
    common: Annotated[int, Option(help="Text that so many items have does not count.", metavar="N")] = 5,
    against_split: Annotated[
        str | None, Option(help="Of a prepared folder or Hugging Face dataset in --against.", metavar="NAME")
    ] = None,
    against_config: Annotated[
        str | None, Option(help="Of a Hugging Face dataset in --against.", metavar="NAME")
    ] = None,
    input_format: options.InputFormat = None,
    encoding: options.Encoding = None,
    document_per: Annotated[
        str | None, Option(help="What an item of plain text is.", metavar="line|paragraph|file")
    ] = None,
    separator: Annotated[
        str | None, Option(help="Divide plain text into items at this string.", metavar="TEXT")
    ] = None,
    delimiter: options.Delimiter = None,
    quoting: options.Quoting = None,
    column_names: options.ColumnNames = None,
    records_field: options.RecordsField = None,
    allow: options.Allow = None,
    tokenizer: searching.Tokenizer = None,
    split: options.Split = None,
    dtype: options.Dtype = None,
    overwrite: searching.Overwrite = False,
    workers: searching.Workers = None,
    engine: searching.Engine = "local",
    ray_address: searching.RayAddress = None,
    part: searching.Part = None,
    json: options.Json = False,
) -> None:
    """Find the documents that hold a benchmark's items."""
    arguments = dict(locals())
    parsed: dict[str, Any] = {
        "against": Paths(against),
        "fields": ",".join(fields) if fields else None,
        "separator": options.unescape(separator),
        "delimiter": options.unescape(delimiter),
    }
    found = tl.leaks(**options.passed_on(arguments, "json") | parsed, progress=True)
    searching.print_findings(found, arguments, _print_report, "hold an item")


def _print_report(report: dict[str, Any]) -> None:
    rows = [
        [each["name"], each["items"], each["leaked"], percent(each["share"]), each["documents"], each["too_short"]]
        for each in report["benchmarks"]
    ]
    say()
    table(["benchmark", "items", "leaked", "share", "documents", "too short to judge"], rows)
    for example in report["examples"][:_SHOWN_EXAMPLES]:
        item = example["item"]
        say(f"\n── overlap {example['overlap']:.0%}", "bold")
        searching.side_by_side(
            (f"item {item['item']:,}: {item['place']}", item["text"]), (searching.title_of(example), example["text"])
        )
