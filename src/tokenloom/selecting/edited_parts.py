"""From the spans of some documents to the runs that they consist of after the edits."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, firsts_in, offsets_of
from tokenloom.corpus.edits import IN_SEAMS, UNTRAINED
from tokenloom.corpus.stream import Parts, Stream
from tokenloom.corpus.texts import marker_counts_in
from tokenloom.errors import TokenloomError
from tokenloom.order.runs import Runs
from tokenloom.sampling.provenance import origin_of
from tokenloom.selecting.span_sources import SpanSource
from tokenloom.spans import Spans
from tokenloom.tokenization.decoding import decode_all
from tokenloom.tokenization.spelled import Spelled, SpelledSpans
from tokenloom.tokenization.splicing import NEW, NO_TEXT, Spliced, Splicer
from tokenloom.tokenization.windows import BadEdit

# What chat templates spell as ordinary text: a role's name after a marker, and markers that are not special tokens.
_ROLE = r" ?(?:system|developer|user|assistant|model|tool|ipython)\b"
_TEXT_MARKERS = r"<[|｜][\w▁]+[|｜]>|\[/?INST\]|<</?SYS>>|</?(?:think|tool_call|tool_response)>"
# Templates such as Alpaca's and Vicuna's open a turn with plain words. An answer may hold the same as its own text.
_SPEAKER = "System|User|Human|Assistant"
_HEADINGS = re.compile(
    rf"(?:### ?(?:{_SPEAKER}|Instruction|Input|Response|Question|Answer)|\b(?:{_SPEAKER}|{_SPEAKER.upper()})):\n*"
)


class EditedParts:
    """Parts of `documents` that have spans. Each is edited as a document of its own, within its markers."""

    def __init__(self, stream: Stream, documents: Int64s, parts: Parts, starts: Int64s, splicer: Splicer) -> None:
        self._stream, self._parts, self._starts, self._splicer = stream, parts, starts, splicer
        self._documents = documents[parts.owner]
        with_prompts = np.array([shard.has_loss_mask or shard.holds_prompts for shard in stream.shards])
        self._has_prompt = with_prompts[parts.place]
        self._tokens = stream.take_parts(self._documents, starts, starts + parts.length, masks=True)
        self._before, self._after = marker_counts_in(stream.shards, parts.place, self._tokens, splicer.tokenizer)
        self._text = Spelled(splicer.tokenizer, self._tokens.trimmed(self._before, self._after))

    def edited(self, sources: list[SpanSource], counts: list[Counter[str]]) -> tuple[Runs, Int64s, Array]:
        """In order: the runs, with a row for each part; their kinds; and the tokens of those that are seams."""
        found: dict[str, dict[int, Spans]] = {"cut": {}, "replace": {}, "mask": {}}
        for number, source in enumerate(sources):
            found[source.asked.option][number] = self._spans_of(source, counts[number])
        count = len(self._starts)
        cut, masked = (_together(found[option].values(), count).merged(touching=True) for option in ("cut", "mask"))
        is_gone = np.zeros(count, np.bool_)
        is_gone[cut.rows[cut.ends - cut.begins == self._text.lengths[cut.rows]]] = True
        spans, inserted = _edits_of(cut, found["replace"])
        spans, inserted = spans.where(~is_gone[spans.rows]), inserted[~is_gone[spans.rows]]
        edits, masks = self._text.stretches(spans), self._text.stretches(masked.where(~is_gone[masked.rows]))
        try:
            self._check_no_pairs(np.append(edits.row, masks.row))
            self._check_conversations(spans, edits)
            spliced = self._splicer.spliced(self._text, edits, inserted, masks, self._has_prompt)
        except BadEdit as bad:
            raise TokenloomError(
                f"{self._describe(bad.row)}: an edit {bad.reason}. Narrow the spans, or leave such documents out: "
                "select with `without` first, and edit the result."
            ) from None
        return self._runs_of(spliced, masks, is_gone)

    def _spans_of(self, source: SpanSource, counts: Counter[str]) -> Spans:
        spans, changed = source.spans_for(self._stream, self._parts, self._tokens)
        if len(changed):
            raise TokenloomError(
                f"{source.asked.name} was found in another text than {self._describe(int(changed[0]))} has here, as "
                "one of the two is edited. Find the spans again in this dataset, or make all edits in one `select`."
            )
        spans.check_within(self._text.lengths, lambda row: f"{source.asked.name}, {self._describe(row)}")
        spans = spans.merged()
        counts.update(changes=len(spans.begins), documents=len(np.unique(self._documents[spans.rows])))
        return spans

    def _check_no_pairs(self, rows: Int64s) -> None:
        is_pair = np.array([shard.has_rejected_answers for shard in self._stream.shards])[self._parts.place[rows]]
        if is_pair.any():
            raise BadEdit(int(rows[is_pair][0]), "would break a preference pair")

    def _check_conversations(self, spans: Spans, edits: SpelledSpans) -> None:
        """The splicer guards the special tokens. This guards what else sets the turns apart."""
        rows = np.flatnonzero(self._has_prompt & (spans.counts > 0))
        if not len(rows):
            return
        tokenizer, documents = self._splicer.tokenizer, self._text.documents
        markers = re.compile(f"(?:{tokenizer.special_pattern.pattern}|{_TEXT_MARKERS})(?:{_ROLE})?\n*")
        for row, text in zip(rows.tolist(), decode_all(tokenizer, documents.take(rows)).to_pylist(), strict=True):
            begins, ends = np.array(spans[row]).T
            for marker in [*markers.finditer(text), *self._headings(row, text)]:
                if ((begins < marker.end()) & (ends > marker.start())).any():
                    raise BadEdit(row, f"would break the conversation's marker {marker[0].strip()}")
        firsts, ends = edits.tokens
        trained = np.diff(offsets_of(self._trained)[np.stack([firsts, ends])], axis=0)[0]
        if len(mixed := edits.row[self._has_prompt[edits.row] & (trained > 0) & (trained < ends - firsts)]):
            raise BadEdit(int(mixed[0]), "would reach from text that takes no loss into text that does")

    def _headings(self, row: int, text: str) -> list[re.Match[str]]:
        """The headings in a conversation that open a turn. One that takes loss is an answer's own text."""
        found = list(_HEADINGS.finditer(text))
        if not found:
            return found
        begins = np.array([each.start() for each in found])
        tokens, _ = self._text.stretches(Spans.of(np.full_like(begins, row), begins, begins, len(self._starts))).tokens
        return list(itertools.compress(found, ~self._trained[tokens]))

    @cached_property
    def _trained(self) -> Bools:
        return self._text.documents.trained

    def _runs_of(self, spliced: Spliced, masks: SpelledSpans, is_gone: Bools) -> tuple[Runs, Int64s, Array]:
        offsets, windows, new = self._text.documents.offsets, spliced.windows, spliced.tokens
        firsts, ends = windows.tokens
        count = len(self._starts)
        grown = np.bincount(windows.row, new.lengths - (ends - firsts), count)
        is_gone = is_gone | ((np.diff(offsets) + grown == 0) & (np.diff(offsets) > 0))

        # What lies between the windows stays, and is cut where masks begin and end. `column` keeps the order.
        rows = np.sort(np.append(np.arange(count), windows.row))
        begins = np.insert(offsets[:-1], windows.row + 1, ends)
        stops = np.insert(offsets[1:], windows.row, firsts)
        bounds = np.append(0, np.maximum.accumulate(np.stack(masks.tokens, axis=1).ravel()))
        kept, stretches = Runs(rows, begins, begins, stops - begins).pick(np.flatnonzero(stops > begins)).cut_at(bounds)

        in_windows, window_kinds = _runs_in_windows(spliced)
        parts = np.arange(count)
        openings = Runs(parts, offsets[:-1] - 1, offsets[:-1] - self._before, self._before)
        closings = Runs(parts, offsets[1:] + 1, offsets[1:], self._after)
        runs = Runs.join([openings, in_windows, kept, closings])
        plain = np.zeros_like(parts)
        kinds = np.concatenate([plain, window_kinds, UNTRAINED * (stretches % 2), plain])
        order = np.argsort(runs.column + 3 * runs.row, kind="stable")
        order = order[~is_gone[runs.row[order]]]
        runs, shifts = runs.pick(order), self._starts + self._before - offsets[:-1]
        return runs._replace(start=runs.start + shifts[runs.row]), kinds[order], new.tokens[spliced.old == NEW]

    def _describe(self, row: int) -> str:
        shard, number = self._stream.shards[self._parts.place[row]], int(self._parts.number[row])
        origin = origin_of(shard, number)
        if origin is None or origin.row is None:
            return f"document {number:,} of {shard.path}"
        return f"document {self._documents[row]:,} ({origin.file}, {origin.row_word} {origin.row:,})"


