"""Edit the text of tokenized documents, and encode again only a window round each edit.

A window reaches out to the nearest places where the tokenizer starts afresh whatever stands on the other side: the end
of a word (`long_texts.py` knows which), a control token, or the end of the text. So the result has the ids of the whole
edited text. With a tokenizer that has no such places, the window is the whole text. New tokens that equal the old ones
in their place are taken from the old, so most windows leave few tokens to store, or none.
"""

import itertools
import re
import unicodedata
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tokenloom.arrays import Array, Bools, Int64s, distinct, is_among, offsets_of, ranges, text_buffers, true_spans
from tokenloom.arrow_buffers import strings_of, strings_over
from tokenloom.documents import Documents
from tokenloom.spans import Spans
from tokenloom.tokenization.base import Encoder, Tokenizer
from tokenloom.tokenization.encoders import encoder_for
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer
from tokenloom.tokenization.long_texts import safe_endings
from tokenloom.tokenization.placing import tokens_within
from tokenloom.tokenization.spelled import BYTE_BITS, Spelled, Stretches
from tokenloom.tokenization.token_bytes import Decoding

NO_TEXT = -1
NEW = -1  # in the place of the old token that a new one equals
_ENDS_WORD, _MAY_FOLLOW_WORD, _WALL = 1, 2, 4  # what a token is, as bits
_UNKNOWN_TOKENS = ("<unk>", "[UNK]")
_AT_START, _AFTER_WORD, _AFTER_WALL = range(3)  # where a window begins
_FIRST_LOOK = 4  # tokens. Each further look for a window's end goes twice as far


class BadEdit(Exception):
    """An edit that cannot be made. `row` is its document's place in the batch."""

    def __init__(self, row: int, reason: str) -> None:
        self.row, self.reason = row, reason


class Spliced(NamedTuple):
    """The ascending windows of a batch, and the tokens that take their place."""

    windows: Stretches
    tokens: Documents  # one for each window
    old: Int64s  # for each of those tokens, the number of one in the batch that can stand for it, or `NEW`
    is_untrained: Bools  # for each of them, if the token that stands for it would not say so


