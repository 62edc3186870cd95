"""StarCoder and SmolLM2 split off each digit before GPT-2's pre-tokenizer runs, which gigatoken cannot do.

Their vocabularies join no digit to anything, so digits come out one by one even without that step. It then matters in
one place only: GPT-2 would take the last of several spaces away from the others, to go with the digit that follows.
Such a digit is replaced by a control character, which as an added token has the digit's id and cuts the text there.
"""

import re

import numpy as np

from tokenloom.arrays import Array
from tokenloom.tokenization.definition import PLAIN_TOKEN, Json

_DIGITS = "0123456789"
_FIRST_MARK = 0x0E
_TAKEN = _FIRST_MARK + len(_DIGITS)  # stands for any mark that the text held already
MARKS = "".join(map(chr, range(_FIRST_MARK, _TAKEN + 1)))
_JOINED = re.compile("[Ġ0-9][0-9]+")


def are_never_joined(vocab: dict[str, int]) -> bool:
    return all(digit in vocab for digit in _DIGITS) and not any(map(_JOINED.fullmatch, vocab))


def added_tokens(vocab: dict[str, int], stand_in: int) -> list[Json]:
    """A token for each digit's mark. The last gets the id `stand_in`, which sends its document to the reference."""
    ids = [*(vocab[digit] for digit in _DIGITS), stand_in]
    return [{"id": number, "content": mark} | PLAIN_TOKEN for number, mark in zip(ids, MARKS, strict=True)]


def mark(text: Array) -> None:
    """Replace each digit after two spaces, in place. A needless cut is harmless, so non-ASCII counts as a space."""
    may_be_space = text.view(np.int8) <= ord(" ")
    if (is_mark := text - _FIRST_MARK < len(MARKS)).any():
        text[is_mark] = _TAKEN
    needs_cut = text[2:] - ord("0") < len(_DIGITS)
    needs_cut &= may_be_space[1:-1]
    needs_cut &= may_be_space[:-2]
    text[np.flatnonzero(needs_cut) + 2] -= ord("0") - _FIRST_MARK