def _runs_in_windows(spliced: Spliced) -> tuple[Runs, Int64s]:
    """The runs of the text that was encoded again, and their kinds. A run's `column` is its window's first token."""
    old, offsets, is_new = spliced.old, spliced.tokens.offsets, spliced.old == NEW
    is_first = np.append(firsts_in(is_new, spliced.is_untrained), True)
    is_first[1:-1] |= (old[1:] != old[:-1] + 1) & ~is_new[1:]
    is_first[offsets] = True
    bounds = np.flatnonzero(is_first)
    firsts = bounds[:-1]
    windows = spliced.windows.pick(offsets.searchsorted(firsts, "right") - 1)
    kinds = IN_SEAMS * is_new[firsts] + UNTRAINED * spliced.is_untrained[firsts]
    return Runs(windows.row, windows.tokens[0], old[firsts], np.diff(bounds)), kinds


def _together(several: Iterable[Spans], count: int) -> Spans:
    tables = [np.zeros((3, 0), np.int64), *(np.stack([each.rows, each.begins, each.ends]) for each in several)]
    rows, begins, ends = np.concatenate(tables, axis=1)
    return Spans.of(rows, begins, ends, count)


def _edits_of(cut: Spans, replaced: dict[int, Spans]) -> tuple[Spans, Int64s]:
    """All spans that go, and for each the number of the text that comes, or `NO_TEXT`.

    Replacements that overlap become one, with the text that was given first. One that lies within a cut goes with it.
    """
    merged = _together(replaced.values(), len(cut)).merged()
    width = int(max(cut.ends.max(initial=0), merged.ends.max(initial=0))) + 1
    begins, texts = merged.rows * width + merged.begins, np.full(len(merged.begins), NO_TEXT)
    for number, spans in reversed(replaced.items()):
        texts[begins.searchsorted(spans.rows * width + spans.begins, "right") - 1] = number
    cuts_begun = (cut.rows * width + cut.begins).searchsorted(begins, "right")
    texts[np.append(0, cut.rows * width + cut.ends)[cuts_begun] >= merged.rows * width + merged.ends] = NO_TEXT
    order = np.argsort(np.append(cut.rows, merged.rows), kind="stable")
    return _together([cut, merged], len(cut)), np.append(np.full(len(cut.begins), NO_TEXT), texts)[order]
