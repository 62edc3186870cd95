"""Which tokens hold given characters of a text, told from the tokens' own bytes.

Most documents spell their text byte for byte, so running sums of the tokens' lengths say where each lies. In the others
(a space put in front, NFC, lower case) the text between the edges is encoded again, to see how much it spells.
"""

import bisect
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, AnyStr

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenloom.arrays import Array, Bools, Int64s, text_buffers
from tokenloom.arrow_buffers import as_arrow, as_flags, looked_up, strings_of
from tokenloom.documents import Documents
from tokenloom.tokenization.base import Encoder, Tokenizer
from tokenloom.tokenization.definition import NFC, steps_of
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer
from tokenloom.tokenization.token_bytes import Decoding, TokenBytes

Edges = Sequence[int]  # ascending places in a text at which a span begins, ends, begins, and so on

_CONTEXT = 128  # characters before a stretch that may change its spelling, such as a special token
_TAIL_BYTES = 8  # before an edge, that may change with what follows it
_CUTTING_STEPS = ("ByteLevel", "Split", "Digits")
_LONGEST_CHARACTER = 4
_REST_OF_CHARACTER = re.compile(b"[\x80-\xbf]{0,3}")


def common_length(one: AnyStr, other: AnyStr) -> int:
    """The length of the start that they share."""
    if other.startswith(one):
        return len(one)
    return bisect.bisect_left(range(len(one)), True, key=lambda last: not other.startswith(one[: last + 1]))


def tokens_within(
    edges: list[Edges], texts: list[str], encoded: Any, documents: Documents, encoder: Encoder, tokenizer: Tokenizer
) -> Bools:
    """For each token of the documents, whether it lies in a span. `encoded` holds the texts as an Arrow array.

    A token that straddles an edge does if one of its characters does: white space aside, unless it is nothing else.
    """
    return tokens_within_bytes(list(map(_in_bytes, texts, edges)), encoded, documents, encoder, tokenizer)


def tokens_within_bytes(
    edges: list[Edges], encoded: Any, documents: Documents, encoder: Encoder, tokenizer: Tokenizer
) -> Bools:
    """The same, for edges that count the bytes of each text."""
    token_bytes = tokenizer.token_bytes
    token_starts = _token_starts(documents.tokens, token_bytes.lengths)
    document_starts = token_starts[documents.offsets]
    is_lossless = np.diff(document_starts) == np.diff(text_buffers(encoded)[1])
    doubtful = np.flatnonzero(is_lossless & _may_gain_bytes(tokenizer, encoded))
    if len(doubtful):
        is_lossless[doubtful] = token_bytes.is_lossless(documents.take(doubtful), encoded.take(as_arrow(doubtful)))
    placed, spelled = list(edges), encoded
    if len(lossy := np.flatnonzero(~is_lossless)):
        wholes = token_bytes.spell(documents.take(lossy))
        lossy_texts = encoded.take(as_arrow(lossy)).to_pylist()
        lossy_edges = list(map(_in_characters, lossy_texts, (edges[index] for index in lossy)))
        moved = _in_spellings(lossy_texts, lossy_edges, wholes.to_pylist(), encoder, token_bytes)
        for index, found in zip(lossy, moved, strict=True):
            placed[index] = found
        sources = np.arange(len(edges))
        sources[lossy] = len(edges) + np.arange(len(lossy))
        spelled = pa.concat_arrays([encoded.view("large_binary"), wholes]).take(as_arrow(sources))
    flat = np.fromiter(itertools.chain.from_iterable(placed), np.int64)
    flat += np.repeat(document_starts[:-1], list(map(len, placed)))
    return _flag_tokens(flat, token_starts, text_buffers(spelled)[0].data)


