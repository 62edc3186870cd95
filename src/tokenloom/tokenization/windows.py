"""How far round an edit the tokens may change, and how to encode just that window of a text.

A window reaches out to the nearest places where the tokenizer starts afresh whatever stands on the other side: the end
of a word (`long_texts.py` knows which), the end of the text, or a wall. A wall is a token whose text would not encode
to it again: a special token, or the unknown one. With a tokenizer that has no such places, a window is the whole text.
"""

import itertools
import re
import unicodedata
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Bools, Int64s, ranges
from tokenloom.arrow_buffers import looked_up
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer
from tokenloom.tokenization.long_texts import safe_endings
from tokenloom.tokenization.spelled import BYTE_BITS, Spelled, SpelledSpans
from tokenloom.tokenization.token_bytes import Decoding

_UNKNOWN_TOKENS = ("<unk>", "[UNK]")
_AT_START, _AFTER_WORD, _AFTER_WALL = range(3)
_FIRST_LOOK = 2  # tokens. Each further look for the end of a word goes twice as far


class BadEdit(Exception):
    """An edit that cannot be made. `row` is its document's place in the batch."""

    def __init__(self, row: int, reason: str) -> None:
        self.row, self.reason = row, reason


class Windows(NamedTuple):
    stretches: SpelledSpans  # of whole tokens. They ascend, and do not overlap
    contexts: Int64s  # for each, the place in `WindowFinder.contexts` of the text to encode it behind
    skipped: Int64s  # for each, 1 if it starts with a space that the tokenizer put there, and would again
    of_edits: Int64s  # the one that each edit lies in