class Splicer:
    """`texts` are those that edits may put in."""

    def __init__(self, tokenizer: Tokenizer, texts: list[str], fast_path: bool = True) -> None:
        self.tokenizer, self._texts, self._fast_path = tokenizer, texts, fast_path
        unknown = {tokenizer.token_id(token) for token in _UNKNOWN_TOKENS} - {None}
        self._is_control = np.zeros(tokenizer.vocab_size, np.bool_)
        self._is_control[list(set(tokenizer.special_tokens.values()) - unknown)] = True
        self._walls = [*tokenizer.special_tokens.values(), *unknown]  # their text would not encode to them again

    def spliced(self, text: Spelled, edits: Stretches, inserted: Int64s, masks: Stretches) -> Spliced:
        """Each edit puts the text with its number in `inserted`, or `NO_TEXT`, in the place of its stretch.

        Edits may overlap. `masks` ascend and do not.
        """
        if not len(edits.row):
            return Spliced(edits, Documents(edits.row, np.zeros(1, np.int64)), edits.row, np.zeros(0, np.bool_))
        if text.spellings.decoding is Decoding.JOINED_BUT_FOR_LEADING_SPACES:
            edits, inserted = _with_spaced_starts(text, edits, inserted)
        windows, owners = self._windows(text, edits)
        openings = self._openings(text, windows)
        texts, origins = self._edited_texts(text, windows, openings, edits, owners, inserted)
        encoded = self._encoded(texts, windows.row)
        is_untrained = np.zeros(len(encoded.tokens), np.bool_)
        if len(masks.row):
            is_masked = masks.begin.searchsorted(origins, "right") > masks.end.searchsorted(origins, "right")
            is_untrained = self._within(is_masked, texts, encoded)
        old = self._old_tokens(text, windows, origins, text_buffers(texts)[1], encoded)
        if (trained := text.documents.loss_mask) is not None:
            is_trained = self._within(trained.take(origins >> BYTE_BITS, mode="clip"), texts, encoded)
            old[is_trained != trained[old]] = NEW
            is_untrained |= ~is_trained & (old == NEW)
        kept, offsets = self._without_contexts(encoded, openings, windows.row)
        spliced = Spliced(windows, Documents(encoded.tokens[kept], offsets), old[kept], is_untrained[kept])
        self._refuse_control_tokens(spliced.tokens.tokens, np.repeat(windows.row, np.diff(offsets)), "would give")
        return spliced

    def _windows(self, text: Spelled, edits: Stretches) -> tuple[Stretches, Int64s]:
        """Those round the edits, made one where they overlap; and the window of each edit."""
        firsts, ends = edits.tokens
        counts = np.where(edits.end > edits.begin, ends - firsts, 0)
        touched = ranges(firsts, counts)
        ids = text.documents.tokens[touched]
        self._refuse_control_tokens(ids, np.repeat(edits.row, counts), "would break")
        broken = np.sort(touched[self._roles[ids] & _WALL > 0])  # unknown tokens, whose text is edited like any
        # A search that reaches the next edit can stop, as their windows will be one. So no token is looked at twice.
        lows, highs = text.documents.offsets[np.stack([edits.row, edits.row + 1])]
        by_begin, by_end = np.lexsort((edits.begin, edits.row)), np.lexsort((edits.end, edits.row))
        lows[by_begin[1:]] = np.maximum(lows[by_begin[1:]], firsts[by_begin[:-1]])
        highs[by_end[:-1]] = np.minimum(highs[by_end[:-1]], ends[by_end[1:]])

        def roles(tokens: Int64s) -> Array:
            found = self._roles.take(text.keys.take(tokens, mode="clip"), mode="clip") & ~np.uint8(_WALL)
            is_wall = self._roles[text.documents.tokens.take(tokens, mode="clip")] & _WALL > 0
            return found | np.uint8(_WALL) * (is_wall & ~is_among(tokens, broken) if len(broken) else is_wall)

        def is_word_end(before: Array, after: Array) -> Any:
            return (before & _ENDS_WORD > 0) & (after & _MAY_FOLLOW_WORD > 0)

        # The characters on both sides of a word's end must be ones that the edit leaves.
        def may_begin(bounds: Int64s, which: Int64s) -> Any:
            before, is_clear = roles(bounds - 1), bounds << BYTE_BITS < edits.begin[which, None]
            return (bounds <= lows[which, None]) | (before & _WALL > 0) | is_clear & is_word_end(before, roles(bounds))

        def may_end(bounds: Int64s, which: Int64s) -> Any:
            after, is_clear = roles(bounds), bounds << BYTE_BITS > edits.end[which, None]
            return (
                (bounds >= highs[which, None]) | (after & _WALL > 0) | is_clear & is_word_end(roles(bounds - 1), after)
            )

        begins, ends = _nearest(firsts, -1, may_begin), _nearest(ends, 1, may_end)
        order = np.argsort(begins, kind="stable")
        rows, begins, reached = edits.row[order], begins[order], np.maximum.accumulate(ends[order])
        is_first = np.append(True, begins[1:] >= reached[:-1])
        owners = np.empty_like(order)
        owners[order] = np.cumsum(is_first) - 1
        ends = reached[np.append(is_first[1:], True)]
        return Stretches(rows[is_first], begins[is_first] << BYTE_BITS, ends << BYTE_BITS), owners

    def _openings(self, text: Spelled, windows: Stretches) -> Int64s:
        firsts = windows.tokens[0]
        follows_wall = self._roles[text.documents.tokens[firsts - 1]] & _WALL > 0
        is_at_start = firsts == text.documents.offsets[windows.row]
        return np.where(is_at_start, _AT_START, np.where(follows_wall, _AFTER_WALL, _AFTER_WORD))

    def _edited_texts(
        self, text: Spelled, windows: Stretches, openings: Int64s, edits: Stretches, owners: Int64s, inserted: Int64s
    ) -> tuple[Any, Int64s]:
        """Each window's text behind its context; and for each byte, the position that it had or that it was put at."""
        spellings, numbers = text.spellings, np.arange(len(windows.row))
        put_in, put_in_offsets = text_buffers(strings_of([*self._texts, *self._contexts, ""]))
        skipped = np.zeros_like(openings)
        if self._starts_afresh_with_a_space:
            keys = text.keys.take(windows.tokens[0], mode="clip")
            is_spaced = spellings.data.take(spellings.offsets[keys], mode="clip") == ord(" ")
            skipped = ((openings == _AFTER_WALL) & is_spaced).astype(np.int64)
        # Two more edits frame each window: one puts in its context, and one nothing at its end.
        owners = np.concatenate([numbers, owners, numbers])
        begins = np.concatenate([windows.begin, edits.begin, windows.end])
        ends = np.concatenate([windows.begin + skipped, edits.end, windows.end])
        inserted = np.concatenate([len(self._texts) + openings, inserted, np.full_like(numbers, NO_TEXT)])
        order = np.lexsort((begins, owners))
        owners, begins, ends, inserted = owners[order], begins[order], ends[order], inserted[order]
        is_first = np.diff(owners, prepend=-1) > 0
        kept_from = np.where(is_first, begins, np.minimum(np.roll(np.maximum.accumulate(ends), 1), begins))

        # The text is made of pieces: for each edit, what stays of each token before it, and then what it puts in.
        first_tokens, end_tokens = Stretches(owners, kept_from, begins).tokens
        counts = end_tokens - first_tokens + 1
        tokens, last = ranges(first_tokens, counts), np.cumsum(counts) - 1
        keys, token_starts = text.keys.take(tokens, mode="clip"), tokens << BYTE_BITS
        origins = np.maximum(token_starts, np.repeat(kept_from, counts))
        sizes = np.maximum(np.minimum(token_starts + spellings.lengths[keys], np.repeat(begins, counts)) - origins, 0)
        starts = spellings.offsets[keys] + origins - token_starts
        origins[last], sizes[last] = begins, np.diff(put_in_offsets)[inserted]
        starts[last] = len(spellings.data) + put_in_offsets[inserted]
        places = ranges(starts, sizes)
        data = np.append(spellings.data, put_in)[places]
        bounds = offsets_of(sizes)[np.append((last - counts + 1)[is_first], len(sizes))]
        origins_of_bytes = np.repeat(origins, sizes)
        origins_of_bytes += np.where(places < len(spellings.data), places - np.repeat(starts, sizes), 0)
        return strings_over(data, bounds), origins_of_bytes

    def _encoded(self, texts: Any, rows: Int64s) -> Documents:
        encoded = self._encoder.encode(texts)
        for window, fault in encoded.refused.items():
            raise BadEdit(int(rows[window]), f"gives text that cannot be encoded: {fault.reason}")
        return encoded.documents

    def _old_tokens(
        self, text: Spelled, windows: Stretches, origins: Int64s, bounds: Int64s, encoded: Documents
    ) -> Int64s:
        """Tokens are placed from the end of their window, as the first may spell a space that its text lacks."""
        if not len(origins):
            return np.full(len(encoded.tokens), NEW)
        ends = np.cumsum(self.tokenizer.token_bytes.lengths[encoded.tokens])
        shifts = bounds[1:] - np.append(0, ends)[encoded.offsets[1:]]
        last_bytes = ends - 1 + np.repeat(shifts, encoded.lengths)
        lows, highs = (np.repeat(each, encoded.lengths) for each in windows.tokens)
        old = np.clip(origins.take(last_bytes, mode="clip") >> BYTE_BITS, lows, highs - 1)
        return np.where(text.documents.tokens[old] == encoded.tokens, old, NEW)

    def _within(self, is_flagged: Bools, texts: Any, encoded: Documents) -> Bools:
        """From a flag for each byte to one for each token, by the rule by which `prepare` places loss masks."""
        data, bounds = text_buffers(texts)
        counts = np.diff(offsets_of(is_flagged)[bounds])
        flags = np.repeat(counts > 0, encoded.lengths)
        if len(mixed := np.flatnonzero((counts > 0) & (counts < np.diff(bounds)))):
            own = [slice(bounds[window], bounds[window + 1]) for window in mixed.tolist()]
            strings = [data[each].tobytes().decode() for each in own]
            edges: list[Any] = [true_spans(is_flagged[each][data[each] >> 6 != 0b10]).ravel().tolist() for each in own]
            placed = tokens_within(
                edges, strings, strings_of(strings), encoded.take(mixed), self._encoder, self.tokenizer
            )
            flags[ranges(encoded.offsets[mixed], encoded.lengths[mixed])] = placed
        return flags

    def _without_contexts(self, encoded: Documents, openings: Int64s, rows: Int64s) -> tuple[Int64s, Int64s]:
        """The places of the tokens that are the windows' own, and where those of each window begin."""
        contexts = self._encoded_contexts
        counts, firsts = contexts.lengths[openings], encoded.offsets[:-1]
        found = encoded.tokens.take(ranges(firsts, counts), mode="clip") if len(encoded.tokens) else encoded.tokens
        if len(wrong := np.flatnonzero(found != contexts.tokens[ranges(contexts.offsets[openings], counts)])):
            row = int(np.repeat(rows, counts)[wrong[0]])
            raise BadEdit(row, f"lies where {self.tokenizer.name} cannot be made to encode a part of a text")
        return ranges(firsts + counts, encoded.lengths - counts), offsets_of(encoded.lengths - counts)

    def _refuse_control_tokens(self, ids: Array, rows: Int64s, verb: str) -> None:
        if len(found := np.flatnonzero(self._is_control[ids])):
            raise BadEdit(int(rows[found[0]]), f"{verb} the control token {self.tokenizer.token_text(ids[found[0]])}")

    @cached_property
    def _encoder(self) -> Encoder:
        return encoder_for(self.tokenizer, fast_path=self._fast_path)

    @cached_property
    def _roles(self) -> Array:
        """For each id; and last, none, for the tokens that have keys of their own."""
        tokenizer, spellings = self.tokenizer, self.tokenizer.token_bytes
        roles = np.zeros(len(spellings) + 1, np.uint8)
        if not isinstance(tokenizer, HuggingFaceTokenizer):  # bytes and characters, which never merge
            roles[:-1] = _ENDS_WORD | _MAY_FOLLOW_WORD * (
                spellings.data.take(spellings.offsets[:-1], mode="clip") >> 6 != 0b10
            )
        elif endings := tuple(_endings_beside_added_tokens(tokenizer)):
            data, bounds = spellings.data.tobytes(), spellings.offsets.tolist()
            texts = [data[begin:end].decode(errors="replace") for begin, end in itertools.pairwise(bounds)]
            roles[:-1] = [
                _ENDS_WORD * _ends_in_a_letter(each) | _MAY_FOLLOW_WORD * each.startswith(endings) for each in texts
            ]
        roles[self._walls] = _WALL
        return roles

    @cached_property
    def _contexts(self) -> list[str]:
        """For each opening, a text behind which a window is encoded as it would be in its place."""
        if not isinstance(self.tokenizer, HuggingFaceTokenizer):
            return ["", "", ""]
        return ["", "a", "" if self._starts_afresh_after_a_wall else "\0"]  # no token joins NUL to anything

    @cached_property
    def _encoded_contexts(self) -> Documents:
        return self._encoder.encode(strings_of(self._contexts)).documents

    @cached_property
    def _starts_afresh_after_a_wall(self) -> bool:
        """Mistral's tokenizer puts a space before a text, but not after a control token. Llama 2's does both."""
        tokenizer = self.tokenizer
        if not isinstance(tokenizer, HuggingFaceTokenizer) or tokenizer.token_bytes.decoding is Decoding.JOINED:
            return True
        probes = tokenizer.encode_exactly(["a", min(tokenizer.special_tokens, default="") + "a"], True)
        return np.array_equal(probes[0], probes[1][-len(probes[0]) :])

    @property
    def _starts_afresh_with_a_space(self) -> bool:
        """Whether the space after a wall is the tokenizer's own, which it would add again."""
        drops_space = self.tokenizer.token_bytes.decoding is Decoding.JOINED_BUT_FOR_LEADING_SPACES
        return drops_space and self._starts_afresh_after_a_wall


