"""Edit the text of tokenized documents, and encode again only a window round each edit.

The result has the ids of the whole edited text. New tokens that equal the old ones in their place are taken from the
old, so most windows leave few tokens to store, or none.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tokenloom.arrays import Bools, Int64s, offsets_of, ranges, text_buffers, true_spans
from tokenloom.arrow_buffers import strings_of, strings_over
from tokenloom.documents import Documents
from tokenloom.spans import Spans
from tokenloom.tokenization.base import Encoder, Tokenizer
from tokenloom.tokenization.encoders import encoder_for
from tokenloom.tokenization.placing import Edges, tokens_within
from tokenloom.tokenization.spelled import BYTE_BITS, Spelled, SpelledSpans
from tokenloom.tokenization.token_bytes import Decoding
from tokenloom.tokenization.windows import BadEdit, WindowFinder, Windows

NO_TEXT = -1  # in the place of the number of a text that an edit puts in
NEW = -1  # in the place of the old token that a new one equals


class Spliced(NamedTuple):
    """The ascending windows of a batch, and the tokens that take their place."""

    windows: SpelledSpans
    tokens: Documents  # one for each window
    old: Int64s  # for each of those tokens, the number of one in the batch that can stand for it, or `NEW`
    is_untrained: Bools  # for each of them, if the token that stands for it would not say so


class Splicer:
    """`texts` are those that edits may put in."""

    def __init__(self, tokenizer: Tokenizer, texts: list[str], fast_path: bool = True) -> None:
        self.tokenizer, self._texts, self._fast_path = tokenizer, texts, fast_path
        self._finder = WindowFinder(tokenizer)

    def spliced(
        self, text: Spelled, edits: SpelledSpans, inserted: Int64s, masks: SpelledSpans, has_prompt: Bools
    ) -> Spliced:
        """Each edit puts the text with its number in `inserted` in the place of its stretch.

        Edits may overlap. `masks` ascend and do not. `has_prompt` says for each document whether its loss mask is
        that of `prepare`, where a token takes loss if a part of it does. In one that an edit made, it is the other way.
        """
        if not len(edits.row):
            return Spliced(edits, Documents(edits.row, np.zeros(1, np.int64)), edits.row, np.zeros(0, np.bool_))
        if text.spellings.decoding is Decoding.JOINED_BUT_FOR_LEADING_SPACES:
            starts = _spaced_starts(text, edits.row)
            edits = SpelledSpans(*map(np.append, edits, starts))
            inserted = np.append(inserted, np.full_like(starts.row, NO_TEXT))
        windows = self._finder.around(text, edits)
        texts, origins = self._edited_texts(text, windows, edits, inserted)
        encoded = self._encoded(texts, windows.stretches.row)
        old = self._old_tokens(text, windows.stretches, origins, text_buffers(texts)[1], encoded)
        is_untrained = np.zeros(len(encoded.tokens), np.bool_)
        if len(masks.row):
            is_masked = masks.begin.searchsorted(origins, "right") > masks.end.searchsorted(origins, "right")
            is_untrained = self._within(is_masked, texts, encoded)
        if (trained := text.documents.loss_mask) is not None:
            is_trained = self._trained(
                trained.take(origins >> BYTE_BITS, mode="clip"), texts, encoded, has_prompt[windows.stretches.row]
            )
            old[is_trained != trained[old]] = NEW
            is_untrained |= ~is_trained & (old == NEW)
        kept, offsets = self._without_contexts(encoded, windows)
        tokens = Documents(encoded.tokens[kept], offsets)
        self._finder.refuse_control_tokens(tokens.tokens, np.repeat(windows.stretches.row, tokens.lengths), "give")
        return Spliced(windows.stretches, tokens, old[kept], is_untrained[kept])

    def _edited_texts(
        self, text: Spelled, windows: Windows, edits: SpelledSpans, inserted: Int64s
    ) -> tuple[Any, Int64s]:
        """Each window's text behind its context; and for each byte, the position that it had or that it was put at."""
        spellings, (rows, window_begins, window_ends) = text.spellings, windows.stretches
        put_in, put_in_offsets = text_buffers(strings_of([*self._texts, *self._finder.contexts, ""]))

        # Two more edits frame each window: one puts in its context, and one nothing at its end.
        owners = np.concatenate([np.arange(len(rows)), windows.of_edits, np.arange(len(rows))])
        begins = np.concatenate([window_begins, edits.begin, window_ends])
        ends = np.concatenate([window_begins + windows.skipped, edits.end, window_ends])
        inserted = np.concatenate([len(self._texts) + windows.contexts, inserted, np.full_like(rows, NO_TEXT)])
        order = np.lexsort((begins, owners))
        owners, begins, ends, inserted = owners[order], begins[order], ends[order], inserted[order]
        is_first = np.diff(owners, prepend=-1) > 0
        kept_from = np.where(is_first, begins, np.minimum(np.roll(np.maximum.accumulate(ends), 1), begins))

        # The text is made of pieces: for each edit, what stays of each token before it, and last what it puts in.
        first_tokens, end_tokens = SpelledSpans(owners, kept_from, begins).tokens
        counts = end_tokens - first_tokens + 1
        tokens, last = ranges(first_tokens, counts), np.cumsum(counts) - 1
        keys, token_starts = text.keys.take(tokens, mode="clip"), tokens << BYTE_BITS
        origins = np.maximum(token_starts, np.repeat(kept_from, counts))
        sizes = np.maximum(np.minimum(token_starts + spellings.lengths[keys], np.repeat(begins, counts)) - origins, 0)
        starts = spellings.offsets[keys] + origins - token_starts
        origins[last], sizes[last] = begins, np.diff(put_in_offsets)[inserted]
        starts[last] = len(spellings.data) + put_in_offsets[inserted]

        piece_bounds = offsets_of(sizes)
        data = np.append(spellings.data, put_in)[ranges(starts, sizes)]
        origins_of_bytes = ranges(origins, sizes)
        origins_of_bytes[ranges(piece_bounds[last], sizes[last])] = np.repeat(begins, sizes[last])
        return strings_over(data, piece_bounds[np.append((last - counts + 1)[is_first], len(sizes))]), origins_of_bytes

    def _encoded(self, texts: Any, rows: Int64s) -> Documents:
        encoded = self._encoder.encode(texts)
        for window, fault in encoded.refused.items():
            raise BadEdit(int(rows[window]), f"gives text that cannot be encoded: {fault.reason.rstrip('.')}")
        return encoded.documents

    def _old_tokens(
        self, text: Spelled, windows: SpelledSpans, origins: Int64s, bounds: Int64s, new: Documents
    ) -> Int64s:
        """For each new token, the old token in its place if that has the same id, or else `NEW`.

        Tokens are placed from the end of their window, as the first may spell a space that its text lacks.
        """
        if not len(origins):
            return np.full(len(new.tokens), NEW)
        starts = offsets_of(self.tokenizer.token_bytes.lengths[new.tokens])
        last_bytes = starts[1:] + np.repeat(bounds[1:] - starts[new.offsets[1:]] - 1, new.lengths)
        firsts, ends = windows.tokens
        lows, highs = np.repeat([firsts, ends - 1], new.lengths, axis=1)
        old = np.clip(origins.take(last_bytes, mode="clip") >> BYTE_BITS, lows, highs)
        return np.where(text.documents.tokens[old] == new.tokens, old, NEW)

    def _trained(self, by_byte: Bools, texts: Any, encoded: Documents, has_prompt: Bools) -> Bools:
        if_any, if_all = self._within(by_byte, texts, encoded), ~self._within(~by_byte, texts, encoded)
        return np.where(np.repeat(has_prompt, encoded.lengths), if_any, if_all)

    def _within(self, is_flagged: Bools, texts: Any, encoded: Documents) -> Bools:
        """From a flag for each byte to one for each token, by the rule by which `prepare` places loss masks."""
        data, bounds = text_buffers(texts)
        counts = np.diff(offsets_of(is_flagged)[bounds])
        flags = np.repeat(counts > 0, encoded.lengths)
        if len(mixed := np.flatnonzero((counts > 0) & (counts < np.diff(bounds)))):
            own = [slice(bounds[window], bounds[window + 1]) for window in mixed.tolist()]
            strings = [data[each].tobytes().decode() for each in own]
            by_character = (is_flagged[each][data[each] >> 6 != 0b10] for each in own)
            edges: list[Edges] = [true_spans(each).ravel().tolist() for each in by_character]
            flags[ranges(encoded.offsets[mixed], encoded.lengths[mixed])] = tokens_within(
                edges, strings, strings_of(strings), encoded.take(mixed), self._encoder, self.tokenizer
            )
        return flags

    def _without_contexts(self, encoded: Documents, windows: Windows) -> tuple[Int64s, Int64s]:
        """The places of the tokens that are the windows' own, and where those of each window begin."""
        contexts = self._encoded_contexts.take(windows.contexts)
        counts, firsts = np.minimum(contexts.lengths, encoded.lengths), encoded.offsets[:-1]
        is_wrong = encoded.tokens[ranges(firsts, counts)] != contexts.tokens[ranges(contexts.offsets[:-1], counts)]
        if is_wrong.any():
            row = int(np.repeat(windows.stretches.row, counts)[is_wrong][0])
            raise BadEdit(row, f"lies where {self.tokenizer.name} cannot encode a part of a text by itself")
        return ranges(firsts + counts, encoded.lengths - counts), offsets_of(encoded.lengths - counts)

    @cached_property
    def _encoder(self) -> Encoder:
        return encoder_for(self.tokenizer, fast_path=self._fast_path)

    @cached_property
    def _encoded_contexts(self) -> Documents:
        return self._encoder.encode(strings_of(self._finder.contexts)).documents


def _spaced_starts(text: Spelled, rows: Int64s) -> SpelledSpans:
    """An empty edit at the start of each of these texts that starts with a space.

    Decoding has dropped another before it, which encoding may not put back.
    """
    is_edited = np.bincount(rows, minlength=len(text.documents)) > 0
    zeros = np.zeros(np.count_nonzero(is_edited), np.int64)
    starts = text.stretches(Spans(zeros, zeros, offsets_of(is_edited)))
    return starts.pick(text.starts_with_a_space(starts.tokens[0]))
