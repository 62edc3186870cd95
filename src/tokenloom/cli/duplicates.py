"""`tokenloom duplicates`."""

from typing import Annotated, Any

import tokenloom as tl
from tokenloom.cli import options, searching
from tokenloom.cli.declare import Option
from tokenloom.cli.output import say


def duplicates(
    data: options.DatasetPath,
    on: Annotated[
        str, Option(help="What must be alike in data with a loss mask.", metavar="all|prompt|trained")
    ] = "all",
    exact: Annotated[bool, Option(help="Only documents with the same tokens and loss mask.")] = False,
    threshold: Annotated[float, Option(help="The least Jaccard similarity of word 5-grams.", metavar="SHARE")] = 0.8,
    out: searching.Out = None,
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
    """Find the later copies of documents, exact and near."""
    arguments = dict(locals())
    found = tl.duplicates(**options.passed_on(arguments, "json"), progress=True)
    searching.print_findings(found, arguments, _print_report, "are copies of earlier ones")


def _print_report(report: dict[str, Any]) -> None:
    if report["threshold"] is not None:
        say(f"Exact: {report['exact']:,}. Near (similarity {report['threshold']} or more): {report['near']:,}.")
    if report["repeats"]:
        say(f"Not counted: {report['repeats']:,} times, the config or selection itself lists a document again.")
    for example in report["examples"]:
        staying = example["duplicate_of"]
        say(f"\n── similarity {example['similarity']:.3f}", "bold")
        searching.side_by_side(
            (f"Stays: {searching.title_of(staying)}", staying["text"]),
            (f"Copy: {searching.title_of(example)}", example["text"]),
        )
