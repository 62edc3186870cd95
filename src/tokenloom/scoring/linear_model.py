"""A learned model: how it scores documents, with NumPy alone, and how it is stored. docs/formats.md has the format.

An output is the mean weight of a document's tokens plus the mean weight of its pairs of tokens. Means do not grow with
length. The weights are whole numbers, so their sums are the same on any machine, however documents are batched.

It sees a document without its markers and templates. Stored models depend on the hashes here, which can never change.
"""

import itertools
import json
import zlib
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from tokenloom import storage
from tokenloom.arrays import Array, Bools, Int64s, offsets_of, scramble, true_spans
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError

_MULTIPLIERS = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B)
_BOUNDARY = np.uint64(2**32 - 1)  # stands for any special token, and for what lies beyond a document's ends

Kind = Literal["probability", "number", "class"]

VERSION = 1
WEIGHT = np.dtype("<i2")
ENOUGH_TOKENS = 32  # the mean of fewer is mostly chance, so such a document is drawn towards the typical score

_CACHED_WEIGHTS = 1 << 16  # the arrays for so many stay in the processor's cache, and their sum fits in 32 bits
_MOST_WEIGHTS = 1 << 24
_REMEDY = "Copy it again, or learn it again."
_SHAPE = {
    "kind": str,
    "classes": [str],
    "bits": int,
    "tokenizer": {"name": str, "fingerprint": str, "vocab_size": int},
    "ignored_ids": [int],
    "template": [int],
    "line_break": (int, None),
    "outputs": [{"centre": float, "scale": float, "bias": float}],
    "report": dict,
}


def buckets_of(tokens: Array, bits: int) -> tuple[Array, Array]:
    """Among `2 ** bits`, the bucket of each token in the lower half, and that of it and the next in the upper half."""
    wide, half = tokens.astype(np.uint32), np.uint32(1 << (bits - 1))
    pairs = wide[:-1] * _MULTIPLIERS[0]
    pairs += wide[1:]
    pairs *= _MULTIPLIERS[1]
    pairs >>= np.uint32(33 - bits)
    pairs += half
    wide &= half - np.uint32(1)
    return wide, pairs


@dataclass(frozen=True)
class Ignored:
    """What is taken out of every document alike, before a model learns from it or scores it."""

    ids: list[int]  # markers and other special tokens
    vocab_size: int  # ids from here on were appended to the tokenizer after the model was learned
    template: list[int]  # hashes of three tokens in a row
    line_break: int | None  # the id that takes the place of what is taken from mid-text, so that turns read as lines

    def taken_from(self, documents: Documents) -> Documents:
        tokens, plain = documents.tokens, self._plain_ids
        if not len(tokens) or (not self.template and int(tokens.min()) in plain and int(tokens.max()) in plain):
            return documents
        is_ignored = self._is_special(tokens)
        if self.template:
            is_middle = np.isin(self.triples_in(documents), np.array(self.template, np.uint64))
            is_ignored |= is_middle
            has_next = ~_is_last(documents)[:-1]
            is_ignored[1:] |= is_middle[:-1] & has_next
            is_ignored[:-1] |= is_middle[1:] & has_next
        if self.line_break is not None and len(gaps := _inner_gaps(is_ignored, documents)):
            tokens = tokens.astype(np.uint32)
            tokens[gaps], is_ignored[gaps] = self.line_break, False
        before = np.flatnonzero(is_ignored).searchsorted(documents.offsets)
        return Documents(tokens[~is_ignored], offsets_of(documents.lengths - np.diff(before)))

    def triples_in(self, documents: Documents) -> Array:
        """For each token, a hash of it and its two neighbours. It has 53 bits, which any reader of JSON keeps."""
        middle = np.where(self._is_special(documents.tokens), _BOUNDARY, documents.tokens.astype(np.uint64))
        is_last = _is_last(documents)
        after = np.where(is_last, _BOUNDARY, np.roll(middle, -1))
        before = np.roll(np.where(is_last, _BOUNDARY, middle), 1)
        return scramble(scramble(before << np.uint64(32) | middle) + after) >> np.uint64(11)

    def _is_special(self, tokens: Array) -> Bools:
        is_special: Bools = self._table.take(tokens, mode="clip")
        return is_special

    @cached_property
    def _table(self) -> Bools:
        table = np.zeros(self.vocab_size + 1, np.bool_)
        table[[*self.ids, self.vocab_size]] = True
        return table

    @cached_property
    def _plain_ids(self) -> range:
        """The longest range in which none is special. Most text keeps within it, and is spared the look-up."""
        special = [-1, *np.flatnonzero(self._table).tolist()]
        return max((range(low + 1, high) for low, high in itertools.pairwise(special)), key=len)


def _inner_gaps(is_ignored: Bools, documents: Documents) -> Int64s:
    """The first token of each ignored stretch that has text of one document on both sides."""
    begins, ends = true_spans(is_ignored).T
    is_inner = documents.offsets.searchsorted(begins) == documents.offsets.searchsorted(ends, "right")
    gaps: Int64s = begins[is_inner]
    return gaps


