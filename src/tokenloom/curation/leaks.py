"""`tl.leaks`: the documents that hold a benchmark's items."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.arrays import Array, offsets_of
from tokenloom.curation.benchmarks import Benchmark, Reading, read_benchmarks, speller_of
from tokenloom.curation.findings import Findings, check_share, described, evidence_of, named
from tokenloom.curation.item_runs import ItemRuns, Items, Rules
from tokenloom.curation.overlap import OVERLAP, OverlapFinder
from tokenloom.curation.scan import Scan, Scanned
from tokenloom.curation.sorted_rows import firsts_in
from tokenloom.curation.stored_tokens import decoded_between, known_tokenizer, tokens_of
from tokenloom.datasets.dataset import node_of
from tokenloom.datasets.load import Loadable, load
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.sampling.stream import Stream
from tokenloom.settings import HubSettings, ReadSettings, RunSettings
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.tokenizer_files import TokenizerLike

_EXAMPLES_PER_BENCHMARK = 2
_SHOWN_CHARACTERS = 500
_REACH_TOKENS = 512  # an example is placed on the assumption that a run is no longer


def leaks(
    data: Loadable,
    against: Any,
    *,
    fields: str | Sequence[str] | None = None,
    out: storage.PathLike | None = None,
    threshold: float = 0.5,
    words: int = 13,
    min_words: int = 8,
    common: int = 5,
    against_split: str | None = None,
    against_config: str | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    document_per: str | None = None,
    separator: str | None = None,
    delimiter: str | None = None,
    quoting: str | None = None,
    column_names: str | Sequence[str] | None = None,
    records_field: str | None = None,
    allow: str | Sequence[str] | None = None,
    tokenizer: TokenizerLike | None = None,
    split: str | None = None,
    dtype: str | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    engine: str = "local",
    ray_address: str | None = None,
    part: str | None = None,
    progress: bool = False,
) -> Findings | None:
    """Select the documents that hold a benchmark's items, whatever their case, punctuation, spacing and tokens.

    The evidence is the `benchmark` and the `item` (from 0) that a document holds most of, and that `overlap`:
    the largest share of any one of its fields.
    The result is None for a part that others have yet to follow.

    Args:
        data: a dataset, or anything that `load` takes.
        against: a benchmark, or a list of them. Each is any input that `prepare` reads, or a dataset.
        fields: those of a record that make up its item, as a list or with commas; "text" by default.
            Any one that is long enough makes a leak. A benchmark need not have them all.
        out: a folder to store the selection in. A search with one resumes after a kill.
        threshold: the share of a field's words that a document must hold.
        words: how many in a row make a match. In scripts without spaces, each character is a word.
        min_words: a shorter field is matched whole, if it has so many. An item with fewer is counted, not judged.
        common: text that so many different items of a benchmark have, such as an instruction, does not count.
        against_split: which split of a prepared folder or a Hugging Face dataset in `against`.
        against_config: which config of a Hugging Face dataset in `against`.
        document_per: what an item of plain text is: "line", "paragraph" or "file". A file of several lines needs it.
        input_format, encoding, separator: how files in `against` are read, as for `prepare`.
        delimiter, quoting, column_names, records_field, allow: likewise.
        tokenizer: for shards that do not record theirs.
        split, dtype: as for `load`.
        overwrite: replace a selection that is in `out`.
        workers, engine, ray_address, part, progress: as for `prepare`. None of them changes the result.
    """
    words, min_words = check_integer("words", words, 1), check_integer("min_words", min_words, 1)
    rules = Rules(words, min(min_words, words), check_integer("common", common, 2), check_share("threshold", threshold))
    dataset = load(data, split=split, dtype=dtype)
    settings = RunSettings(workers=workers, engine=engine, ray_address=ray_address, part=part, progress=progress)
    scan, node = Scan.of(dataset, out, overwrite, settings), node_of(dataset)
    decoder = known_tokenizer(node, tokenizer) or node.tokenizer

    files = ReadSettings(
        input_format=input_format,
        encoding=encoding,
        document_per=document_per or "file",
        separator=separator,
        delimiter=delimiter,
        quoting=quoting,
        column_names=column_names,
        records_field=records_field,
        allow=allow,
    )
    choice, is_divided = HubSettings(split=against_split, config=against_config), bool(document_per or separator)
    reading = Reading(_names(fields), files, is_divided, choice, dtype, decoder)
    benchmarks = read_benchmarks(against, reading)
    for benchmark in benchmarks:
        if benchmark.node and benchmark.node.stream.identity == node.stream.identity:
            raise TokenloomError(
                f"{benchmark.name} is the data that is searched, so every document would be found. For another of "
                "its splits, pass --against-split. For copies within it, use `tokenloom duplicates`."
            )
    runs = _runs_of(benchmarks, rules)
    symbol_speller = speller_of(node, decoder, symbols=True) if len(runs.of_symbols.texts) else None
    finder = OverlapFinder(runs, rules.threshold, speller_of(node, decoder), symbol_speller)
    question = [rules, decoder.digest, [[benchmark.name, _digest(benchmark.items)] for benchmark in benchmarks]]
    conclude = functools.partial(_conclude, node.stream, decoder, benchmarks, runs, finder)
    return scan.run("leaks", question, finder, conclude)


def _runs_of(benchmarks: list[Benchmark], rules: Rules) -> ItemRuns:
    """Items count on across the benchmarks."""
    benchmark_of_item = np.repeat(np.arange(len(benchmarks)), [benchmark.items.count for benchmark in benchmarks])
    runs = ItemRuns(Items.join([benchmark.items for benchmark in benchmarks]), benchmark_of_item, rules)
    if unjudged := np.setdiff1d(benchmark_of_item, benchmark_of_item[runs.is_judged]).tolist():
        raise TokenloomError(
            f"{benchmarks[unjudged[0]].name}: no item has {rules.min_words} words, so none could be found. "
            "Name longer fields with --fields, or lower --min-words."
        )
    return runs


def _names(fields: str | Sequence[str] | None) -> list[str] | None:
    if fields is None:
        return None
    names = [name.strip() for name in fields.split(",")] if isinstance(fields, str) else list(fields)
    if not names or not all(name and isinstance(name, str) for name in names):
        raise TokenloomError(f"--fields takes names with commas between them, such as question,answer; got {fields!r}.")
    return list(dict.fromkeys(names))


def _digest(items: Items) -> list[object]:
    arrays = items.words.letters, items.words.bounds, items.words.document_ends, items.item_of_text, items.is_listed
    return [items.count, *(xxhash.xxh3_64_hexdigest(array.data) for array in arrays)]


def _conclude(
    stream: Stream,
    tokenizer: Tokenizer,
    benchmarks: list[Benchmark],
    runs: ItemRuns,
    finder: OverlapFinder,
    scanned: Scanned,
) -> dict[str, Any]:
    names = [benchmark.name for benchmark in benchmarks]
    bounds = offsets_of([benchmark.items.count for benchmark in benchmarks])
    is_leaked, documents = np.zeros(bounds[-1], np.bool_), np.zeros(len(names), np.int64)
    examples: list[list[dict[str, Any]]] = [[] for _ in names]
    # The first rows are none, so that an empty selection has the columns too.
    for rows in itertools.chain([np.zeros(0, OVERLAP)], scanned.rows):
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
        scanned.writer.add(rows["document"][best], evidence_of(items | {"overlap": rows["overlap"][best]}))

    summaries = []
    for name, first, end, count in zip(names, bounds.tolist(), bounds[1:].tolist(), documents.tolist(), strict=False):
        leaked, judged = int(is_leaked[runs.same_as[first:end]].sum()), int(runs.is_judged[first:end].sum())
        counts = {"items": end - first, "too_short": end - first - judged, "leaked": leaked}
        summaries.append({"name": name, **counts, "share": leaked / (end - first), "documents": count})
    return {"benchmarks": summaries, "examples": list(itertools.chain(*examples))}


def _example(stream: Stream, tokenizer: Tokenizer, finder: OverlapFinder, row: Array) -> dict[str, Any]:
    """The document from about where its first match with the item begins, which is found by halving."""
    document, item = int(row["document"]), int(row["item"])
    tokens = tokens_of(stream, np.array([document]))[0]
    low, end = 0, len(tokens)
    while end - low > 1:
        middle = (low + end) // 2
        if finder.holds_run_of(tokens[max(low - _REACH_TOKENS, 0) : middle], item):
            end = middle
        else:
            low = middle
    starts = range(max(end - _REACH_TOKENS, 0), end)
    past = bisect.bisect_left(starts, True, key=lambda start: not finder.holds_run_of(tokens[start:end], item))
    begin = starts.start + max(past - 1, 0)
    text = decoded_between(tokenizer, tokens, begin, begin + _SHOWN_CHARACTERS)[:_SHOWN_CHARACTERS]
    return described(stream, document) | {"overlap": float(row["overlap"]), "text": text}
