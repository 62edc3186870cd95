"""The words of tokens, whatever their case, accents, punctuation and spacing, and however they were cut into tokens.

Text is first made plain: its letters and digits are folded, and all else becomes a space. That is done once for the
ASCII in each token of the vocabulary. Other characters may span tokens, so they are folded after the tokens are joined.
"""

import codecs
import itertools
import re
import sys
import threading
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow.compute as pc

from tokenloom.arrays import Array, Bools, Int64s, firsts_in, offsets_of, ranges, text_buffers
from tokenloom.arrow_buffers import as_arrow, between, bytes_of, looked_up, strings_of, strings_over, take_runs
from tokenloom.documents import Documents
from tokenloom.spans import Spans
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.decoding import check_ids
from tokenloom.tokenization.text_map import TextMap

PADDING = 40  # zeros after the last letter, so that the letters from any word on can be read several at a time

_PIECE_TOKENS = 1 << 21  # as many as a batch has
_SPACE, DOCUMENT_END = b" \n"  # the only bytes of plain text that are not part of a word
_OPERATORS = "()[]{}<>+-*/=^|&~#@"
# Thai and Lao, Tibetan, Myanmar, Khmer, the Tai scripts, Han with kana and bopomofo, Yi, and Han's later blocks.
_UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u3005-\u312f\u31a0-\u31ff\u3400-\ua48f"
    "\uf900-\ufaff\U00020000-\U0003ffff]"
)


@dataclass(frozen=True)
class Words:
    """Letters without the spaces between them, and where those spaces were."""

    letters: Array  # UTF-8, followed by `PADDING`
    bounds: Array  # ascending: word k is `letters[bounds[k]:bounds[k + 1]]`
    document_ends: Int64s  # each is one of the bounds

    @classmethod
    def of(cls, plain: Array) -> Self:
        """A word counts only with a space or a document's end on both sides."""
        is_letter = plain > _SPACE
        letters = np.concatenate([plain.compress(is_letter), np.zeros(PADDING, np.uint8)])
        gaps = np.flatnonzero(~is_letter)
        places = gaps - np.arange(len(gaps))  # among the letters
        return cls(letters, places.compress(firsts_in(places)), places[plain.take(gaps) == DOCUMENT_END])

    def last(self, count: int) -> tuple[Array, int]:
        """The plain text of the open document's last `count` letters, and the place of the first of those letters."""
        size = len(self.letters) - PADDING
        first = max(size - count, int(self.document_ends[-1]) if len(self.document_ends) else 0)
        spaces = self.bounds[self.bounds.searchsorted(first) :] - first
        return np.insert(self.letters[first:size], spaces, _SPACE), first


class Speller:
    """Makes plain text of one tokenizer's tokens."""

    def __init__(
        self, tokenizer: Tokenizer, markers: Iterable[int] = (), symbols: bool = False, spaces: bool = True
    ) -> None:
        """`markers` are ids that stand for no word, as the tokenizer's special tokens do.

        With `symbols`, each bracket, operator and pictograph is a word. Without `spaces`, only letters are written.
        """
        self._name, self._folding = tokenizer.name, Folding(_symbol_as_word if symbols else _as_space, spaces)
        tokens = self._folding.of_ascii_in(tokenizer)
        self._markers, self._spaces = sorted({*markers, *tokenizer.special_tokens.values()}), spaces
        for marker in self._markers:
            tokens[marker] = b" " if spaces else b""
        self._end_id = len(tokens)
        tokens.append(b"\n")
        # Half of the tokens of code are blank. They are skipped, and the next is spelled with a space before it.
        data, offsets = text_buffers(pc.replace_substring_regex(strings_of(tokens).view("large_binary"), "  +", " "))
        is_blank = (np.diff(offsets) == 1) & (data[offsets[:-1]] == _SPACE)
        self._is_spelled = ~is_blank & (np.diff(offsets) > 0)
        self._steps_to_spaced = (is_blank * len(tokens)).astype(np.int32)
        self._texts = strings_over(
            np.concatenate([data, np.insert(data, offsets[:-1], _SPACE)]),
            np.append(offsets[:-1], len(data) + offsets + np.arange(len(offsets))),
        )

    def pieces(self, documents: Documents) -> Iterator[Array]:
        """The documents' plain text, each followed by a line end, in pieces that are cut between characters."""
        ends, held = documents.offsets[1:], np.array([_SPACE], np.uint8)
        for first in range(0, len(documents.tokens) + 1, _PIECE_TOKENS):
            tokens = documents.tokens[first : first + _PIECE_TOKENS]
            check_ids(tokens, self._end_id, self._name)
            inside = ends[ends.searchsorted(first) : ends.searchsorted(first + _PIECE_TOKENS)] - first
            text = np.concatenate([held, self._spelled(tokens, inside)])
            tail = text[-3:].tobytes()
            whole = len(text) - len(tail) + codecs.utf_8_decode(tail, "ignore", False)[1]
            held = text[whole:]
            yield self._folding.beyond_ascii(text[:whole])

    def letters_of(self, text: TextMap) -> tuple[Array, Bools]:
        """How many of the letters that `pieces` gives come from each character of the texts; and which are accents."""
        codes = np.frombuffer(text.data.tobytes().decode().encode("utf-32-le"), np.uint32).copy()
        markers = np.flatnonzero(np.isin(text.documents.tokens, self._markers))
        if len(markers):
            marked = text.tokens_to_characters(Spans.within(text.documents.offsets, markers, 1))
            marked = marked.moved(offsets_of(text.lengths))
            codes[ranges(marked.begins, marked.ends - marked.begins)] = _SPACE
        return self._folding.letters_of(codes)

    def _spelled(self, tokens: Array, ends: Int64s) -> Array:
        tokens = tokens.astype(np.min_scalar_type(self._end_id), copy=False)
        ids = between([], tokens, np.concatenate([[0], ends, [len(tokens)]]), [self._end_id])[:-1]
        if self._spaces:
            steps = looked_up(self._steps_to_spaced, ids)
            is_spelled = steps == 0
            is_spelled[-1:] = True  # it has no next token in this piece
            ids = ids.astype(np.int32)
            ids[1:] += steps[:-1]
        else:
            is_spelled = looked_up(self._is_spelled, ids)
        return bytes_of(pc.take(self._texts, as_arrow(ids.compress(is_spelled)), boundscheck=False))


