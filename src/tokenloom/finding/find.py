"""`tl.find`: the documents that hold a phrase, and the steps at which they are trained on."""

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import Array, Int64s, firsts_in, offsets_of
from tokenloom.arrow_buffers import as_arrow
from tokenloom.corpus.stream import Stream
from tokenloom.corpus.texts import markers_of
from tokenloom.datasets.dataset import node_of
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.finding.phrases import IdMatcher, Markers, Matcher, as_stored, document_of, text_matcher
from tokenloom.scanning.findings import Findings, described, evidence_of, named
from tokenloom.scanning.scan import Scan, Scanned
from tokenloom.scanning.stored_tokens import batches_of, decoded_between, known_tokenizer
from tokenloom.settings.curation import FindSettings
from tokenloom.settings.datasets import TrainingSettings
from tokenloom.settings.declare import changed_values, takes_arguments_of
from tokenloom.tokenization.base import Tokenizer
from tokenloom.training.run import TrainingRun, run_of

Phrase = str | list[int]

# A row for each document and phrase in it, with the tokens of the first match.
_HIT = np.dtype([(name, "<i8") for name in ("document", "phrase", "matches", "begin", "end")])
_EXAMPLES = 10
_CONTEXT_TOKENS = 16
_CONTEXT_CHARACTERS = 80
_SAMPLED_PLACES, _SAMPLED_TOKENS = 32, 1 << 12


@takes_arguments_of(FindSettings)
def find(settings: FindSettings) -> Findings | None:
    """Select the documents whose decoded text holds a phrase, wherever the bounds of their tokens fall.

    The evidence is `phrase` (the first in the document), `matches` (of all phrases), and the tokens `begin` and `end`
    of the first match. With a run it also has the `steps` that hold any of the document, the `match_steps` that hold
    any of a match, and with a state the `steps_passed`. The result is None for a part that others have yet to follow.
    """
    wanted = _checked(settings.phrases, settings.ids)
    scan = Scan.of(settings)
    node = node_of(scan.dataset)
    state, described_run = settings.state, changed_values(TrainingSettings, settings)
    run = run_of(scan.dataset, settings, settings.tokens) if described_run or settings.tokens is not None else None

    matchers: list[Matcher] = [IdMatcher({n: each for n, each in enumerate(wanted) if isinstance(each, list)})]
    decoder = known_tokenizer(node, settings.tokenizer)
    if texts := {number: each for number, each in enumerate(wanted) if isinstance(each, str)}:
        decoder = decoder or node.tokenizer
        texts = {number: as_stored(phrase, decoder) for number, phrase in texts.items()}
        matchers.append(text_matcher(texts, decoder, _markers_of(node.stream, decoder), _sample_of(node.stream)))
    saved = state if state is None or isinstance(state, Mapping) else storage.read_bytes(storage.absolute(state))
    question = [wanted, decoder and decoder.digest, run and repr([described_run | {"state": saved}, settings.tokens])]
    conclusion = _Conclusion(node.stream, wanted, matchers, decoder, run)
    return scan.run("find", question, functools.partial(_hits_in, matchers), conclusion)


def _checked(phrases: Any, ids: Any) -> list[Phrase]:
    def listed(given: Any) -> list[Any]:
        is_one = isinstance(given, str | bytes) or not hasattr(given, "__iter__")
        items = [given] if is_one else list(given)
        return [items] if items and not any(hasattr(each, "__iter__") for each in items) else items

    wanted: dict[object, Phrase] = {}
    for phrase in [*listed(phrases), *listed(ids)]:
        if isinstance(phrase, bytes) or not hasattr(phrase, "__len__"):
            raise TokenloomError(f"A phrase is a string, or a list of token ids; got {phrase!r:.80}.")
        if not len(phrase):
            raise TokenloomError("A phrase is empty, and every document would hold it. Leave it out.")
        if not isinstance(phrase, str):
            phrase = [check_integer("A token id", each, 0) for each in phrase]
        elif any("\ud800" <= character <= "\udfff" for character in phrase):
            raise TokenloomError(f"The phrase {phrase!r:.80} is not valid text. Check your terminal's encoding.")
        wanted[repr(phrase)] = phrase
    if not wanted:
        raise TokenloomError("There is nothing to look for. Give a phrase, or `ids`.")
    return list(wanted.values())


def _markers_of(stream: Stream, tokenizer: Tokenizer) -> Markers:
    return Markers(*({tuple(markers_of(shard, kind, tokenizer)) for shard in stream.shards} for kind in ("bos", "eos")))


