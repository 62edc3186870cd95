"""Which tokens hold given characters of a text, told from the tokens' own bytes.

Most documents spell their text byte for byte, so running sums of the tokens' lengths say where each lies. In the others
(a space put in front, NFC, lower case) the text up to each edge is encoded again, to see how much it spells.
"""

import bisect
import itertools
import re
from collections.abc import Sequence
from typing import Any, AnyStr

import numpy as np

from tokenloom.arrays import Bools, Int64s, text_buffers
from tokenloom.arrow_buffers import as_arrow, as_flags, strings_of, strings_over
from tokenloom.documents import Documents
from tokenloom.tokenization.base import Encoder
from tokenloom.tokenization.token_bytes import TokenBytes

Edges = Sequence[int]  # ascending places in a text at which a span begins, ends, begins, and so on

_CONTEXT = 128  # characters before a stretch that may change its spelling, such as a special token
_LONGEST_CHARACTER = 4
_REST_OF_CHARACTER = re.compile(b"[\x80-\xbf]{0,3}")


def common_length(one: AnyStr, other: AnyStr) -> int:
    """The length of the start that they share."""
    if other.startswith(one):
        return len(one)
    return bisect.bisect_left(range(len(one)), True, key=lambda last: not other.startswith(one[: last + 1]))


def tokens_within(
    edges: list[Edges], texts: list[str], encoded: Any, documents: Documents, encoder: Encoder, token_bytes: TokenBytes
) -> Bools:
    """For each token of the documents, whether it lies in a span. `encoded` holds the texts as an Arrow array.

    A token that straddles an edge does if one of its characters does: white space aside, unless it is nothing else.
    """
    import pyarrow.compute as pc

    tokens = strings_over(token_bytes.data, token_bytes.offsets).take(as_arrow(documents.tokens))
    spelling, token_starts = text_buffers(tokens)
    document_starts = token_starts[documents.offsets]
    spelled = strings_over(spelling, document_starts).view("large_binary")
    lossy = np.flatnonzero(~as_flags(pc.equal(spelled, encoded.view("large_binary")))).tolist()
    placed = list(map(_in_bytes, texts, edges))
    for index, found in zip(lossy, _respell([(texts[k], edges[k]) for k in lossy], encoder, token_bytes), strict=True):
        whole = spelled[index].as_py()
        placed[index] = _placed_in(whole, found) + [len(whole)] * (len(edges[index]) - len(found))
    flat = np.fromiter(itertools.chain.from_iterable(placed), np.int64)
    flat += np.repeat(document_starts[:-1], list(map(len, placed)))
    return _flag_tokens(flat, token_starts, spelling.data)


def _in_bytes(text: str, edges: Edges) -> Edges:
    if text.isascii():
        return edges
    return list(itertools.accumulate(len(text[a:b].encode()) for a, b in itertools.pairwise([0, *edges])))


def _respell(texts: list[tuple[str, Edges]], encoder: Encoder, token_bytes: TokenBytes) -> list[list[bytes]]:
    """For each text, what each stretch up to an edge spells. Edges at the very end need no such work."""
    stretches = [
        [(begin, end) for begin, end in itertools.pairwise([0, *edges]) if end < len(text)] for text, edges in texts
    ]
    windows = [
        text[max(begin - _CONTEXT, 0) : stop]
        for (text, _), each in zip(texts, stretches, strict=True)
        for begin, end in each
        for stop in (begin, end)
    ]
    spelled = token_bytes.spell(encoder.encode(strings_of(windows)).documents).to_pylist() if windows else []
    pairs = zip(spelled[::2], spelled[1::2], strict=True)
    added = (longer[common_length(context, longer) :] for context, longer in pairs)
    return [list(itertools.islice(added, len(each))) for each in stretches]


def _placed_in(whole: bytes, stretches: list[bytes]) -> list[int]:
    """Where each stretch ends. If a character is made of both sides of an edge, the stretch ends before it."""
    ends, place = [], 0
    for stretch in stretches:
        place += common_length(stretch, whole[place : place + len(stretch)])
        ends.append(place)
    return ends


def _flag_tokens(edges: Int64s, token_starts: Int64s, spelling: memoryview) -> Bools:
    next_tokens = np.searchsorted(token_starts, edges)  # each the first that starts at the edge or after it
    is_span = np.arange(len(edges) + 1) % 2 == 1
    flags = np.repeat(is_span, np.diff(next_tokens, prepend=0, append=len(token_starts) - 1))
    straddling = np.unique(next_tokens[token_starts[next_tokens] != edges]) - 1
    begins, ends, listed = token_starts[straddling].tolist(), token_starts[straddling + 1].tolist(), edges.tolist()
    flags[straddling] = [_is_within(begin, end, listed, spelling) for begin, end in zip(begins, ends, strict=True)]
    return flags


def _is_within(begin: int, end: int, edges: list[int], spelling: memoryview) -> bool:
    first, last = bisect.bisect_right(edges, begin), bisect.bisect_left(edges, end)
    # A token may start or end in mid-character, and then holds that character.
    earliest = max(begin - _LONGEST_CHARACTER + 1, 0)
    while begin > earliest and spelling[begin] >> 6 == 0b10:
        begin -= 1
    if rest := _REST_OF_CHARACTER.match(spelling, end):
        end = rest.end()
    sides = ["", ""]  # its characters outside the spans, and within them
    for number, (start, stop) in enumerate(itertools.pairwise([begin, *edges[first:last], end]), start=first):
        sides[number % 2] += str(spelling[start:stop], "utf-8", "replace")
    outside, within = sides
    return bool(within.strip() or (within and not outside.strip()))
