"""A stream is documents from shards, back to back.

A stream is made of segments, and a segment is a range of the documents of a holder: a shard, or a selection's list,
which in turn points into another stream. So slicing and joining work alike for both, and copy nothing.

All that wants tokens asks `in_shards` for runs: stretches of one shard's tokens. Nothing beyond that method and its
short cut for one document, `_runs_of`, assumes that a document is a single run: an edited one is several.

All that wants to know where a document came from asks `locate`, which names one stored document, or `parts_of`, which
names all that were joined into it.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from tokenloom import storage
from tokenloom.arrays import Array, Bools, Int64s, digest, distinct, groups, numbers_in_blocks, offsets_of, true_spans
from tokenloom.corpus.document_list import ArrayInMemory, DocumentList, ListFingerprint
from tokenloom.corpus.edits import IN_SEAMS, UNTRAINED, Edits, untrained
from tokenloom.corpus.read_runs import read_runs
from tokenloom.documents import NO_SPANS, Documents
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.order.runs import Runs
from tokenloom.shards.base import MASKED, Shard
from tokenloom.storage import overlapped
from tokenloom.storage.random_access import StoredArray

Holder: TypeAlias = "Shard | DocumentList[Stream]"

_BLOCK_DOCUMENTS = 1 << 16  # a pass over all documents takes this many at a time
_DOCUMENTS_PER_LOOK_UP = 8  # to read the bounds of so many in a row costs as much as to look up those of one


class Segment(NamedTuple):
    """Consecutive documents of one shard, or of one selection's list."""

    holder: Holder
    first_document: int
    end_document: int
    first_token: int
    end_token: int
    label: str = ""  # the name of the innermost named dataset round it

    @property
    def shard(self) -> Shard:
        """For the segments that `Stream.stretches` gives, whose holder is never a list."""
        assert isinstance(self.holder, Shard)
        return self.holder


class Parts(NamedTuple):
    """The stored documents that some documents were made from, in order. Unless it is joined, each has one."""

    owner: Int64s  # the document's place among those that were asked for
    begin: Int64s  # the part is `length` tokens of the document from here on
    length: Int64s
    place: Int64s  # these two are as `Stream.locate` gives them
    number: Int64s

    def pick(self, places: Array) -> "Parts":
        return Parts(*(field[places] for field in self))


