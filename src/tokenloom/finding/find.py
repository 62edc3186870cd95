"""`tl.find`: the documents that hold a phrase or a pattern, and the steps at which they are trained on."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import Array, Int64s, offsets_of
from tokenloom.arrow_buffers import as_arrow
from tokenloom.corpus.stream import Stream
from tokenloom.datasets.dataset import node_of
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.finding.search import HIT, Regex, Search, Wanted, first_per
from tokenloom.scanning.findings import Findings, described, evidence_of, named
from tokenloom.scanning.kept_work import Reusable
from tokenloom.scanning.scan import Scan, Scanned
from tokenloom.scanning.stored_tokens import batches_of, decoded_between, known_tokenizer
from tokenloom.scanning.text_batches import TextBatch, rows_and_spans
from tokenloom.settings.curation import FindSettings
from tokenloom.settings.datasets import TrainingSettings
from tokenloom.settings.declare import changed_values, takes_arguments_of
from tokenloom.spans import SPANS, Spans
from tokenloom.tokenization.base import Tokenizer
from tokenloom.training.run import TrainingRun, run_of

_EXAMPLES = 10
_CONTEXT_TOKENS = 16
_CONTEXT_CHARACTERS, _SHOWN_CHARACTERS = 80, 300
_SAMPLED_PLACES, _SAMPLED_TOKENS = 32, 1 << 12


@takes_arguments_of(FindSettings)
def find(settings: FindSettings) -> Findings | None:
    """Select the documents whose decoded text holds a phrase or a pattern, wherever the bounds of their tokens fall.

    The evidence is `phrase` (the first in the document), `matches` (of all phrases), the tokens `begin` and `end` of
    the first match, and the `spans` of all, in characters of `texts()`. With a run it also has the `steps` that hold
    any of the document, the `match_steps` that hold any of a match, and with a state the `steps_passed`. The result is
    None for a part that others have yet to follow.
    """
    wanted = _checked(settings.phrases, settings.regex, settings.ids)
    scan = Scan.of(settings)
    node = node_of(scan.dataset)
    state, described_run = settings.state, changed_values(TrainingSettings, settings)
    run = run_of(scan.dataset, settings, settings.tokens) if described_run or settings.tokens is not None else None

    decoder = known_tokenizer(node, settings.tokenizer)
    if not all(isinstance(each, list) for each in wanted):
        decoder = decoder or node.tokenizer
    search = Search(wanted, settings.ignore_case, decoder, _sample_of(node.stream))
    saved = state if state is None or isinstance(state, Mapping) else storage.read_bytes(storage.absolute(state))
    of_run = run and repr([described_run | {"state": saved}, settings.tokens])
    sought = [repr(wanted), bool(settings.ignore_case), decoder and decoder.digest]
    conclusion = _Conclusion(node.stream, wanted, search, decoder, run)
    return scan.run("find", [*sought, of_run], Reusable(search, sought), conclusion, TextBatch.read)


def _checked(phrases: Any, patterns: Any, ids: Any) -> list[Wanted]:
    def listed(given: Any) -> list[Any]:
        is_one = isinstance(given, str | bytes) or not hasattr(given, "__iter__")
        items = [given] if is_one else list(given)
        return [items] if items and not any(hasattr(each, "__iter__") for each in items) else items

    wanted: dict[str, Wanted] = {}
    for phrase in [*listed(phrases), *listed(ids)]:
        if isinstance(phrase, bytes) or not hasattr(phrase, "__len__"):
            raise TokenloomError(f"A phrase is a string, or a list of token ids; got {phrase!r:.80}.")
        if not len(phrase):
            raise TokenloomError("A phrase is empty, and every document would hold it. Leave it out.")
        if not isinstance(phrase, str):
            phrase = [check_integer("A token id", each, 0) for each in phrase]
        wanted[repr(phrase)] = phrase
    for pattern in patterns if isinstance(patterns, list | tuple) else [] if patterns is None else [patterns]:
        if not isinstance(pattern, str) or not pattern:
            raise TokenloomError(f"`regex` takes a pattern as a string that is not empty; got {pattern!r:.80}.")
        wanted[repr(Regex(pattern))] = Regex(pattern)
    for name in map(_name_of, wanted.values()):
        if any("\ud800" <= character <= "\udfff" for character in name):
            raise TokenloomError(f"{name!r:.80} is not valid text. Check your terminal's encoding.")
    if not wanted:
        raise TokenloomError("There is nothing to look for. Give a phrase, `regex` or `ids`.")
    return list(wanted.values())


def _name_of(wanted: Wanted) -> str:
    if isinstance(wanted, Regex):
        return wanted.pattern
    return wanted if isinstance(wanted, str) else ",".join(map(str, wanted))


def _sample_of(stream: Stream) -> Array:
    """Some tokens from all over the data."""
    if not stream.num_tokens:
        return np.zeros(0, np.int64)
    begins = np.unique(np.linspace(0, stream.num_tokens, _SAMPLED_PLACES, endpoint=False).astype(np.int64))
    return stream.take_parts(None, begins, np.minimum(begins + _SAMPLED_TOKENS, stream.num_tokens)).tokens


class _Conclusion:
    """Writes the documents that the scan found, with their evidence, and returns the report."""

    def __init__(
        self, stream: Stream, wanted: list[Wanted], search: Search, decoder: Tokenizer | None, run: TrainingRun | None
    ) -> None:
        self._stream, self._search, self._decoder, self._run = stream, search, decoder, run
        self._names = list(map(_name_of, wanted))

    def __call__(self, scanned: Scanned) -> dict[str, Any]:
        documents, matches = np.zeros((2, len(self._names)), np.int64)
        examples: list[dict[str, Any]] = []
        trained = passed = 0
        scanned.writer.add([], self._evidence(np.zeros(0, HIT), Spans.none(0)))  # an empty selection has columns too
        for rows, spans in (rows_and_spans(table, HIT) for table in scanned.rows):
            np.add.at(documents, rows["phrase"], 1)
            np.add.at(matches, rows["phrase"], rows["matches"])
            hits = first_per(rows, "document")
            for batch in batches_of(self._stream.lengths_of(hits["document"])):
                evidence = self._evidence(hits[batch], spans.take(np.arange(batch.start, batch.stop)))
                scanned.writer.add(hits["document"][batch], evidence)
                shown = evidence[: _EXAMPLES - len(examples)].to_pylist()
                examples += map(self._example, hits["document"][batch].tolist(), shown)
                trained += _count_filled(evidence, "steps")
                passed += _count_filled(evidence, "steps_passed")
        counts = zip(self._names, documents.tolist(), matches.tolist(), strict=True)
        report: dict[str, Any] = {
            "phrases": [dict(zip(("phrase", "documents", "matches"), each, strict=True)) for each in counts],
            "examples": examples,
        }
        if self._run:
            steps = {"steps": self._run.num_steps, "steps_taken": self._run.steps_taken}
            steps["tokens_taken"] = self._run.tokens_taken
            report["run"] = steps | {"documents_in_run": trained, "documents_passed": passed}
        return report

    def _evidence(self, hits: Array, spans: Spans) -> pa.Table:
        columns = {"phrase": named(self._names, hits["phrase"])} | {n: hits[n] for n in ("matches", "begin", "end")}
        if self._decoder:
            columns[SPANS] = spans.to_arrow()
        if self._run:
            documents = hits["document"].copy()
            places, steps = self._run.steps_of(documents)
            columns["steps"] = _lists(places, steps, len(hits))
            match_places, match_steps = self._match_steps(self._run, documents)
            columns["match_steps"] = _lists(match_places, match_steps, len(hits))
            if self._run.steps_taken is not None:
                has_passed = steps < self._run.steps_taken
                columns["steps_passed"] = _lists(places[has_passed], steps[has_passed], len(hits))
        return evidence_of(columns)

    def _match_steps(self, run: TrainingRun, documents: Int64s) -> Array:
        """Each document's place with each step that holds a match. The scan kept only the first, so this searches."""
        pairs = [np.zeros((2, 0), np.int64)]
        for found in self._search.matches(TextBatch.read(self._stream, documents)) if len(documents) else ():
            if len(found.tokens.rows):
                owners = found.documents[found.tokens.rows]
                which, steps = run.steps_of(owners, found.tokens.begins, found.tokens.ends)
                pairs.append(np.unique(np.stack([documents.searchsorted(owners[which]), steps]), axis=1))
        return np.unique(np.concatenate(pairs, axis=1), axis=1)

    def _example(self, document: int, evidence: dict[str, Any]) -> dict[str, Any]:
        batch, spans = TextBatch.read(self._stream, np.array([document])), evidence.pop(SPANS, None)
        if self._decoder and spans:
            begin, end = spans[0]
            low, end = max(begin - _CONTEXT_CHARACTERS, 0), min(end, begin + _SHOWN_CHARACTERS)
            text = batch.characters(self._decoder, low, end + _CONTEXT_CHARACTERS)
            parts = [text[: begin - low], text[begin - low : end - low], text[end - low :]]
        else:  # ids of which no text is known, or that are markers
            begin, end = evidence["begin"], evidence["end"]
            bounds = itertools.pairwise([begin - _CONTEXT_TOKENS, begin, end, end + _CONTEXT_TOKENS])
            parts = [decoded_between(self._decoder, batch.documents.tokens, *each) for each in bounds]
            if not self._decoder:
                parts = [parts[0] and f"{parts[0]},", parts[1], parts[2] and f",{parts[2]}"]
        return (
            described(self._stream, document) | evidence | dict(zip(("before", "match", "after"), parts, strict=True))
        )


def _lists(places: Int64s, values: Int64s, count: int) -> pa.Array:
    """For each of `count` places, a list of its values. `places` ascend."""
    return pa.LargeListArray.from_arrays(as_arrow(offsets_of(np.bincount(places, minlength=count))), as_arrow(values))


def _count_filled(evidence: pa.Table, name: str) -> int:
    return sum(map(bool, evidence[name].to_pylist())) if name in evidence.column_names else 0
