"""gigatoken, behind our own interface. Nothing else imports it, and its file readers are never used.

A block goes in as one text, with a separator token wherever a marker will stand, so the markers are written in place.
Its other batch calls go through `awkward`, which costs as much to import as 50 MB take to encode.
"""

import os
import queue
import threading
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenloom.arrays import Array, Bools, Int64s, offsets_of, text_buffers
from tokenloom.arrow_buffers import as_arrow, holds, strings_of, strings_over
from tokenloom.documents import Documents
from tokenloom.tokenization.base import Frame
from tokenloom.tokenization.fast_path import SEPARATOR, Unsupported, digits
from tokenloom.tokenization.fast_path.pipelines import FastPlan

# Its word cache has no bound, so it is rebuilt when the process has grown this much per thread.
_GROWTH_BYTES = 192 << 20
_CHECK_EVERY_BYTES = 8 << 20
# Building an instance stops every thread, as it holds the GIL, for as long as this much text takes to encode. With n
# instances, one more saves 1 / (n * (n + 1)) of the work's time. It is built once that would have paid for it.
_BYTES_PER_BUILD = 20 << 20


def _resident_bytes(text_bytes: int) -> int:
    try:
        with open("/proc/self/statm") as status:
            return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    except OSError:
        return text_bytes  # where memory cannot be read, take the text seen as its measure


class _Instance:
    def __init__(self, definition: str) -> None:
        self._definition = definition
        self.renew()

    def renew(self) -> None:
        import gigatoken  # it may be missing

        self._source = gigatoken.BytesSource
        self._tokenizer: Any = None  # freed first, so that its memory is not taken for the new one's
        self._tokenizer = gigatoken.Tokenizer.from_json(self._definition)
        self._text_bytes = self._checked_at = 0
        self._resident_at_start = _resident_bytes(0)

    def encode(self, text: bytes) -> Array:
        self._text_bytes += len(text)
        row, lengths = self._tokenizer.encode_batch_padded(self._source(text), 0, parallel=False)
        return np.ravel(row)[: lengths.sum()]

    def has_outgrown(self, limit: int) -> bool:
        if self._text_bytes - self._checked_at < _CHECK_EVERY_BYTES:
            return False
        self._checked_at = self._text_bytes
        return _resident_bytes(self._text_bytes) - self._resident_at_start > limit


class FastEncoder:
    """Each call borrows an instance of its own, so threads scale and no thread pool can hang after a fork."""

    def __init__(self, plan: FastPlan, frame: Frame) -> None:
        self._plan, self._frame = plan, frame
        # The ids of a respelled model have to be moved in any case, so its markers are put in afterwards.
        self._in_place = frame.size > 0 and not plan.respelled
        before, after = (len(frame.before), len(frame.after)) if self._in_place else (0, 1)
        self._separators = strings_of([SEPARATOR * before, SEPARATOR * after, ""])
        self._separators_before, self._separators_per_text = before, before + after
        self._idle: queue.LifoQueue[_Instance] = queue.LifoQueue()
        self._idle.put(_Instance(plan.definition))
        self._count, self._text_bytes = 1, 0
        self._lock = threading.Lock()
        self._dtype = np.min_scalar_type(plan.separator_id)
        known: dict[int, list[int]] = dict(plan.respelled.expansions if plan.respelled else [])
        known[plan.separator_id] = []
        ours = range(plan.vocab_size, plan.separator_id + 1)
        self._is_unknown = np.array([number not in known for number in ours])
        expansions = [np.array(known.get(number, []), self._dtype).tobytes() for number in ours]
        self._expansions = strings_of(expansions).view("large_binary")

    def encode(self, texts: Any) -> tuple[Documents, Int64s]:
        """Also returns which documents got a stand-in id with no expansion. No text may hold the separator."""
        return self.encode_pieces(texts, np.zeros(len(texts), np.bool_))

    def encode_pieces(self, texts: Any, follows_token: Bools) -> tuple[Documents, Int64s]:
        """The same, where some of the texts stand after an added token."""
        plan = self._plan
        ids = self._encode_text(self._joined(texts, follows_token)).astype(self._dtype, copy=False)
        if plan.respelled:
            plan.respelled.rejoin_spaces(ids)
        ours = np.flatnonzero(ids >= plan.vocab_size)
        kinds = ids[ours] - plan.vocab_size
        is_separator = kinds == plan.separator_id - plan.vocab_size
        if np.count_nonzero(is_separator) != len(texts) * self._separators_per_text:
            raise Unsupported("gigatoken lost track of where documents end")
        separators_passed = np.cumsum(is_separator)[self._is_unknown[kinds]]
        with_stand_ins = (separators_passed - self._separators_before) // self._separators_per_text
        if self._in_place:
            return self._with_markers(ids, ours[is_separator].reshape(-1, self._frame.size)), with_stand_ins
        return self._frame.around(self._without_ours(ids, ours, kinds, is_separator)), with_stand_ins

    def _with_markers(self, ids: Array, slots: Int64s) -> Documents:
        """`slots` has a row for each document: where its separators stand."""
        frame = self._frame
        ids[slots] = frame.before + frame.after
        offsets = np.append(0, slots[:, -1] + 1) if frame.after else np.append(slots[:, 0], len(ids))
        documents = Documents(ids.astype(frame.dtype or ids.dtype, copy=False), offsets)
        is_filled = documents.lengths > frame.size
        if is_filled.all():
            return documents
        filled = documents.take(np.flatnonzero(is_filled))
        return Documents(filled.tokens, offsets_of(np.where(is_filled, documents.lengths, 0)))

    def _without_ours(self, ids: Array, ours: Int64s, kinds: Array, is_separator: Bools) -> Documents:
        """As strings of bytes, the stretches between our ids are moved with one copy each."""
        stretches = strings_over(ids, np.append(0, ours + 1) * ids.itemsize).view("large_binary")
        stretches = pc.binary_replace_slice(stretches, -ids.itemsize, 1 << 62, b"")
        if self._plan.respelled:
            expansions = self._expansions.take(as_arrow(kinds))
            stretches = pc.binary_join_element_wise(stretches, expansions, self._expansions[-1])
        data, offsets = text_buffers(stretches)
        return Documents(data.view(ids.dtype), offsets[np.append(True, is_separator)] // ids.itemsize)

    def _joined(self, texts: Any, follows_token: Bools) -> bytes:
        before, after, nothing = self._separators
        if self._plan.needs_space:
            spaced = holds(texts, self._plan.needs_space) & ~(follows_token & self._plan.only_first_needs_space)
            before = strings_over(b" " * len(texts), offsets_of(spaced))
        joined = text_buffers(pc.binary_join_element_wise(before, texts, after, nothing))[0]
        if self._plan.marks_digits:
            digits.mark(joined)
        data: bytes = pa.BufferReader(joined).read()  # gigatoken takes only bytes, and this copy releases the GIL
        for old, new in self._plan.replaced.items():
            data = data.replace(old.encode(), new.encode())
        return data

    def _encode_text(self, data: bytes) -> Array:
        with self._lock:
            self._text_bytes += len(data)
            would_have_paid = self._text_bytes > self._count * (self._count + 1) * _BYTES_PER_BUILD
            wants_another = self._idle.empty() and would_have_paid
            if wants_another:
                self._count += 1
        instance = _Instance(self._plan.definition) if wants_another else self._idle.get()
        try:
            if instance.has_outgrown(_GROWTH_BYTES * self._count):
                instance.renew()
            return instance.encode(data)
        finally:
            self._idle.put(instance)
