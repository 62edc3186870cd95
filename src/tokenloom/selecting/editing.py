"""The step of `select` that edits documents, and the writing of what the chosen ones are made of.

All documents are edited first, into a scratch folder, and the other steps look at that stream in the place of the
dataset's own. Only the runs of the documents that they choose go into the selection.
"""

from collections import Counter
from typing import Any

import numpy as np

from tokenloom.arrays import Int64s, distinct, groups, numbers_in_blocks, offsets_of, ranges
from tokenloom.corpus.document_set import DocumentSet, shared_documents
from tokenloom.corpus.edits import IN_SEAMS, UNTRAINED, Edits, EditsWriter, GrowingArray
from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError
from tokenloom.order.runs import Runs
from tokenloom.scanning.stored_tokens import batches_of
from tokenloom.selecting.asked import Asked
from tokenloom.selecting.edited_parts import EditedParts
from tokenloom.selecting.span_sources import SpanSource
from tokenloom.settings.tokens import TokenizerLike
from tokenloom.tokenization.base import AuditMismatch, Tokenizer
from tokenloom.tokenization.splicing import Splicer
from tokenloom.tree.node import Node
from tokenloom.tree.recorded_tokenizers import fitting_tokenizer
from tokenloom.tree.table import BLOCK_DOCUMENTS


