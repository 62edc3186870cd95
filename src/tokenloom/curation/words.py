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
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from tokenloom.arrays import Array, Int64s, offsets_of, ranges, text_buffers
from tokenloom.arrow_buffers import strings_of, take_runs
from tokenloom.curation.stored_tokens import check_ids, looked_up
from tokenloom.documents import Documents
from tokenloom.tokenization.base import Tokenizer

PADDING = 40  # zeros after the last letter, so that the letters from any word on can be read several at a time

_PIECE_TOKENS = 1 << 18
_SPACE, _DOCUMENT_END = b" \n"  # the only bytes of plain text that are not part of a word
_PLAIN_ASCII = bytes(byte if byte > 127 or bytes([byte]).isalnum() else _SPACE for byte in range(256)).lower()
# Thai and Lao, Tibetan, Myanmar, Khmer, the Tai scripts, Han with kana and bopomofo, Yi, and Han's later blocks.
_UNSPACED = re.compile(
    "[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u3005-\u312f\u31a0-\u31ff\u3400-\ua48f"
    "\uf900-\ufaff\U00020000-\U0003ffff]"
)


@dataclass(frozen=True)
class Words:
    """Letters without the spaces between them, and where those spaces were."""

    letters: Array  # UTF-8, followed by `PADDING`
    bounds: Int64s  # ascending: word k is `letters[bounds[k]:bounds[k + 1]]`
    document_ends: Int64s  # each is one of the bounds

    @classmethod
    def of(cls, plain: Array) -> Self:
        """A word counts only with a space or a document's end on both sides."""
        places = np.flatnonzero(plain > _SPACE)
        letters = np.zeros(len(places) + PADDING, np.uint8)
        plain.take(places, out=letters[: len(places)], mode="wrap")  # the mode spares a copy
        # Before each letter, and after the last: whether anything was left out there.
        is_bound = np.empty(len(places) + 1, np.bool_)
        np.greater(np.diff(places), 1, out=is_bound[1:-1])
        is_bound[0], is_bound[-1] = (plain[:1] <= _SPACE).any(), (plain[-1:] <= _SPACE).any()
        return cls(letters, np.flatnonzero(is_bound), places.searchsorted(np.flatnonzero(plain == _DOCUMENT_END)))

    def last(self, count: int) -> Array:
        """The plain text of the last `count` letters, without the ends of documents before the last one."""
        size = len(self.letters) - PADDING
        first = max(size - count, int(self.document_ends[-1]) if len(self.document_ends) else 0)
        spaces = self.bounds[self.bounds.searchsorted(first) :] - first
        return np.insert(self.letters[first:size], spaces, _SPACE)


class Speller:
    """Makes plain text of one tokenizer's tokens."""

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[int] = ()) -> None:
        """`markers` are ids that stand for no word, as the tokenizer's special tokens do."""
        vocabulary, self._name = tokenizer.token_bytes, tokenizer.name
        text, offsets = vocabulary.data.tobytes().translate(_PLAIN_ASCII), vocabulary.offsets.tolist()
        tokens = [text[begin:end] for begin, end in itertools.pairwise(offsets)]
        tokens = [re.sub(b"  +", b" ", token) if b"  " in token else token for token in tokens]
        for marker in {*markers, *tokenizer.special_tokens.values()}:
            tokens[marker] = b" "
        self._end_id = len(tokens)
        tokens.append(b"\n")
        # Half of the tokens of code are blank. They are skipped, and the next is spelled with a space before it.
        self._steps_to_spaced = np.array([len(tokens) if token == b" " else 0 for token in tokens], np.int32)
        self._data, self._offsets = text_buffers(strings_of(tokens + [b" " + token for token in tokens]))

    def pieces(self, documents: Documents) -> Iterator[Array]:
        """The documents' plain text, each followed by a line end, in pieces that are cut between characters."""
        ends, held = documents.offsets[1:], np.array([_SPACE], np.uint8)
        for first in range(0, len(documents.tokens) + 1, _PIECE_TOKENS):
            tokens = documents.tokens[first : first + _PIECE_TOKENS]
            check_ids(tokens, self._end_id, self._name)
            inside = ends[ends.searchsorted(first) : ends.searchsorted(first + _PIECE_TOKENS)] - first
            text = np.concatenate([held, self._spelled(np.insert(tokens.astype(np.int32), inside, self._end_id))])
            tail = text[-3:].tobytes()
            whole = len(text) - len(tail) + codecs.utf_8_decode(tail, "ignore", False)[1]
            held = text[whole:]
            yield _folded(text[:whole])

    def _spelled(self, ids: Array) -> Array:
        steps = looked_up(self._steps_to_spaced, ids)
        is_spelled = steps == 0
        is_spelled[-1:] = True  # it has no next token in this piece
        ids[1:] += steps[:-1]
        return take_runs(self._data, self._offsets, ids.compress(is_spelled))


def _folded(text: Array) -> Array:
    """With each character beyond ASCII made plain too. Only the stretches that hold such are decoded."""
    wide = np.flatnonzero(text > 127)
    if not len(wide):
        return text
    # A stretch takes in the ASCII byte after it, which keeps it apart from the next and shows where it ends.
    is_last = np.append(np.diff(wide) > 1, True)
    begins, ends = wide[np.roll(is_last, 1)], np.minimum(wide[is_last] + 2, len(text))
    characters = text[ranges(begins, ends - begins)].tobytes().decode(errors="replace")
    codes = np.frombuffer(characters.encode("utf-32-le"), np.uint32)
    folded, offsets = _FOLDINGS.of(codes)
    stretch_ends = offsets[np.append(np.flatnonzero(codes[:-1] < 128) + 1, len(codes))]

    # Runs of the text and of `folded` take turns.
    bounds = np.concatenate([[0], np.stack([begins, ends], axis=1).ravel(), [len(text)], len(text) + stretch_ends])
    runs = np.arange(2 * len(begins) + 1)
    runs[1::2] = len(runs) + np.arange(len(begins))
    return take_runs(np.concatenate([text, folded]), bounds, runs)


class _Foldings:
    """The plain text of each character, worked out a block of characters at a time, when one is first met."""

    _BLOCK = 256

    def __init__(self) -> None:
        self._lock, self._texts = threading.Lock(), list[bytes]()
        self._firsts = np.full((sys.maxunicode + 1) // self._BLOCK, -1)  # each block's place in `_texts`
        self._data, self._offsets = text_buffers(strings_of(self._texts))

    def of(self, codes: Array) -> tuple[Array, Int64s]:
        """The texts back to back, and their offsets."""
        blocks = (codes // self._BLOCK).astype(np.int64)
        with self._lock:
            if new := set(blocks[self._firsts[blocks] < 0].tolist()):
                for block in new:
                    self._firsts[block] = len(self._texts)
                    self._texts += map(_fold, range(block * self._BLOCK, (block + 1) * self._BLOCK))
                self._data, self._offsets = text_buffers(strings_of(self._texts))
            data, offsets = self._data, self._offsets
        places = self._firsts[blocks] + codes % self._BLOCK
        return take_runs(data, offsets, places), offsets_of(offsets[places + 1] - offsets[places])


_FOLDINGS = _Foldings()


def _fold(code: int) -> bytes:
    character = chr(code)
    if character.isascii():  # it is plain already
        return character.encode()
    if not character.isalnum() and not _is_mark(character):
        return b" "
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    letters = "".join(part if part.isalnum() else " " for part in parts if not _is_mark(part))
    return _UNSPACED.sub(r" \g<0> ", letters).encode()


def _is_mark(character: str) -> bool:
    return unicodedata.category(character).startswith("M")