class Stream(PicklesLightly):
    """Its documents and its tokens each count from 0."""

    def __init__(self, segments: list[Segment]) -> None:
        self.segments = segments

    @classmethod
    def of(cls, shard: Shard) -> "Stream":
        return cls([Segment(shard, 0, shard.num_documents, 0, shard.num_tokens)])

    @classmethod
    def join(cls, streams: Iterable["Stream"]) -> "Stream":
        return cls([segment for stream in streams for segment in stream.segments])

    def select(
        self, indices: npt.ArrayLike, lengths: Int64s | None = None, edits: Edits | None = None, first_token: int = 0
    ) -> "Stream":
        """These documents, in this order and as often as they are listed. The list is kept in memory.

        With `edits`, their tokens are those from its `first_token` on, and they have these `lengths`.
        """
        documents = np.array(indices, np.int64)
        fingerprint = ListFingerprint(self.fingerprint)
        fingerprint.add(documents)
        bounds = offsets_of(self.lengths_of(documents) if lengths is None else lengths)
        return self.listed(ArrayInMemory(documents), ArrayInMemory(bounds), fingerprint.value, edits, first_token)

    def listed(
        self,
        documents: StoredArray | ArrayInMemory,
        token_bounds: StoredArray | ArrayInMemory,
        fingerprint: str,
        edits: Edits | None = None,
        first_token: int = 0,
    ) -> "Stream":
        """A selection from its arrays: numbers of this stream's documents, and their running token counts from 0."""
        holder = DocumentList(self, documents, token_bounds, fingerprint, edits, first_token)
        num_tokens = int(holder.offsets(np.array([documents.count]))[0])
        return Stream([Segment(holder, 0, documents.count, 0, num_tokens, min(self._labels, default=""))])

    def named(self, label: str, replace: bool = False) -> "Stream":
        """Segments keep the labels that tell them apart. With `replace`, one that they all share gives way."""
        replace = replace and len(self._labels) == 1
        return Stream([each if each.label and not replace else each._replace(label=label) for each in self.segments])

    def slice(self, first: int, end: int) -> "Stream":
        """Documents `[first, end)`."""
        low = max(int(self.document_bounds.searchsorted(first)) - 1, 0)
        high = int(self.document_bounds.searchsorted(end, "right"))
        segments = []
        for segment, before in zip(self.segments[low:high], self.document_bounds[low:high].tolist(), strict=False):
            shift = segment.first_document - before
            documents = max(first + shift, segment.first_document), min(end + shift, segment.end_document)
            if documents == segment[1:3]:
                segments.append(segment)
            elif documents[0] < documents[1]:
                tokens = segment.holder.offsets(np.array(documents)).tolist()
                segments.append(Segment(segment.holder, *documents, tokens[0], tokens[1], segment.label))
        return Stream(segments)

    @lazy
    def token_bounds(self) -> Int64s:
        """Where each segment starts, and the last ends."""
        return offsets_of([each.end_token - each.first_token for each in self.segments])

    @lazy
    def document_bounds(self) -> Int64s:
        return offsets_of([each.end_document - each.first_document for each in self.segments])

    @property
    def num_tokens(self) -> int:
        return int(self.token_bounds[-1])

    @property
    def num_documents(self) -> int:
        return int(self.document_bounds[-1])

    @lazy
    def shards(self) -> list[Shard]:
        """The shards that its documents come from, each once and in order. A selection has all of its parent's."""
        holders = dict.fromkeys(self._holders)
        each = ([holder] if isinstance(holder, Shard) else holder.parent.shards for holder in holders)
        return list(dict.fromkeys(itertools.chain.from_iterable(each)))

    @lazy
    def run_shards(self) -> list[Shard]:
        """All that its runs may lie in: its `shards`, in their places, and then the seams and the masked tokens."""
        return list(dict.fromkeys(itertools.chain(self.shards, *map(_run_shards_of, self._lists))))

    @lazy
    def edits(self) -> list[Edits]:
        """The edits of every selection that its documents come through."""
        found = (edits for each in self._lists for edits in [each.edits, *each.parent.edits])
        return list(dict.fromkeys(filter(None, found)))

    @property
    def is_edited(self) -> bool:
        """Whether any document may differ from what a shard holds."""
        return bool(self.edits)

    @property
    def has_parts(self) -> bool:
        """Whether any of its documents may be several that were joined."""
        return any(each.has_parts for each in self.edits)

    @property
    def has_loss_mask(self) -> bool:
        """Whether any token may take no loss, by a shard's own mask or by an edit's."""
        return any(shard.has_loss_mask for shard in self.run_shards)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type for the ids of all its runs. It is a float if they mix uint64 and a signed type."""
        return np.result_type(np.uint8, *{shard.tokens.dtype for shard in self.run_shards})

    @lazy
    def is_remote(self) -> bool:
        return any(storage.is_url(shard.path) for shard in self.run_shards)

    @lazy
    def fingerprint(self) -> str:
        def of(segment: Segment) -> list[object]:
            return [segment.holder.fingerprint, segment.first_document, segment.end_document]

        return digest(overlapped(of, self.segments, self.is_remote))

    @lazy
    def content_key(self) -> object:
        """Equal for streams of the same documents of the same data, in the same order."""

        def of(holder: Holder) -> object:
            if isinstance(holder, Shard):
                return holder.content_key
            return holder.fingerprint, holder.parent.content_key, holder.edits and holder.edits.checksum

        overlapped(lambda shard: shard.content_key, self.shards, self.is_remote)  # each remembers its own
        return tuple(
            (of(each.holder), each.first_document, each.end_document, each.end_token) for each in self.segments
        )

    def locate(self, documents: Int64s) -> tuple[Int64s, Int64s]:
        """For each document, its shard's place in `shards`, and its number there. Of a joined one, its first part's."""
        segments = self._segments_of(documents)
        places, numbers = self.shard_places[segments], documents + self._document_shifts[segments]
        listed = np.flatnonzero(places < 0)
        for segment, at in groups(segments[listed]):
            holder, chosen = self.segments[segment].holder, listed[at]
            assert isinstance(holder, DocumentList)
            in_parent, numbers[chosen] = holder.parent.locate(holder.in_parent(numbers[chosen]))
            places[chosen] = self._places_of_lists[holder][in_parent]
        return places, numbers

    def parts_of(self, documents: Int64s) -> Parts:
        """Like `locate`, with every part of a joined document."""
        segments, found = self._segments_of(documents), []
        is_whole = np.ones(len(documents), np.bool_)
        for segment, at in groups(segments) if self.has_parts else []:
            holder = self._holders[segment]
            if isinstance(holder, DocumentList) and (
                parts := _parts_in(holder, documents[at] + self._document_shifts[segment])
            ):
                found.append(parts._replace(owner=at[parts.owner], place=self._places_of_lists[holder][parts.place]))
                is_whole[at] = False
        whole = np.flatnonzero(is_whole)
        found.append(
            Parts(whole, np.zeros_like(whole), self.lengths_of(documents[whole]), *self.locate(documents[whole]))
        )
        parts = Parts(*map(np.concatenate, zip(*found, strict=True)))
        return parts.pick(np.lexsort((parts.begin, parts.owner))) if len(found) > 1 else parts

    def by_part(self, runs: Runs, documents: Int64s) -> tuple[Runs, Int64s, Parts]:
        """Runs that each lie within one of these documents, cut where its parts meet; and their documents and parts."""
        documents = distinct(documents)
        parts = self.parts_of(documents)
        runs, at = runs.cut_at(self.offsets(documents)[parts.owner] + parts.begin)
        return runs, documents[parts.owner[at]], parts.pick(at)

    def addresses(self, places: Int64s, numbers: Int64s) -> Int64s:
        """One number for each stored document: it counts through those of all `shards`."""
        return self._first_addresses[places] + numbers

    def at_addresses(self, addresses: Int64s) -> tuple[Int64s, Int64s]:
        places = self._first_addresses[:-1].searchsorted(addresses, "right") - 1
        return places, addresses - self._first_addresses[places]

    def in_shards(self, runs: Runs, documents: Int64s | None = None) -> tuple[Runs, Int64s]:
        """Runs of this stream's tokens as runs of shards' tokens, in any order, each with its place in `run_shards`.

        A caller who knows that each run lies within one document spares a search by naming those `documents`.
        """
        runs, segments = runs.cut_at(self.token_bounds) if documents is None else (runs, self._segments_of(documents))
        runs, places = runs._replace(start=runs.start + self.token_shifts[segments]), self.shard_places[segments]
        plain, listed = np.flatnonzero(places >= 0), np.flatnonzero(places < 0)
        if not len(listed):
            return runs, places

        def through_list(group: tuple[int, Int64s]) -> tuple[Runs, Int64s]:
            holder, chosen = self.segments[group[0]].holder, listed[group[1]]
            assert isinstance(holder, DocumentList)
            if holder.edits:
                found, in_holder = _through_edits(holder, runs.pick(chosen))
            else:
                in_list = None if documents is None else documents[chosen] + self._document_shifts[group[0]]
                found, in_holder = holder.parent.in_shards(*holder.runs_in_parent(runs.pick(chosen), in_list))
            return found, self._places_of_lists[holder][in_holder]

        parts = [(runs.pick(plain), places[plain]), *overlapped(through_list, groups(segments[listed]), self.is_remote)]
        return Runs.join([found for found, _ in parts]), np.concatenate([places for _, places in parts])

    def find(self, document: int) -> tuple[Shard, int]:
        """The shard that holds a document, and its number there."""
        places, numbers = self.locate(np.array([document]))
        return self.shards[places[0]], int(numbers[0])

    def tokens_of(self, document: int) -> Int64s:
        """The ids of one document. For one at a time, this is far quicker than `take`."""
        runs = self._runs_of(document)
        return np.concatenate([shard.tokens.slice(begin, end) for shard, begin, end in runs]).astype(np.int64)

    def loss_mask_of(self, document: int) -> Bools:
        return np.concatenate([shard.loss_mask(begin, end) for shard, begin, end in self._runs_of(document)])

    def spans_of(self, document: int) -> dict[str, Int64s]:
        """By name, its `[begin, end)` pairs. A loss mask counts as spans, however it is stored."""
        shard, number = self.find(document)
        spans = {name: shard.spans(name, number) for name in shard.span_names}
        if self.is_edited or (shard.has_loss_mask and MASKED not in spans):
            masked = true_spans(~self.loss_mask_of(document))
            spans |= {MASKED: masked} if shard.has_loss_mask or len(masked) else {}
        return spans

    def _runs_of(self, document: int) -> list[tuple[Shard, int, int]]:
        """What `in_shards` gives for one whole document, in order: each run's shard, and its tokens there."""
        if self.is_edited:
            documents = np.array([document])
            runs, places = self.in_shards(self.runs_of(documents), documents)
            found = np.stack([places, runs.start, runs.start + runs.length], 1)[np.argsort(runs.column)]
            return [(self.run_shards[place], begin, end) for place, begin, end in found.tolist()]
        shard, number = self.find(document)
        begin, end = shard.offset_range(number, number + 1).tolist()
        return [(shard, begin, end)]

    def runs_of(self, documents: Int64s) -> Runs:
        """Each document as one run of the stream's tokens, in a row of its own."""
        return _one_per_row(*self.offsets(np.stack([documents, documents + 1])))

    def labels_of(self, documents: Int64s) -> list[str]:
        """For each document, the name of the innermost named dataset round it, or ""."""
        segments, labels = self._segments_of(documents), []
        for segment, number in zip(segments.tolist(), documents + self._document_shifts[segments], strict=True):
            holder, label = self.segments[segment].holder, self.segments[segment].label
            if isinstance(holder, DocumentList) and len(holder.parent._labels) > 1:
                label = holder.parent.labels_of(holder.in_parent(np.array([number])))[0] or label
            labels.append(label)
        return labels

    def labels_of_parts(self, documents: Int64s, places: Int64s) -> list[str]:
        """`labels_of` for parts of these documents, which come from the shards at these `places`.

        A later part records only its shard. If that is under several names, the part has that of its document.
        """
        labels = self.labels_of(documents)
        if not self.has_parts:
            return labels
        known = (self._labels_by_shard[self.shards[place]] for place in places.tolist())
        return [min(names) if len(names) == 1 else own for own, names in zip(labels, known, strict=True)]

    def offsets(self, documents: Int64s) -> Int64s:
        """The first token of each document; `num_documents` stands for the end."""
        if not self.segments:
            return np.zeros_like(documents)
        segments = self._segments_of(documents)
        numbers = documents + self._document_shifts[segments]
        offsets = self._ask(segments, numbers, lambda holder, at: holder.offsets(at))
        return offsets - self.token_shifts[segments]

    def offset_range(self, first: int, end: int) -> Int64s:
        """The bounds of documents `[first, end)`, of which there must be one. Far quicker than their `offsets`."""
        low, high = self._segments_of(np.array([first, end - 1])).tolist()
        bounds = []
        for number, segment in enumerate(self.segments[low : high + 1], low):
            shift = int(self._document_shifts[number])
            theirs = max(first + shift, segment.first_document), min(end + shift, segment.end_document)
            bounds.append(segment.holder.offset_range(*theirs)[number > low :] - self.token_shifts[number])
        return np.concatenate(bounds)

    def document_at(self, positions: Int64s) -> Int64s:
        """The document that holds each token."""
        segments = self.token_bounds.searchsorted(positions, "right") - 1
        in_holders = positions + self.token_shifts[segments]
        found = self._ask(segments, in_holders, lambda holder, at: holder.document_at(at))
        return found - self._document_shifts[segments]

    def lengths_of(self, documents: Int64s) -> Int64s:
        lengths = np.empty(len(documents), np.int64)
        for first in range(0, len(documents), _BLOCK_DOCUMENTS):
            block = documents[first : first + _BLOCK_DOCUMENTS]
            low, high = int(block.min()), int(block.max()) + 1
            if high - low <= _DOCUMENTS_PER_LOOK_UP * len(block):
                found = np.diff(self.offset_range(low, high))[block - low]
            else:
                found = np.diff(self.offsets(np.stack([block, block + 1])), axis=0)[0]
            lengths[first : first + _BLOCK_DOCUMENTS] = found
        return lengths

    def document_lengths(self) -> Int64s:
        """One pass over every index."""
        return self.compact_lengths().astype(np.int64)

    def compact_lengths(self) -> Array:
        """`document_lengths` in the narrowest unsigned type that holds them, and little more memory on the way."""

        def lengths(block: tuple[Holder, int, int]) -> Array:
            holder, first, end = block
            wide = np.diff(holder.offset_range(first, end))
            return wide.astype(np.min_scalar_type(wide.max()))

        blocks = (
            (each.holder, first, min(first + _BLOCK_DOCUMENTS, each.end_document))
            for each in self.segments
            for first in range(each.first_document, each.end_document, _BLOCK_DOCUMENTS)
        )
        return np.concatenate([np.zeros(0, np.uint8), *overlapped(lengths, blocks, self.is_remote)])

    def read(self, first: int, end: int) -> Documents:
        """Documents `[first, end)`, with their masks and spans. There must be at least one."""
        documents = np.arange(first, end)
        return replace(self.take(documents, masks=True), spans=self._named_spans(documents))

    def whole(self, documents: Int64s) -> Documents:
        """Like `take`, with the masks and spans that tell prompts from answers. An edit's mask makes no prompt."""
        has_prompt = np.array([shard.has_loss_mask for shard in self.shards])[self.locate(documents)[0]]
        found = self.take(documents, masks=bool(has_prompt.any()))
        if found.loss_mask is not None and self.is_edited:
            found.loss_mask = found.loss_mask | np.repeat(~has_prompt, found.lengths)
        return replace(found, spans=self._named_spans(documents))

    def take(self, documents: Int64s, masks: bool = False) -> Documents:
        """The tokens of these documents, in this order. There must be at least one."""
        begins, ends = self.offsets(np.stack([documents, documents + 1]))
        return self.take_parts(documents, begins, ends, masks)

    def take_parts(self, documents: Int64s | None, begins: Int64s, ends: Int64s, masks: bool = False) -> Documents:
        """Like `take`, but of each document only tokens `[begin, end)`, which are counted in the stream.

        With no `documents`, a part may run over several, and none may be empty.
        """
        wanted = _one_per_row(begins, ends)
        found = read_runs(self.run_shards, *self.in_shards(wanted, documents), is_remote=self.is_remote, masks=masks)
        return replace(found, offsets=offsets_of(wanted.length))

    def _named_spans(self, documents: Int64s) -> dict[str, list[Int64s]]:
        """The documents' stored spans by name, such as the chosen answers. Loss masks are left out."""
        spans: dict[str, list[Int64s]] = {}
        places, numbers = self.locate(documents)
        for place, at in groups(places):
            shard = self.shards[place]
            for name in (name for name in shard.span_names if name != MASKED):
                of_each = spans.setdefault(name, [NO_SPANS] * len(documents))
                for index in at.tolist():
                    of_each[index] = shard.spans(name, int(numbers[index]))
        return spans

    def stretches(self) -> Iterator[Segment]:
        """The same documents as segments of shards alone. For a selection this walks its list, less its edits."""
        for segment in self.segments:
            if isinstance(segment.holder, Shard):
                yield segment
                continue
            listed = Stream([segment])
            for places, numbers in map(listed.locate, numbers_in_blocks(listed.num_documents, _BLOCK_DOCUMENTS)):
                breaks = np.flatnonzero((np.diff(places) != 0) | (np.diff(numbers) != 1)) + 1
                for low, high in itertools.pairwise([0, *breaks.tolist(), len(numbers)]):
                    shard, first, end = listed.shards[places[low]], int(numbers[low]), int(numbers[high - 1]) + 1
                    first_token, end_token = shard.offsets(np.array([first, end])).tolist()
                    yield Segment(shard, first, end, first_token, end_token, segment.label)

    @lazy
    def shard_places(self) -> Int64s:
        """For each segment, its shard's place in `shards`; -1 for a segment of a list."""
        return np.array([self._place_of[each] if isinstance(each, Shard) else -1 for each in self._holders], np.int64)

    @lazy
    def token_shifts(self) -> Int64s:
        """For each segment, what turns the place of a token in the stream into its place in the holder."""
        return np.array([each.first_token for each in self.segments], np.int64) - self.token_bounds[:-1]

    @lazy
    def _document_shifts(self) -> Int64s:
        return np.array([each.first_document for each in self.segments], np.int64) - self.document_bounds[:-1]

    @lazy
    def _holders(self) -> list[Holder]:
        return [segment.holder for segment in self.segments]

    @lazy
    def _place_of(self) -> dict[Shard, int]:
        return {shard: place for place, shard in enumerate(self.run_shards)}

    @lazy
    def _lists(self) -> "list[DocumentList[Stream]]":
        return [holder for holder in dict.fromkeys(self._holders) if isinstance(holder, DocumentList)]

    @lazy
    def _places_of_lists(self) -> "dict[DocumentList[Stream], Int64s]":
        """For each list, the place in our `run_shards` of each of its own."""
        return {each: np.array([self._place_of[one] for one in _run_shards_of(each)], np.int64) for each in self._lists}

    @lazy
    def _first_addresses(self) -> Int64s:
        return offsets_of([shard.num_documents for shard in self.shards])

    @lazy
    def _labels(self) -> set[str]:
        """All labels that `labels_of` can give."""
        labels = set()
        for segment in self.segments:
            inner = segment.holder.parent._labels if isinstance(segment.holder, DocumentList) else set()
            labels |= inner if len(inner) > 1 else {segment.label}
        return labels

    @lazy
    def _labels_by_shard(self) -> dict[Shard, set[str]]:
        """The labels that `labels_of` can give for the documents of each shard."""
        labels: dict[Shard, set[str]] = {shard: set() for shard in self.shards}
        for holder, label in {(segment.holder, segment.label) for segment in self.segments}:
            if isinstance(holder, Shard):
                labels[holder].add(label)
                continue
            for shard, inner in holder.parent._labels_by_shard.items():
                labels[shard] |= {each or label for each in inner} if len(holder.parent._labels) > 1 else {label}
        return labels

    def _segments_of(self, documents: Int64s) -> Int64s:
        return self.document_bounds[:-1].searchsorted(documents, "right") - 1

    def _ask(self, segments: Int64s, numbers: Int64s, ask: Callable[[Holder, Int64s], Int64s]) -> Int64s:
        """Put each number to the holder of its segment, with one call for each segment."""
        questions, answers = numbers.ravel(), np.empty(numbers.size, np.int64)
        narrow = segments.astype(np.min_scalar_type(len(self.segments)))  # narrow keys get a radix sort

        def answer(group: tuple[int, Int64s]) -> None:
            answers[group[1]] = ask(self._holders[group[0]], questions[group[1]])

        overlapped(answer, groups(np.broadcast_to(narrow, numbers.shape).ravel()), self.is_remote)
        return answers.reshape(numbers.shape)


