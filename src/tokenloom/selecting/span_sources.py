"""The `spans` of one selection, for the documents of another dataset that has the same shards.

Spans count the characters of a text as it was when they were found. So they are kept by stored document, and where
either side has been edited, they apply only to a document that still has the very same tokens.
"""

from collections.abc import Iterator

import numpy as np

from tokenloom.arrays import Array, Int64s, offsets_of, ranges
from tokenloom.arrow_buffers import as_numbers
from tokenloom.corpus.document_set import stand_ins
from tokenloom.corpus.edits import GrowingArray
from tokenloom.corpus.stream import Parts, Stream
from tokenloom.corpus.texts import marker_counts, marker_counts_in
from tokenloom.deduplication.signatures import hashes_of
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError
from tokenloom.scanning.stored_tokens import batches_of
from tokenloom.selecting.asked import Asked
from tokenloom.shards.columns import spelled_as
from tokenloom.spans import SPANS, Spans
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.spelled import Spelled
from tokenloom.tree.node import Node
from tokenloom.tree.table import DocumentTable


class SpanSource:
    """One selection's spans, by stored document. They lie in a file at `path`, and only an index is in memory."""

    def __init__(self, asked: Asked, data: Node, tokenizer: Tokenizer, path: str) -> None:
        self.asked, self._tokenizer, found = asked, tokenizer, asked.found
        self._may_differ = any(each.changes_text for each in [*found.stream.edits, *data.stream.edits])
        # A blend may list a document with and without edits. If all of it was searched, each text has its own spans.
        searched = found.selection.parent.stream if found.selection and self._may_differ else None
        self._saw_every_text = searched is not None and _holds_all(searched, data.stream)
        self._twins = dict(zip(data.shards, stand_ins(data.shards, found.shards), strict=True))
        pairs, index = GrowingArray(path), [np.zeros((3, 0), np.int64)]
        for parts, spans, hashes in self._found_by_part():
            pairs.append(np.stack([spans.begins, spans.ends], axis=1).ravel())
            index.append(np.stack([found.stream.addresses(parts.place, parts.number), spans.counts, hashes]))
        addresses, counts, self._hashes = np.concatenate(index, axis=1)
        self._rows = np.argsort(addresses, kind="stable")
        self._addresses, self._offsets, self._pairs = addresses[self._rows], offsets_of(counts), pairs.opened()

    def rows_for(self, stream: Stream, parts: Parts) -> tuple[Int64s, Int64s]:
        """A pair for each entry of the index that is for one of these parts: the part's place, and the entry's row."""
        twins = [self._twins[shard] for shard in stream.shards]
        counts = np.array(list(map(len, twins)), np.int64)
        theirs = np.array([twin for each in twins for twin in each], np.int64)
        which = np.repeat(np.arange(len(parts.place)), counts[parts.place])
        places = theirs[ranges(offsets_of(counts)[parts.place], counts[parts.place])]
        addresses = self.asked.found.stream.addresses(places, parts.number[which])
        low, high = (self._addresses.searchsorted(addresses, side) for side in ("left", "right"))
        return np.repeat(which, high - low), self._rows[ranges(low, high - low)]

    def spans_for(self, stream: Stream, parts: Parts, tokens: Documents) -> tuple[Spans, Int64s]:
        """The spans of each part, whose `tokens` include its markers; and the parts whose text has changed since."""
        which, rows = self.rows_for(stream, parts)
        changed = which[:0]
        if self._may_differ and len(which):
            fits = _hashes(tokens)[which] == self._hashes[rows]
            changed = changed if self._saw_every_text else which[~fits]
            which, rows = which[fits], rows[fits]
        counts = self._offsets[rows + 1] - self._offsets[rows]
        begins, ends = self._pairs.take(ranges(2 * self._offsets[rows], 2 * counts)).reshape(-1, 2).T
        return Spans.of(np.repeat(which, counts), begins, ends, len(tokens)), changed

    def _found_by_part(self) -> Iterator[tuple[Parts, Spans, Int64s]]:
        """The parts that have spans, with those and with a hash of their tokens."""
        found = self.asked.found
        if found.num_documents and _has_lost_spans(found):
            raise TokenloomError(
                f"{self.asked.name} has no {SPANS} for its edited documents, since those of their parent do not fit "
                "the new text. Find the spans again in this dataset, or make all edits in one `select`."
            )
        stream, table, has_values = found.stream, DocumentTable(found), not found.num_documents
        for rows in table.blocks(["document", SPANS]) if spelled_as([SPANS], table.names) else ():
            documents, has_values = as_numbers(rows[0]), has_values or rows[1].null_count < len(rows)
            spans = Spans.from_arrow(rows[1], lambda row: f"{self.asked.name}, document {documents[row]:,}")  # noqa: B023
            listed = np.flatnonzero(spans.counts)
            if not self._may_differ:
                yield stream.parts_of(documents[listed]), spans.take(listed), np.zeros_like(listed)
                continue
            for batch in batches_of(stream.lengths_of(documents[listed])):
                yield self._with_hashes(documents[listed[batch]], spans.take(listed[batch]))
        if not has_values:
            raise TokenloomError(
                f"{self.asked.name} has no {SPANS}. `find`, `leaks` and `duplicates` of passages give that column. "
                "To leave whole documents out, pass it as `without`."
            )

    def _with_hashes(self, documents: Int64s, spans: Spans) -> tuple[Parts, Spans, Int64s]:
        stream = self.asked.found.stream
        parts, whole = stream.parts_of(documents), stream.take(documents)
        tokens = Documents(whole.tokens, offsets_of(parts.length))
        if len(tokens) > len(whole):
            spans = self._by_part(documents, spans, parts, whole, tokens)
        listed = np.flatnonzero(spans.counts)
        return parts.pick(listed), spans.take(listed), _hashes(tokens)[listed]

    def _by_part(self, documents: Int64s, spans: Spans, parts: Parts, whole: Documents, tokens: Documents) -> Spans:
        """Spans of joined texts as spans of each part's own text. What lies on the markers between them is left out."""
        stream, tokenizer = self.asked.found.stream, self._tokenizer
        outer = marker_counts(stream, documents, whole, tokenizer)
        inner = marker_counts_in(stream.shards, parts.place, tokens, tokenizer)
        joined, own = Spelled(tokenizer, whole.trimmed(*outer)), Spelled(tokenizer, tokens.trimmed(*inner))
        spans.check_within(joined.lengths, lambda row: f"{self.asked.name}, document {documents[row]:,}")
        # In the characters of all these texts back to back, each part's own text ends where its last token does.
        firsts = joined.documents.offsets[parts.owner] - outer[0][parts.owner]
        ends = joined.characters_before[firsts + parts.begin + parts.length - inner[1]]
        begins, shifts = ends - own.lengths, offsets_of(joined.lengths)[spans.rows]
        low, high = spans.begins + shifts, spans.ends + shifts
        first_parts = ends.searchsorted(low, "right")
        counts = np.maximum(begins.searchsorted(high) - first_parts, 0)
        rows = ranges(first_parts, counts)
        low, high = (np.clip(np.repeat(each, counts), begins[rows], ends[rows]) - begins[rows] for each in (low, high))
        return Spans.of(rows, low, high, len(tokens))


def _has_lost_spans(node: Node) -> bool:
    """Whether an edit has made the column null for any of its members, where that would pass for nothing found."""
    if (selection := node.selection) is None:
        return any(map(_has_lost_spans, [node.sliced[0]] if node.sliced else node.members))
    if selection.edits and selection.edits.changes_text:
        return bool(spelled_as([SPANS], DocumentTable(node).names))
    has_its_own = selection.evidence and spelled_as([SPANS], selection.evidence.schema.names)
    return not has_its_own and _has_lost_spans(selection.parent)


def _holds_all(stream: Stream, other: Stream) -> bool:
    """Whether each segment of `other` is one of its own, with the same edits."""
    ours, theirs = ({Stream([segment]).content_key for segment in each.segments} for each in (stream, other))
    return theirs <= ours


def _hashes(tokens: Documents) -> Array:
    return hashes_of(Documents(tokens.tokens.astype(np.uint32), tokens.offsets))[:, 0].view(np.int64)