def _is_last(documents: Documents) -> Bools:
    is_last = np.zeros(len(documents.tokens), np.bool_)
    is_last[documents.offsets[1:][documents.is_filled()] - 1] = True
    return is_last


@dataclass(frozen=True)
class Output:
    """Turns a mean weight into a number, or into log odds: `(mean - centre) * scale + bias`."""

    centre: float
    scale: float
    bias: float


@dataclass(frozen=True)
class LinearModel:
    kind: Kind
    classes: list[str]  # one for each output, if it tells classes apart
    tokenizer: dict[str, Any]  # name, fingerprint, vocab_size
    ignored: Ignored
    weights: Array  # a row for each bucket, and a column for each output
    outputs: list[Output]
    report: dict[str, Any]  # how it was learned, and how good it is

    def predict(self, documents: Documents) -> Array:
        """A row for each document: its number, its probability, or that of each class. NaN if it has no text."""
        content = self.ignored.taken_from(documents)
        centres, scales, biases = np.array([[each.centre, each.scale, each.bias] for each in self.outputs]).T
        values: Array = deviations(self.weights, centres, content) * scales + biases
        if self.kind != "number":
            values = np.exp(-np.logaddexp(0, -values))
        if self.kind == "class":
            values /= values.sum(axis=1, keepdims=True)
        values[~content.is_filled()] = np.nan
        return values

    def to_bytes(self) -> bytes:
        header = {
            "version": VERSION,
            "kind": self.kind,
            "classes": self.classes,
            "bits": _bits_of(self.weights),
            "tokenizer": self.tokenizer,
            "ignored_ids": self.ignored.ids,
            "template": self.ignored.template,
            "line_break": self.ignored.line_break,
            "outputs": list(map(asdict, self.outputs)),
            "report": self.report,
        }
        return json.dumps(header).encode() + b"\n" + zlib.compress(self.weights.astype(WEIGHT).tobytes(), 1)

    @classmethod
    def from_bytes(cls, place: str, content: bytes) -> Self:
        """`place` is for errors."""
        line, _, packed = content.partition(b"\n")
        header = storage.parse_json(place, line, VERSION, _SHAPE, _REMEDY)
        try:
            outputs = [Output(**each) for each in header["outputs"]]
            stored = zlib.decompressobj().decompress(packed, _MOST_WEIGHTS * WEIGHT.itemsize)
            weights = np.frombuffer(stored, WEIGHT).reshape(1 << header["bits"], len(outputs))
        except (zlib.error, TypeError, ValueError, OverflowError) as error:
            raise TokenloomError(f"{place}: damaged ({error}). {_REMEDY}") from error
        vocab_size = header["tokenizer"]["vocab_size"]
        ignored = Ignored(header["ignored_ids"], vocab_size, header["template"], header["line_break"])
        return cls(header["kind"], header["classes"], header["tokenizer"], ignored, weights, outputs, header["report"])


def bits_for(num_outputs: int) -> int:
    """So that one output's weights fit in the processor's cache. A model of very many classes has fewer buckets."""
    return min(19, (_MOST_WEIGHTS // num_outputs).bit_length() - 1)


def deviations(weights: Array, centres: Array, content: Documents) -> Array:
    """For each document and output, how far its mean weight lies above the centre."""
    lengths = content.lengths[:, None]
    of_tokens, of_pairs = _sums(weights, content)
    means = of_tokens / np.maximum(lengths, 1) + of_pairs / np.maximum(lengths - 1, 1)
    result: Array = (means - centres) * trust_in(lengths)
    return result


def trust_in(lengths: Int64s) -> Array:
    return np.minimum(lengths / ENOUGH_TOKENS, 1)


def _bits_of(weights: Array) -> int:
    return len(weights).bit_length() - 1


def _sums(weights: Array, content: Documents) -> Array:
    """The sums of the weights of each document's tokens, and those of its pairs."""
    sums = np.zeros((2, len(content), weights.shape[1]), np.int64)
    filled = np.flatnonzero(content.is_filled())
    begins, lasts = content.offsets[filled], content.offsets[filled + 1] - 1
    step = max(_CACHED_WEIGHTS // weights.shape[1], 1 << 10)
    for first in range(0, len(content.tokens), step):
        tokens = content.tokens[first : first + step + 1]
        count = min(step, len(tokens))
        if len(tokens) == count:  # the last of all has no successor, and its pair is left out below
            tokens = np.append(tokens, tokens[-1])
        buckets = buckets_of(tokens, _bits_of(weights))
        of_tokens, of_pairs = (weights.take(each[:count], axis=0, mode="wrap") for each in buckets)  # the quickest mode
        low, high = lasts.searchsorted(first), begins.searchsorted(first + count)
        of_pairs[lasts[low : lasts.searchsorted(first + count)] - first] = 0
        starts = np.maximum(begins[low:high] - first, 0)
        for totals, taken in zip(sums, (of_tokens, of_pairs), strict=True):
            totals[filled[low:high]] += np.add.reduceat(taken, starts, dtype=np.int32)
    return sums
