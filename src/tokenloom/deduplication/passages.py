"""`duplicates` with `passages`: the spans of whole lines whose text is there earlier.

The scan hashes each line (`line_hashes.py`), and stages follow:

1. Hashes of pairs of lines are dealt to partitions, which tell each unit those of its own that occur more than once.
2. Only such lines can be in a passage. Windows of them (`line_windows.py`) are dealt to partitions by their hash.
3. There each window is paired with the first of its hash, its source, and sent back to its document.
4. Windows that go on from one another are joined (`joined_windows.py`). No hash is trusted: each passage is read and
   compared with its source. That gives the spans, which are also tallied by their source.
5. The tallies are added up, for the summary.

A source always ends before its copy begins. So the first of equal lines is in no span, and cutting them all loses none.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tokenloom.arrays import Array, Bools, Int64s, firsts_in, offsets_of, scramble
from tokenloom.datasets.dataset import node_of
from tokenloom.deduplication.joined_windows import COPY, verified_passages
from tokenloom.deduplication.line_hashes import LineHasher
from tokenloom.deduplication.line_windows import WINDOW, windows_of
from tokenloom.deduplication.lines import Lines
from tokenloom.deduplication.places import BYTE_BITS, Places, read_marked
from tokenloom.deduplication.recurring import Recurring, rows_that_may_recur
from tokenloom.deduplication.same_document import are_in_a_repeated_part, are_one_stored, file_numbers
from tokenloom.errors import TokenloomError, check_integer
from tokenloom.scanning.findings import Findings, described
from tokenloom.scanning.kept_work import Reusable
from tokenloom.scanning.rows import rows_with
from tokenloom.scanning.scan import Pace, Scan, Scanned
from tokenloom.scanning.stages import Exchange, Stage, StageUnit, joined_rows, partition_of, partitions_for
from tokenloom.scanning.stored_tokens import batches_of, known_tokenizer
from tokenloom.settings.curation import DuplicatesSettings
from tokenloom.spans import SPANS, Spans
from tokenloom.spelling import option
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tree.exclusions import excluded_documents
from tokenloom.tree.node import Node

VERSION = 2

_PACE = Pace(unit_tokens=1 << 24, batch_tokens=1 << 19)
_TOKENS_PER_WINDOW = 20  # where half the lines of code occur twice; prose has fewer windows
_LONG_BYTES = 50
_BLOCK_ROWS = 1 << 19
_LISTED, _SHOWN_TOKENS = 5, 100

_SPAN = np.dtype([(name, "<i8") for name in ("document", "begin", "end", "tokens")])  # its bounds are in characters
_TALLY = np.dtype([("hash", "<u8"), *((name, "<i8") for name in ("tokens", "copies", "source", "begin", "end"))])


def find_passages(scan: Scan, settings: DuplicatesSettings) -> Findings | None:
    for name in ("on", "exact", "threshold", "key", "best"):
        if getattr(settings, name) != getattr(DuplicatesSettings, name):
            raise TokenloomError(f"{option(name)} is for whole documents, not for `passages`. Run them apart.")
    min_tokens, node = check_integer("min_tokens", settings.min_tokens, minimum=1), node_of(scan.dataset)
    tokenizer = known_tokenizer(node, settings.tokenizer) or node.tokenizer
    long_bytes = min(min_tokens, _LONG_BYTES)  # so a line that is a window by itself is long
    hasher = LineHasher(tokenizer, long_bytes)
    _check_has_passages(node, tokenizer, hasher)
    scan = dataclasses.replace(scan, pace=_PACE)
    search = _Search(node, tokenizer, min_tokens, scan.num_units)
    key = ["passages", VERSION, tokenizer.digest, long_bytes]
    read = functools.partial(read_marked, tokenizer)
    return scan.run("duplicates", [*key, min_tokens], Reusable(hasher, key), search.conclude, read, search.stages)


def _check_has_passages(node: Node, tokenizer: Tokenizer, hasher: LineHasher) -> None:
    remedy = "Leave `passages` out to find whole documents."
    if not hasher.knows_line_ends:
        lack = f"{tokenizer.name} keeps no line ends, or only as a special token"
        raise TokenloomError(f"`passages` are whole lines, but {lack}. {remedy}")
    if any(shard.holds_pairs or shard.holds_prompts for shard in node.shards):
        raise TokenloomError(f'"{node.name}" holds preference pairs or prompts, which have no `passages`. {remedy}')


class _Search:
    """The stages of one search, and its conclusion."""

    def __init__(self, node: Node, tokenizer: Tokenizer, min_tokens: int, units: int) -> None:
        self._stream, self._places, self._files = node.stream, Places(node.stream, tokenizer), file_numbers(node.stream)
        self._excluded_bits = np.packbits(excluded_documents(node), bitorder="little") if node.exclusions else None
        partitions = partitions_for(node.num_tokens // _TOKENS_PER_WINDOW * WINDOW.itemsize)
        self._min_tokens, self._units = min_tokens, units
        self._lines = Recurring("lines", units, partitions // 2 + 1)
        self._windows = Exchange("windows", WINDOW, partitions)
        self._copies = Exchange("copies", COPY, units)
        self._spans = Exchange("spans", _SPAN, 1)
        self._tallies = Exchange("tallies", _TALLY, partitions // 4 + 1)
        self._costliest = Exchange("costliest", _TALLY, 1)

    @property
    def stages(self) -> list[Stage]:
        return [
            Stage(self._units, self._deal_lines, [self._lines.dealt]),
            self._lines.stage,
            Stage(self._units, self._deal_windows, [self._windows]),
            Stage(self._windows.partitions, self._pair, [self._copies]),
            Stage(self._units, self._compare, [self._spans, self._tallies]),
            Stage(self._tallies.partitions, self._add_up, [self._costliest]),
        ]

    def _deal_lines(self, unit: StageUnit) -> None:
        self._lines.deal(unit, Lines(unit.rows()).pair_hashes())

    def _deal_windows(self, unit: StageUnit) -> None:
        lines = Lines(unit.rows())
        is_shared = self._lines.may_recur(unit, lines.pair_hashes())
        is_shared[1:] |= is_shared[:-1]  # the second line of each pair
        for windows in windows_of(lines, is_shared, self._min_tokens):
            windows["document"] += unit.documents.start
            unit.send(self._windows, windows, partition_of(windows["hash"], self._windows.partitions))

    def _pair(self, unit: StageUnit) -> None:
        """Only sources are held on to, as one window may have any number of copies."""
        sources, pieces = np.zeros(0, WINDOW), unit.pieces(self._windows)
        while block := _at_least(max(_BLOCK_ROWS, len(sources)), pieces):
            windows = joined_rows([sources, *block], WINDOW)
            # If the copy that stays were an excluded one, the passage would be lost.
            may_stay = ~self._is_excluded(windows["document"])
            later, earlier = _paired(windows["hash"], may_stay)
            ours, theirs = windows.take(later), windows.take(earlier)
            copies = rows_with(COPY, *(each[name] for each in (ours, theirs) for name in ("document", "begin", "end")))
            unit.send(self._copies, copies, unit.unit_of(copies["document"]))
            may_stay[later] = False
            sources = windows.compress(may_stay)

    def _is_excluded(self, documents: Int64s) -> Bools:
        if self._excluded_bits is None:
            return np.zeros(len(documents), np.bool_)
        is_excluded: Bools = self._excluded_bits[documents // 8] >> documents % 8 & 1 == 1
        return is_excluded

    def _compare(self, unit: StageUnit) -> None:
        copies = unit.read(self._copies)
        offsets = self._stream.offsets(np.arange(unit.documents.start, unit.documents.stop + 1))
        rows = copies["document"] - unit.documents.start
        # No window lies inside another but at its edge, so the sum of its bounds puts it in order.
        order = np.argsort((offsets - offsets[0] << BYTE_BITS + 1)[rows] + copies["begin"] + copies["end"])
        counts = np.bincount(rows, minlength=len(unit.documents))
        bounds = offsets_of(counts)
        for batch in batches_of(np.where(counts > 0, np.diff(offsets), 0)):
            ours = order[bounds[batch.start] : bounds[batch.stop]]
            blocks = (copies.take(ours[first : first + _BLOCK_ROWS]) for first in range(0, len(ours), _BLOCK_ROWS))
            found = [verified_passages(self._places, *self._with_inward(windows)) for windows in blocks]
            if any(len(passages) for passages, _ in found):
                self._send_spans(unit, *map(np.concatenate, zip(*found, strict=True)))

    def _with_inward(self, windows: Array) -> tuple[Array, Bools]:
        """The windows that may be copies, and which of them have their source in their own document.

        Spans are cut from a stored document wherever it is listed, so a second listing is no copy of the first.
        """
        if self._stream.has_parts:
            documents = np.stack([windows["document"], windows["source"]])
            tokens = np.stack([windows["begin"], windows["source_begin"]]) >> BYTE_BITS
            windows = windows[~are_in_a_repeated_part(self._stream, self._files, documents, tokens)]
            return windows, windows["document"] == windows["source"]
        firsts = np.flatnonzero(firsts_in(windows["document"], windows["source"]))
        are_one = are_one_stored(self._stream, self._files, windows["document"][firsts], windows["source"][firsts])
        return windows, np.repeat(are_one, np.diff(firsts, append=len(windows)))

    def _send_spans(self, unit: StageUnit, passages: Array, lacks_end: Bools) -> None:
        """Where passages overlap, the span of the later one begins at the end of the other."""
        documents = passages["document"]
        bounds = self._places.characters_before(np.tile(documents, 2), np.append(passages["begin"], passages["end"]))
        begins, ends = bounds[: len(passages)], bounds[len(passages) :] - lacks_end

        def past_the_last(begins: Int64s, ends: Int64s) -> Int64s:
            return np.where(firsts_in(documents), begins, np.maximum(begins, np.roll(ends, 1)))

        tokens = (passages["end"] >> BYTE_BITS) - (past_the_last(passages["begin"], passages["end"]) >> BYTE_BITS)
        spans = rows_with(_SPAN, documents, past_the_last(begins, ends), ends, tokens)
        unit.send(self._spans, spans[spans["begin"] < spans["end"]])

        # The same text has the same source, so that stands for it.
        source = [passages[name] for name in ("source", "source_begin", "source_end")]
        hashes = np.zeros(len(passages), np.uint64)
        for part in source:
            hashes = scramble(hashes + part.view(np.uint64))
        tallies = _added(rows_with(_TALLY, hashes, tokens, 1, *source))
        unit.send(self._tallies, tallies, partition_of(tallies["hash"], self._tallies.partitions))

    def _add_up(self, unit: StageUnit) -> None:
        unit.send(self._costliest, _costliest(_added(unit.read(self._tallies))))

    def conclude(self, scanned: Scanned) -> dict[str, Any]:
        count = tokens = 0
        for spans in itertools.chain([np.zeros(0, _SPAN)], scanned.pieces(self._spans)):
            firsts = np.flatnonzero(firsts_in(spans["document"]))
            column = Spans(spans["begin"], spans["end"], np.append(firsts, len(spans))).to_arrow()
            scanned.writer.add(spans["document"][firsts], pa.table({SPANS: column}))
            count, tokens = count + len(spans), tokens + int(spans["tokens"].sum())
        listed = [self._described(each) for each in _costliest(np.concatenate(list(scanned.pieces(self._costliest))))]
        return {
            "min_tokens": self._min_tokens,
            "has_loss_mask": any(shard.has_loss_mask for shard in self._stream.shards),
            "spans": count,
            "repeated_tokens": tokens,
            "passages": listed,
        }

    def _described(self, tally: np.void) -> dict[str, Any]:
        """A passage by its opening, and the document in which it stays."""
        _, tokens, copies, source, begin, end = tally.item()
        text = self._places.text(source, begin, min(end, (begin >> BYTE_BITS) + _SHOWN_TOKENS << BYTE_BITS))
        return {"tokens": tokens, "copies": copies, "text": text, "first": described(self._stream, source)}


def _at_least(count: int, pieces: Iterator[Array]) -> list[Array]:
    """The next pieces, until they have so many rows."""
    taken = []
    while count > 0 and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        count -= len(piece)
    return taken


def _paired(hashes: Array, may_stay: Bools) -> tuple[Int64s, Int64s]:
    """The rows that come after the first of their hash which may stay, and for each of them that one."""
    rows = rows_that_may_recur(hashes)
    rows = rows[np.argsort(hashes[rows], kind="stable")]
    is_first = firsts_in(hashes[rows])
    staying = np.minimum.reduceat(np.where(may_stay[rows], rows, len(hashes)), np.flatnonzero(is_first))
    sources = staying[np.cumsum(is_first) - 1]
    return rows[sources < rows], sources[sources < rows]


def _added(tallies: Array) -> Array:
    """The tallies added up, so that there is one for each passage."""
    tallies = tallies.take(np.argsort(tallies["hash"]))
    firsts = np.flatnonzero(firsts_in(tallies["hash"]))
    totals = tallies.take(firsts)
    totals["tokens"], totals["copies"] = (np.add.reduceat(tallies[name], firsts) for name in ("tokens", "copies"))
    return totals


def _costliest(tallies: Array) -> Array:
    return tallies.take(np.lexsort((tallies["hash"], -tallies["tokens"]))[:_LISTED])