def _one_per_row(begins: Int64s, ends: Int64s) -> Runs:
    return Runs(np.arange(len(begins)), np.zeros_like(begins), begins, ends - begins)


def _run_shards_of(holder: DocumentList[Stream]) -> list[Shard]:
    """A list's `run_shards`: its parent's, its seams, and if it masks anything, all of those again without loss."""
    if holder.edits is None:
        return holder.parent.run_shards
    shards = [*holder.parent.run_shards, holder.edits.seams]
    return [*shards, *map(untrained, shards)] if holder.edits.has_masks else shards


def _through_edits(holder: DocumentList[Stream], runs: Runs) -> tuple[Runs, Int64s]:
    """`in_shards` for an edited list, with places in `_run_shards_of` it."""
    runs, kinds = holder.edited_runs(runs)
    seams, found, places = len(holder.parent.run_shards), [], [kinds[:0]]
    for kind, at in groups(kinds.astype(np.uint8)):
        some = runs.pick(at)
        some, theirs = (some, np.full(len(at), seams)) if kind & IN_SEAMS else holder.parent.in_shards(some)
        found.append(some)
        places.append(theirs + (seams + 1) * (kind & UNTRAINED))
    return Runs.join(found), np.concatenate(places)


def _parts_in(holder: DocumentList[Stream], documents: Int64s) -> Parts | None:
    """`parts_of` for a list. None if none of its documents is joined."""
    if holder.edits is None or not holder.edits.has_parts:
        return holder.parent.parts_of(holder.in_parent(documents)) if holder.parent.has_parts else None
    begins, ends = holder.offsets(np.stack([documents, documents + 1])) + holder.first_token
    parts, addresses = holder.edits.parts.cut(_one_per_row(begins, ends))
    return Parts(parts.row, parts.column, parts.length, *holder.parent.at_addresses(addresses))