def _with_spaced_starts(text: Spelled, edits: Stretches, inserted: Int64s) -> tuple[Stretches, Int64s]:
    """Decoding drops a space that encoding may not put back, so an edited text that starts with one gets a window."""
    rows = distinct(edits.row)
    is_edited = np.zeros(len(text.documents), np.int64)
    is_edited[rows] = 1
    firsts = text.stretches(Spans(np.zeros_like(rows), np.ones_like(rows), offsets_of(is_edited)))
    keys = text.keys[firsts.tokens[0]]
    spaced = firsts.pick(text.spellings.data[text.spellings.offsets[keys]] == ord(" "))
    return Stretches(*map(np.append, edits, spaced._replace(end=spaced.begin))), np.append(
        inserted, np.full_like(spaced.row, NO_TEXT)
    )


def _nearest(starts: Int64s, step: int, is_fit: Any) -> Int64s:
    """From each start on in one direction, the first number that is fit. `is_fit` is given a row of them for each."""
    found, waiting, width = starts.copy(), np.arange(len(starts)), _FIRST_LOOK
    while len(waiting):
        fits = is_fit(found[waiting, None] + step * np.arange(width), waiting)
        has_one = fits.any(axis=1)
        found[waiting] += step * np.where(has_one, fits.argmax(axis=1), width)
        waiting, width = waiting[~has_one], 2 * width
    return found


def _ends_in_a_letter(text: str) -> bool:
    """By tables so old that every library agrees with them."""
    return bool(text) and unicodedata.ucd_3_2_0.category(text[-1])[0] == "L" and text[-1].isalpha()


def _endings_beside_added_tokens(tokenizer: HuggingFaceTokenizer) -> str:
    """`safe_endings`; or none, if an edit could spell an added token that reaches up to the end of a word."""
    endings = safe_endings(tokenizer.parsed)
    added = "\n".join(token["content"] for token in tokenizer.pipeline["added_tokens"] if not token["special"])
    return "" if re.search(rf"[^\W\d_](?:[{endings}\n]|\Z)", added) else endings