class Editor:
    """Edits all documents when it is made. In `asked`, those `without` come last. `joins`: documents will be grouped.

    Attributes:
        edited: all documents of the dataset as they are after the edits. Those with nothing left are empty.
    """

    def __init__(self, node: Node, asked: list[Asked], given: TokenizerLike | None, joins: bool, scratch: str) -> None:
        self._node, self._asked, self._joins, self._scratch = node, asked, joins, scratch
        for each in asked:
            each.check_reaches(node)
        self._tokenizer: Tokenizer | None = None
        self._spans: list[SpanSource] = []
        for number, each in enumerate(each for each in asked if each.option != "without"):
            if self._tokenizer is None:
                self._tokenizer = node.tokenizer if given is None else fitting_tokenizer(given, node.shards)
            self._spans.append(SpanSource(each, node, self._tokenizer, f"{scratch}/spans-{number}"))
        self._counts: list[Counter[str]] = []  # for each edit, its "changes" and the "documents" that they are in
        self._edits: Edits | None = None
        self._sources = [source.stream for source in node.sources()]
        if asked:
            try:
                self._edit_all("edited", fast_path=True)
            except AuditMismatch:
                self._edit_all("edited-again", fast_path=False)
        self.edited = Stream.join(self._sources)
        self._first_documents = offsets_of([each.num_documents for each in self._sources])
        self._first_tokens = offsets_of([each.num_tokens for each in self._sources])
        self._chosen, self._masked_tokens = self._writer("chosen"), 0

    def choose(self, documents: Int64s, lengths: Int64s) -> None:
        """Be told of the selection's documents, in their order. `lengths` are as `Listed` has them."""
        for source, at in groups(self._first_documents.searchsorted(documents, "right") - 1):
            stream, numbers = self._sources[source], documents[at] - self._first_documents[source]
            runs, kinds, seams = stream.runs_of(numbers), np.zeros_like(numbers), numbers[:0]
            _check_can_be_joined(stream, numbers[runs.length != lengths[at]])
            if self._edits:
                runs, kinds = self._edits.resolved(runs._replace(start=runs.start + self._first_tokens[source]))
                in_seams = kinds & IN_SEAMS > 0
                seams = self._edits.seams.tokens.take(ranges(runs.start[in_seams], runs.length[in_seams]))
            self._chosen.add_runs(runs.start, runs.length, kinds, seams)
            self._masked_tokens += int(runs.length[kinds & UNTRAINED > 0].sum())
            if self._joins or self._node.stream.has_parts:
                parts = stream.parts_of(numbers)
                self._chosen.add_parts(parts.length, stream.addresses(parts.place, parts.number))

    def finish(self) -> Edits | None:
        """None if the chosen documents are just the dataset's own."""
        if not self._joins and not any(each["changes"] for each in self._counts):
            return None
        return self._chosen.finish(self._joins or self._changes_text)

    def notes(self) -> dict[str, Any]:
        edits = [
            {"edit": each.flag, "of": "parts" if each.option == "without" else "spans"}
            | {name: counts[name] for name in ("changes", "documents")}
            for each, counts in zip(self._asked, self._counts, strict=True)
        ]
        has_masks = any(each.option == "mask" for each in self._asked)
        return {"edits": edits or None, "masked_tokens": self._masked_tokens if has_masks else None}

    @property
    def _changes_text(self) -> bool:
        return any(
            each.option != "mask" and counts["changes"] for each, counts in zip(self._asked, self._counts, strict=True)
        )

    def _writer(self, name: str) -> EditsWriter:
        """Seams get the type of the shards if it holds every id, since rows are copied most quickly from one type."""
        dtype = self._node.stream.dtype
        highest = self._tokenizer.vocab_size - 1 if self._tokenizer else 0
        holds_all = dtype.kind in "iu" and highest <= np.iinfo(dtype).max
        return EditsWriter(f"{self._scratch}/{name}", dtype if holds_all else np.dtype(np.int32))

    def _edit_all(self, name: str, fast_path: bool) -> None:
        self._counts = [Counter() for _ in self._asked]
        texts = [each.text for each in self._asked]
        splicer = None if self._tokenizer is None else Splicer(self._tokenizer, texts, fast_path)
        writer, lists = self._writer(name), []
        for number, stream in enumerate(self._sources):
            listed, bounds = (GrowingArray(f"{self._scratch}/{name}-{number}-{each}") for each in ("list", "bounds"))
            bounds.append(ends := np.zeros(1, np.int64))
            removed = [shared_documents(stream, each.found.stream) for each in self._asked[len(self._spans) :]]
            for documents in numbers_in_blocks(stream.num_documents, BLOCK_DOCUMENTS):
                listed.append(documents)
                bounds.append(ends := ends[-1] + np.cumsum(self._edit(stream, documents, removed, splicer, writer)))
            lists.append((listed.opened(), bounds.opened()))
        self._edits, before = writer.finish(self._changes_text), 0
        for number, stream in enumerate(self._sources):
            self._sources[number] = stream.listed(*lists[number], stream.fingerprint, self._edits, before)
            before += self._sources[number].num_tokens

    def _edit(
        self,
        stream: Stream,
        documents: Int64s,
        removed: list[DocumentSet],
        splicer: Splicer | None,
        writer: EditsWriter,
    ) -> Int64s:
        """Write the runs of these documents after the edits, and return their new lengths."""
        parts = stream.parts_of(documents)
        for theirs, counts in zip(removed, self._counts[len(self._spans) :], strict=True):
            is_removed = theirs.holds(parts.place, parts.number)
            counts.update(changes=int(is_removed.sum()), documents=len(distinct(parts.owner[is_removed])))
            parts = parts.pick(~is_removed)
        starts, lengths = stream.offsets(documents)[parts.owner] + parts.begin, parts.length.copy()
        has_spans = np.zeros(len(starts), np.bool_)
        for source in self._spans:
            has_spans[source.rows_for(stream, parts)[0]] = True
        for batch in batches_of(np.where(has_spans, lengths, 0)):
            places = np.arange(batch.start, batch.stop)
            edited, whole = places[has_spans[batch]], places[~has_spans[batch]]
            runs, kinds, seams = Runs(whole, whole, starts[whole], lengths[whole]), np.zeros_like(whole), whole[:0]
            if splicer and len(edited):
                some = EditedParts(stream, documents, parts.pick(edited), starts[edited], splicer)
                new, new_kinds, seams = some.edited(self._spans, self._counts)
                runs, kinds = Runs.join([runs, new._replace(row=edited[new.row])]), np.append(kinds, new_kinds)
                lengths[edited] = np.bincount(new.row, new.length, len(edited))
            order = np.argsort(runs.row, kind="stable")
            writer.add_runs(runs.start[order], runs.length[order], kinds[order], seams)
        if self._node.stream.has_parts:
            writer.add_parts(lengths, stream.addresses(parts.place, parts.number))
        return np.bincount(parts.owner, lengths, len(documents)).astype(np.int64)


def _check_can_be_joined(stream: Stream, documents: Int64s) -> None:
    for place in distinct(stream.locate(documents)[0]).tolist():
        if (shard := stream.shards[place]).has_rejected_answers or shard.holds_prompts:
            kind = "prompts" if shard.holds_prompts else "preference pairs"
            raise TokenloomError(
                f"`group_by`: {shard.path} holds {kind}, which cannot be joined. Give those a null key."
            )
