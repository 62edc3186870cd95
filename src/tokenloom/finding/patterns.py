"""Find regular expressions in decoded text, with RE2, which never backtracks.

Arrow's copy of RE2 tells which texts of a batch hold a match, in one call. It gives no offsets, so those texts are
then searched one by one through RE2's own binding.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import re2

from tokenloom.arrays import Int64s
from tokenloom.arrow_buffers import holds, strings_of
from tokenloom.errors import TokenloomError
from tokenloom.spans import Spans
from tokenloom.tokenization.text_map import Texts

_JOINED_BYTES = 2000  # of phrases that are tried as one pattern. A far larger one would overflow RE2's cache of states
# What people bring from other dialects, by how RE2 refuses it.
_LACKING = {
    r"operator: \(\?<?[=!]|group: \(\?<[=!]": r"RE2 has no lookahead or lookbehind. Use \b, or match that text too",
    r"sequence: \\[1-9kg]|operator: \(\?P=?$": "RE2 has no backreferences. Write out the alternatives",
    r"operator: (\(\?>|.+\+$)": "RE2 has no possessive repeats or atomic groups, and needs none. Use plain ones",
    r"size: \{": "RE2 repeats at most 1,000 times. Use + or *",
    r"sequence: \\[uU]": r"RE2 writes a code point as \x{20AC}",
    r"sequence: \\Z": r"RE2 writes the end of the text as \z",
}


class Patterns:
    """Regular expressions, and phrases whose case does not count, each by its number."""

    def __init__(self, patterns: dict[int, str], phrases: dict[int, str], ignore_case: bool) -> None:
        flags = "(?i)" if ignore_case else ""
        for pattern in patterns.values():
            _check(pattern, flags)
        literals = {number: re2.escape(phrase) for number, phrase in phrases.items()}
        self._patterns = {number: flags + pattern for number, pattern in (patterns | literals).items()}
        # Each group has a pattern that matches wherever one of its members does.
        self._groups = [(self._patterns[number], [number]) for number in patterns]
        sizes = itertools.accumulate(len(phrase.encode()) for phrase in phrases.values())
        for _, group in itertools.groupby(zip(sizes, phrases, strict=True), lambda each: each[0] // _JOINED_BYTES):
            numbers = [number for _, number in group]
            self._groups.append((flags + "|".join(literals[number] for number in numbers), numbers))

    def suspects(self, texts: pa.Array) -> Int64s:
        """The texts that hold any of them."""
        return np.flatnonzero(np.any([holds(texts, pattern) for pattern, _ in self._groups], axis=0))

    def matches(self, texts: Texts) -> Iterator[tuple[int, Spans]]:
        """For each pattern the bytes of its matches, which do not overlap and are not empty."""
        data, offsets = texts.data.data, texts.offsets.tolist()
        for any_of_them, numbers in self._groups:
            is_alone = len(self._patterns) == 1  # then `suspects` has already picked these texts for it
            suspects = range(len(offsets) - 1) if is_alone else np.flatnonzero(holds(texts.texts, any_of_them)).tolist()
            for number in numbers if suspects else ():
                compiled = _compiled(self._patterns[number])
                found = (
                    (row, *match.span())
                    for row in suspects
                    for match in compiled.finditer(data[offsets[row] : offsets[row + 1]])
                )
                rows, begins, ends = np.fromiter(itertools.chain.from_iterable(found), np.int64).reshape(-1, 3).T
                spans = Spans.of(rows, begins, ends, len(offsets) - 1)
                yield number, spans.where(spans.ends > spans.begins)


def _compiled(pattern: str) -> Any:
    """It is cheap to call again, since the binding caches the latest patterns."""
    options = re2.Options()
    options.log_errors, options.never_capture = False, True  # to place groups takes a far slower engine
    return re2.compile(pattern.encode(), options)


def _check(pattern: str, flags: str) -> None:
    try:
        _compiled(pattern)  # so that the error quotes no flags of ours
        matches_nothing = _compiled(flags + pattern).fullmatch(b"")
        holds(strings_of([""]), flags + pattern)
    except (re2.error, pa.ArrowInvalid) as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        advice = next((advice for sign, advice in _LACKING.items() if re.search(sign, reason)), None)
        advice = advice or "Mend it by RE2's syntax, or give text that is to be found as it stands as a phrase"
        raise TokenloomError(f"`regex`: cannot use {pattern:.200} ({reason:.200}). {advice}.") from None
    if matches_nothing:
        raise TokenloomError(
            f"`regex`: {pattern:.200} matches an empty text, and a match must have a character at least. "
            "Write + in place of *, or leave out a ? or an empty alternative."
        )