class Folding:
    """Makes text plain. `of_symbol` gives the plain text of a character that is no letter, digit or accent."""

    def __init__(self, of_symbol: Callable[[str], str], spaces: bool = True) -> None:
        self._of_symbol, self._spaces, self._lock = of_symbol, spaces, threading.Lock()
        # Each character is worked out when it is first met. ASCII is plain by then, and stays as it is.
        self._data, self._offsets = np.arange(128, dtype=np.uint8), np.arange(129)
        self._places = np.full(sys.maxunicode + 1, -1, np.int32)
        self._places[:128] = np.arange(128)

    def __reduce__(self) -> tuple[type[Self], tuple[Callable[[str], str], bool]]:
        return type(self), (self._of_symbol, self._spaces)

    def of_ascii_in(self, tokenizer: Tokenizer) -> list[bytes]:
        """Each token, with its ASCII made plain and its other bytes as they are."""
        plain = [self._fold(chr(byte)) if byte < 128 else bytes([byte]) for byte in range(256)]
        data, offsets = text_buffers(strings_of(plain))
        codes = tokenizer.token_bytes.data.astype(np.int64)
        text = take_runs(data, offsets, codes).tobytes()
        bounds = offsets_of(np.diff(offsets)[codes])[tokenizer.token_bytes.offsets]
        return [text[begin:end] for begin, end in itertools.pairwise(bounds.tolist())]

    def beyond_ascii(self, text: Array) -> Array:
        """With each character beyond ASCII made plain too. Only the stretches that hold such are decoded."""
        wide = np.flatnonzero(text > 127)
        if not len(wide):
            return text
        # A stretch takes in the ASCII byte after it, which keeps it apart from the next and shows where it ends.
        is_last = np.append(np.diff(wide) > 1, True)
        begins, ends = wide[np.roll(is_last, 1)], np.minimum(wide[is_last] + 2, len(text))
        characters = text[ranges(begins, ends - begins)].tobytes().decode(errors="replace")
        codes = np.frombuffer(characters.encode("utf-32-le"), np.uint32)
        folded, offsets = self._texts_of(codes)
        stretch_ends = offsets[np.append(np.flatnonzero(codes[:-1] < 128) + 1, len(codes))]
        return spliced(text, begins, ends, folded, stretch_ends[: len(begins)])

    def letters_of(self, codes: Array) -> tuple[Array, Bools]:
        """For each of these characters the size of its plain text without spaces, and whether it has no text at all."""
        present = np.flatnonzero(np.bincount(codes))
        texts = [self._fold(chr(code)) for code in present.tolist()]
        sizes, is_dropped = np.zeros(sys.maxunicode + 1, np.int8), np.zeros(sys.maxunicode + 1, np.bool_)
        sizes[present] = [len(text.replace(b" ", b"")) for text in texts]
        is_dropped[present] = [not text for text in texts]
        return sizes.take(codes), is_dropped.take(codes)

    def _texts_of(self, codes: Array) -> tuple[Array, Int64s]:
        """The plain texts of these characters back to back, and their offsets."""
        with self._lock:
            if new := sorted(set(codes[self._places.take(codes) < 0].tolist())):
                data, offsets = text_buffers(strings_of([self._fold(chr(code)) for code in new]))
                self._places[new] = len(self._offsets) - 1 + np.arange(len(new))
                self._offsets = np.append(self._offsets, len(self._data) + offsets[1:])
                self._data = np.append(self._data, data)
            data, offsets = self._data, self._offsets
        places = self._places.take(codes).astype(np.int64)
        return take_runs(data, offsets, places), offsets_of(offsets[places + 1] - offsets[places])

    def _fold(self, character: str) -> bytes:
        if not character.isalnum() and not _is_mark(character):
            plain = self._of_symbol(character)
        else:
            parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
            letters = "".join(part if part.isalnum() else " " for part in parts if not _is_mark(part))
            plain = _UNSPACED.sub(lambda found: f" {found[0]} ", letters)
        return (plain if self._spaces else plain.replace(" ", "")).encode()


def spliced(values: Array, begins: Int64s, ends: Int64s, new: Array, new_ends: Int64s) -> Array:
    """With each `values[begin:end]` replaced by the next stretch of `new`."""
    bounds = np.concatenate([[0], np.stack([begins, ends], axis=1).ravel(), [len(values)], len(values) + new_ends])
    runs = np.arange(2 * len(begins) + 1)
    runs[1::2] = len(runs) + np.arange(len(begins))
    return take_runs(np.concatenate([values, new]), bounds, runs)


def _as_space(symbol: str) -> str:
    return " "


def _symbol_as_word(symbol: str) -> str:
    is_kept = symbol in _OPERATORS if symbol.isascii() else unicodedata.category(symbol) in ("Sm", "So")
    return f" {symbol} " if is_kept and symbol != "\ufffd" else " "


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")