class WindowFinder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        unknown = [number for number in map(tokenizer.token_id, _UNKNOWN_TOKENS) if number is not None]
        self._is_wall = np.zeros(tokenizer.vocab_size, np.bool_)
        self._is_wall[[*tokenizer.special_tokens.values(), *unknown]] = True
        if not isinstance(tokenizer, HuggingFaceTokenizer):  # of bytes and characters, markers such as <eos>
            spellings = tokenizer.token_bytes
            self._is_wall |= (spellings.lengths > 1) & (
                spellings.data.take(spellings.offsets[:-1], mode="clip") == ord("<")
            )
        self._is_control = self._is_wall.copy()
        self._is_control[unknown] = False

    def around(self, text: Spelled, edits: SpelledSpans) -> Windows:
        lows, highs = self._limits(text, edits)
        # The characters on both sides of a word's end must be ones that the edit leaves.
        begins = self._word_ends(text, (edits.begin - 1) >> BYTE_BITS, lows, -1)
        ends = self._word_ends(text, (edits.end >> BYTE_BITS) + 1, highs, 1)
        order = np.argsort(begins, kind="stable")
        rows, begins, reached = edits.row[order], begins[order], np.maximum.accumulate(ends[order])
        is_first = np.append(True, begins[1:] >= reached[:-1])
        of_edits = np.empty_like(order)
        of_edits[order] = np.cumsum(is_first) - 1
        rows, begins, ends = rows[is_first], begins[is_first], reached[np.append(is_first[1:], True)]
        contexts = np.where(self._is_wall[text.documents.tokens[begins - 1]], _AFTER_WALL, _AFTER_WORD)
        contexts[begins == text.documents.offsets[rows]] = _AT_START
        is_skipped = (contexts == _AFTER_WALL) & text.starts_with_a_space(begins) & self._puts_a_space_after_walls
        stretches = SpelledSpans(rows, begins << BYTE_BITS, ends << BYTE_BITS)
        return Windows(stretches, contexts, is_skipped.astype(np.int64), of_edits)

    @cached_property
    def contexts(self) -> list[str]:
        """What to put before a window to encode it as in its place: at the start, after a word, or after a wall."""
        if not isinstance(self._tokenizer, HuggingFaceTokenizer):
            return ["", "", ""]
        return ["", "a", "" if self._starts_afresh_after_walls else "\0"]  # no token joins NUL to anything

    def refuse_control_tokens(self, ids: Int64s, rows: Int64s, verb: str) -> None:
        if len(found := np.flatnonzero(self._is_control[ids])):
            token = self._tokenizer.token_text(ids[found[0]])
            raise BadEdit(int(rows[found[0]]), f"would {verb} the special token {token}")

    def _limits(self, text: Spelled, edits: SpelledSpans) -> tuple[Int64s, Int64s]:
        """The tokens past which no edit's window need be sought."""
        (firsts, ends), tokens = edits.tokens, text.documents.tokens
        walls = np.flatnonzero(looked_up(self._is_wall, tokens))
        counts = walls.searchsorted(ends) - walls.searchsorted(firsts)
        touched = ranges(walls.searchsorted(firsts), counts)
        self.refuse_control_tokens(tokens[walls[touched]], np.repeat(edits.row, counts), "break")
        # An unknown token that is touched is edited like any text.
        walls = np.concatenate([[-1], np.delete(walls, touched), [len(tokens)]])
        lows = np.maximum(text.documents.offsets[edits.row], walls[walls.searchsorted(firsts) - 1] + 1)
        highs = np.minimum(text.documents.offsets[edits.row + 1], walls[walls.searchsorted(ends)])
        # A search that reaches the next edit can stop, as their windows will be one. So its time stays linear.
        by_begin, by_end = np.lexsort((edits.begin, edits.row)), np.lexsort((edits.end, edits.row))
        lows[by_begin[1:]] = np.maximum(lows[by_begin[1:]], firsts[by_begin[:-1]])
        highs[by_end[:-1]] = np.minimum(highs[by_end[:-1]], ends[by_end[1:]])
        return lows, highs

    def _word_ends(self, text: Spelled, starts: Int64s, limits: Int64s, step: int) -> Int64s:
        """From each start on in one direction, the first token that follows the end of a word; or else its limit."""
        ends_word, may_follow = self._word_tables
        found, width = starts.copy(), _FIRST_LOOK
        waiting = np.flatnonzero(step * found < step * limits)
        while len(waiting):
            keys = text.keys.take(found[waiting, None] + step * np.arange(width) - [[[1]], [[0]]], mode="clip")
            is_fit = ends_word.take(keys[0], mode="clip") & may_follow.take(keys[1], mode="clip")
            has_one = is_fit.any(axis=1)
            found[waiting] += step * np.where(has_one, is_fit.argmax(axis=1), width)
            waiting, width = waiting[~has_one & (step * found[waiting] < step * limits[waiting])], 2 * width
        return step * np.minimum(step * found, step * limits)

    @cached_property
    def _word_tables(self) -> tuple[Bools, Bools]:
        """For each id, whether it ends in a letter, and whether the tokenizer starts afresh at it after one.

        One more entry says no for the tokens that have keys of their own.
        """
        tokenizer, spellings = self._tokenizer, self._tokenizer.token_bytes
        data = spellings.data.tobytes()
        tokens = [data[begin:end] for begin, end in itertools.pairwise(spellings.offsets.tolist())]
        if isinstance(tokenizer, HuggingFaceTokenizer):
            endings = tuple(each.encode() for each in _endings_beside_added_tokens(tokenizer))
            tables = [list(map(_ends_in_a_letter, tokens)), [token.startswith(endings) for token in tokens]]
        else:  # bytes and characters never merge, so the start of any character will do
            tables = [[True] * len(tokens), [not b"\x80" <= token < b"\xc0" for token in tokens]]
        ends_word, may_follow = (np.append(table & ~self._is_wall, False) for table in tables)
        return ends_word, may_follow

    @cached_property
    def _starts_afresh_after_walls(self) -> bool:
        """Mistral's tokenizer puts a space before a text, but not after a special token. Llama 2's does both."""
        tokenizer = self._tokenizer
        if not isinstance(tokenizer, HuggingFaceTokenizer) or tokenizer.token_bytes.decoding is Decoding.JOINED:
            return True
        probes = tokenizer.encode_exactly(["a", min(tokenizer.special_tokens, default="") + "a"], True)
        return np.array_equal(probes[0], probes[1][-len(probes[0]) :])

    @property
    def _puts_a_space_after_walls(self) -> bool:
        drops_spaces = self._tokenizer.token_bytes.decoding is Decoding.JOINED_BUT_FOR_LEADING_SPACES
        return drops_spaces and self._starts_afresh_after_walls


def _ends_in_a_letter(token: bytes) -> bool:
    """Whether its last character is a letter, by Unicode tables so old that every library agrees with them."""
    if token[-1:].isascii():
        return token[-1:].isalpha()
    last = token.decode(errors="replace")[-1]
    return last.isalpha() and unicodedata.ucd_3_2_0.category(last)[0] == "L"


def _endings_beside_added_tokens(tokenizer: HuggingFaceTokenizer) -> str:
    """`safe_endings`; or none, if an edit could spell an added token that reaches up to the end of a word."""
    endings = safe_endings(tokenizer.parsed)
    added = (token["content"] for token in tokenizer.pipeline["added_tokens"] if not token["special"])
    reaches = re.compile(rf"[^\W\d_](?:[{endings}]|\Z)") if endings else None
    return endings if reaches and not any(map(reaches.search, added)) else ""