def _sample_of(stream: Stream) -> Array:
    """Some tokens from all over the data."""
    if not stream.num_tokens:
        return np.zeros(0, np.int64)
    begins = np.unique(np.linspace(0, stream.num_tokens, _SAMPLED_PLACES, endpoint=False).astype(np.int64))
    return stream.take_parts(None, begins, np.minimum(begins + _SAMPLED_TOKENS, stream.num_tokens)).tokens


def _hits_in(matchers: list[Matcher], documents: Documents) -> Array:
    hits = [np.zeros(0, _HIT)]
    for matches in itertools.chain.from_iterable(matcher.matches(documents) for matcher in matchers):
        if len(matches.begins):
            rows = np.ones(len(matches.begins), _HIT)
            rows["document"], rows["phrase"] = document_of(documents, matches.begins), matches.phrases
            starts = documents.offsets[rows["document"]]
            rows["begin"], rows["end"] = matches.begins - starts, matches.ends - starts
            hits.append(_first_per(rows, "document", "phrase"))
    return _first_per(np.concatenate(hits), "document", "phrase")


def _first_per(hits: Array, *keys: str) -> Array:
    """The earliest hit of those with the same keys, with the matches of them all."""
    hits = hits[np.lexsort([hits[name] for name in reversed([*keys, "begin", "end", "phrase"])])]
    firsts = np.flatnonzero(firsts_in(*(hits[key] for key in keys)))
    earliest = hits[firsts]
    earliest["matches"] = np.add.reduceat(hits["matches"], firsts)
    return earliest


class _Conclusion:
    def __init__(
        self,
        stream: Stream,
        phrases: list[Phrase],
        matchers: list[Matcher],
        decoder: Tokenizer | None,
        run: TrainingRun | None,
    ) -> None:
        self._stream, self._matchers, self._decoder, self._run = stream, matchers, decoder, run
        self._names = [each if isinstance(each, str) else ",".join(map(str, each)) for each in phrases]

    def __call__(self, scanned: Scanned) -> dict[str, Any]:
        documents, matches = np.zeros((2, len(self._names)), np.int64)
        examples: list[dict[str, Any]] = []
        trained = passed = 0
        scanned.writer.add([], self._evidence(np.zeros(0, _HIT)))  # so that an empty selection has the columns too
        for rows in scanned.rows:
            np.add.at(documents, rows["phrase"], 1)
            np.add.at(matches, rows["phrase"], rows["matches"])
            hits = _first_per(rows, "document")
            for batch in batches_of(self._stream.lengths_of(hits["document"])):
                evidence = self._evidence(hits[batch])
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

    def _evidence(self, hits: Array) -> pa.Table:
        columns = {"phrase": named(self._names, hits["phrase"])} | {n: hits[n] for n in ("matches", "begin", "end")}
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
        """The scan kept only the first match of each document, so the others are found again."""
        pairs = [np.zeros((2, 0), np.int64)]
        if len(documents):
            read = self._stream.take(documents)
            for matches in itertools.chain(*(matcher.matches(read) for matcher in self._matchers)):
                places = document_of(read, matches.begins)
                starts = read.offsets[places]
                which, steps = run.steps_of(documents[places], matches.begins - starts, matches.ends - starts)
                pairs.append(np.unique(np.stack([places[which], steps]), axis=1))
        return np.unique(np.concatenate(pairs, axis=1), axis=1)

    def _example(self, document: int, evidence: dict[str, Any]) -> dict[str, Any]:
        tokens, begin, end = self._stream.take(np.array([document]))[0], evidence["begin"], evidence["end"]
        text = decoded_between(self._decoder, tokens, begin - _CONTEXT_TOKENS, end + _CONTEXT_TOKENS)
        match = evidence["phrase"] if evidence["phrase"] in text else decoded_between(self._decoder, tokens, begin, end)
        before, match, after = text.partition(match) if match else (text, "", "")
        context = {"before": before[-_CONTEXT_CHARACTERS:], "match": match, "after": after[:_CONTEXT_CHARACTERS]}
        return described(self._stream, document) | evidence | context


def _lists(places: Int64s, values: Int64s, count: int) -> pa.Array:
    """For each of `count` places, a list of its values. `places` ascend."""
    return pa.LargeListArray.from_arrays(as_arrow(offsets_of(np.bincount(places, minlength=count))), as_arrow(values))


def _count_filled(evidence: pa.Table, name: str) -> int:
    return sum(map(bool, evidence[name].to_pylist())) if name in evidence.column_names else 0