def _token_starts(tokens: Array, lengths: Int64s) -> Array:
    """Where each token starts in what they all spell, and where the last ends."""
    dtype = np.int32 if len(tokens) * int(lengths.max()) < 1 << 31 else np.int64
    starts = np.zeros(len(tokens) + 1, dtype)
    if len(tokens):  # a sum in place, or into another type, would hold the GIL
        np.cumsum(looked_up(lengths.astype(dtype), tokens), dtype=dtype, out=starts[1:])
    return starts


def _may_gain_bytes(tokenizer: Tokenizer, texts: Any) -> Bools:
    """Which texts may be changed without getting shorter. For the others, equal length shows an exact spelling."""
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return np.ones(len(texts), np.bool_)
    pipeline = tokenizer.pipeline
    splitters, normalizers = steps_of(pipeline, "pre_tokenizer"), steps_of(pipeline, "normalizer")
    only_cuts = all(step["type"] in _CUTTING_STEPS and not step.get("add_prefix_space") for step in splitters)
    is_plain = (
        only_cuts and tokenizer.token_bytes.decoding is Decoding.JOINED and not pipeline["model"].get("unk_token")
    )
    if is_plain and normalizers == [NFC]:
        return ~as_flags(pc.string_is_ascii(texts))
    return np.full(len(texts), not is_plain or bool(normalizers))


def _in_bytes(text: str, edges: Edges) -> Edges:
    if text.isascii():
        return edges
    return list(itertools.accumulate(len(text[a:b].encode()) for a, b in itertools.pairwise([0, *edges])))


def _in_characters(text: str, edges: Edges) -> Edges:
    if text.isascii():
        return edges
    data = text.encode()
    return list(itertools.accumulate(len(data[a:b].decode()) for a, b in itertools.pairwise([0, *edges])))


def _in_spellings(
    texts: list[str], edges: list[Edges], spellings: list[bytes], encoder: Encoder, token_bytes: TokenBytes
) -> list[Edges]:
    """The edges as places in what each text's tokens spell.

    A stretch between edges spells as much as it adds to the spelling of its context. The longest one is not encoded
    again: it spells what the others leave.
    """
    bounds = [[0, *each, len(text)] for text, each in zip(texts, edges, strict=True)]
    longest = [int(np.diff(each).argmax()) for each in bounds]
    windows = []
    for text, each, skipped in zip(texts, bounds, longest, strict=True):
        for number, (begin, end) in enumerate(itertools.pairwise(each)):
            start = max(begin - _CONTEXT, 0)
            windows += [text[start:begin], "" if number == skipped else text[start:end]]
    spelled = iter(token_bytes.spell(encoder.encode(strings_of(windows)).documents).to_pylist())
    placed: list[Edges] = []
    for whole, each, skipped in zip(spellings, bounds, longest, strict=True):
        pairs = [(next(spelled), next(spelled)) for _ in each[1:]]
        sizes = [len(with_stretch) - len(context) for context, with_stretch in pairs]
        sizes[skipped] += len(whole) - sum(sizes)
        # Nothing follows an edge at the very end, so its context cannot have changed.
        contexts = [
            context if edge < each[-1] else b"" for edge, (context, _) in zip(each[1:-1], pairs[1:], strict=True)
        ]
        placed.append(_settled(whole, itertools.accumulate(sizes[:-1]), contexts))
    return placed


def _settled(whole: bytes, places: Iterable[int], contexts: list[bytes]) -> list[int]:
    """The places, where each that fell within a character made of both its sides has moved to before that character."""
    settled = [0]
    for place, context in zip(places, contexts, strict=True):
        tail = context[-_TAIL_BYTES:]
        start = max(place - len(tail), 0)
        settled.append(min(max(start + common_length(tail, whole[start:place]), settled[-1]), len(whole)))
    return settled[1:]


def _flag_tokens(edges: Int64s, token_starts: Array, spelling: memoryview) -> Bools:
    next_tokens = token_starts.searchsorted(edges.astype(token_starts.dtype))  # each at its edge, or the first after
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
