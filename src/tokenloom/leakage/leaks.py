"""`tl.leaks`: the documents that hold a benchmark's items."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenloom.arrays import Array, firsts_in, offsets_of
from tokenloom.corpus.stream import Stream
from tokenloom.datasets.dataset import node_of
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.leakage.benchmarks import Benchmark, Reading, read_benchmarks, speller_of
from tokenloom.leakage.item_runs import ItemRuns, Items, Rules
from tokenloom.leakage.overlap import OVERLAP, OverlapFinder
from tokenloom.scanning.findings import Findings, check_share, described, evidence_of, named
from tokenloom.scanning.kept_work import Reusable
from tokenloom.scanning.scan import Scan, Scanned
from tokenloom.scanning.stored_tokens import known_tokenizer
from tokenloom.scanning.text_batches import TextBatch, rows_and_spans
from tokenloom.settings import HubSettings, ReadSettings
from tokenloom.settings.curation import LeaksSettings
from tokenloom.settings.declare import takes_arguments_of, values_of
from tokenloom.spans import SPANS, Spans
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tree.exclusions import have_a_shard_in_common
from tokenloom.tree.names import is_all_splits

_EXAMPLES_PER_BENCHMARK = 2
_SHOWN_CHARACTERS = 500


@takes_arguments_of(LeaksSettings)
def leaks(settings: LeaksSettings) -> Findings | None:
    """Select the documents that hold a benchmark's items, whatever their case, punctuation, spacing and tokens.

    The evidence is the `benchmark` and the `item` (from 0) that a document holds most of, and that `overlap`:
    the largest share of any one of its fields. The `spans` are its matches with all items that it holds, in characters
    of `texts()`. The result is None for a part that others have yet to follow.
    """
    words, min_words = check_integer("words", settings.words, 1), check_integer("min_words", settings.min_words, 1)
    rules = Rules(
        words,
        min(min_words, words),
        check_integer("common", settings.common, 2),
        check_share("threshold", settings.threshold),
    )
    scan = Scan.of(settings)
    node = node_of(scan.dataset)
    decoder = known_tokenizer(node, settings.tokenizer) or node.tokenizer

    files = ReadSettings(
        **{name: value for name, value in values_of(ReadSettings, settings).items() if value is not None}
    )
    choice = HubSettings(split=settings.against_split, config=settings.against_config)
    is_divided = bool(settings.document_per or settings.separator)
    reading = Reading(_names(settings.fields), files, is_divided, choice, settings.dtype, decoder)
    benchmarks, items = read_benchmarks(settings.against, reading)
    for benchmark in benchmarks:
        if benchmark.node and benchmark.node.stream.content_key == node.stream.content_key:
            raise TokenloomError(
                f"{benchmark.name} is the data that is searched, so every document would be found. For another of "
                "its splits, pass `against_split`. For copies within it, use `tokenloom duplicates`."
            )
        if benchmark.node and is_all_splits(settings.split) and have_a_shard_in_common(benchmark.node, node):
            raise TokenloomError(f'`split="all"` takes in {benchmark.name}, which would find itself. Leave it out.')
    runs = _runs_of(benchmarks, items, rules)
    finder = OverlapFinder(runs, rules.threshold, decoder, functools.partial(speller_of, node, decoder))
    sought = [rules, decoder.digest, [[benchmark.count, *benchmark.digest] for benchmark in benchmarks]]
    conclude = functools.partial(_conclude, node.stream, decoder, benchmarks, runs, finder)
    return scan.run(
        "leaks", [*sought, [each.name for each in benchmarks]], Reusable(finder, sought), conclude, TextBatch.read
    )


def _runs_of(benchmarks: list[Benchmark], items: Items, rules: Rules) -> ItemRuns:
    benchmark_of_item = np.repeat(np.arange(len(benchmarks)), [benchmark.count for benchmark in benchmarks])
    runs = ItemRuns(items, benchmark_of_item, rules)
    if unjudged := np.setdiff1d(benchmark_of_item, benchmark_of_item[runs.is_judged]).tolist():
        raise TokenloomError(
            f"{benchmarks[unjudged[0]].name}: no item has {rules.min_words} words, so none could be found. "
            "Name longer fields with `fields`, or lower `min_words`."
        )
    return runs


def _names(fields: str | Sequence[str] | None) -> list[str] | None:
    if fields is None:
        return None
    names = [name.strip() for name in fields.split(",")] if isinstance(fields, str) else list(fields)
    if not names or not all(name and isinstance(name, str) for name in names):
        raise TokenloomError(f"`fields` takes names with commas between them, such as question,answer; got {fields!r}.")
    return list(dict.fromkeys(names))


def _conclude(
    stream: Stream,
    tokenizer: Tokenizer,
    benchmarks: list[Benchmark],
    runs: ItemRuns,
    finder: OverlapFinder,
    scanned: Scanned,
) -> dict[str, Any]:
    names = [benchmark.name for benchmark in benchmarks]
    bounds = offsets_of([benchmark.count for benchmark in benchmarks])
    is_leaked, documents = np.zeros(bounds[-1], np.bool_), np.zeros(len(names), np.int64)
    examples: list[list[dict[str, Any]]] = [[] for _ in names]
    # The first rows are none, so that an empty selection has the columns too.
    found = (rows_and_spans(table, OVERLAP) for table in scanned.rows)
    for rows, spans in itertools.chain([(np.zeros(0, OVERLAP), Spans.none(0))], found):
        is_leaked[rows["item"]] = True
        numbers = bounds.searchsorted(rows["item"], "right") - 1
        is_new = firsts_in(rows["document"], numbers)
        documents += np.bincount(numbers[is_new], minlength=len(names))
        for number, shown in enumerate(examples):
            for row in rows[is_new & (numbers == number)][: _EXAMPLES_PER_BENCHMARK - len(shown)]:
                item = int(row["item"] - bounds[number])
                place, text = benchmarks[number].describe(item)
                described_item = {"benchmark": names[number], "item": item, "place": place}
                example = _example(stream, tokenizer, finder, row)
                shown.append(example | {"item": described_item | {"text": text[:_SHOWN_CHARACTERS]}})
        best = np.lexsort((-rows["overlap"], rows["document"]))[firsts_in(rows["document"])]
        items = {"benchmark": named(names, numbers[best]), "item": rows["item"][best] - bounds[numbers[best]]}
        evidence = items | {"overlap": rows["overlap"][best], SPANS: spans.to_arrow()}
        scanned.writer.add(rows["document"][best], evidence_of(evidence))

    summaries = []
    for name, first, end, count in zip(names, bounds.tolist(), bounds[1:].tolist(), documents.tolist(), strict=False):
        leaked, judged = int(is_leaked[runs.same_as[first:end]].sum()), int(runs.is_judged[first:end].sum())
        counts = {"items": end - first, "too_short": end - first - judged, "leaked": leaked}
        summaries.append({"name": name, **counts, "share": leaked / (end - first), "documents": count})
    return {"benchmarks": summaries, "examples": list(itertools.chain(*examples))}


def _example(stream: Stream, tokenizer: Tokenizer, finder: OverlapFinder, row: Array) -> dict[str, Any]:
    """The document from where its first match with the item begins."""
    document = int(row["document"])
    batch = TextBatch.read(stream, np.array([document]))
    begin = finder.first_character(batch, int(row["item"]))
    text = batch.characters(tokenizer, begin, begin + _SHOWN_CHARACTERS)
    return described(stream, document) | {"overlap": float(row["overlap"]), "text": text}
