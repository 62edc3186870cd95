"""What every shard reader offers. Opening reads a header; nothing is done per document until it is asked for."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.arrays import Bools, Int64s, digest
from tokenloom.errors import TokenloomError
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.shards.description import Description
from tokenloom.storage.random_access import Access, Allowance, StoredArray, StoredFile

MASKED, CHOSEN, REJECTED = "loss_masking_spans", "chosen_spans", "rejected_spans"
INT32, INT64 = np.dtype("<i4"), np.dtype("<i8")

_SMALL_INDEX_DOCUMENTS = 1 << 17
_SMALL_INDEXES = Allowance(lambda: 256 << 20)
_FINGERPRINT_BLOCKS, _FINGERPRINT_TOKENS = 3, 1024


@dataclass(frozen=True)
class OpenOptions:
    access: Access = Access()  # noqa: RUF009
    dtype: str | None = None  # for files that do not record their token width
    loss_mask_path: str | None = None


class FileVersion(NamedTuple):
    file_id: object  # the same by whichever link the file is reached
    version: str

    @classmethod
    def of(cls, array: StoredArray) -> Self:
        entry = storage.stat(array.file.path)
        return cls(storage.file_id(array.file.path), entry.version if entry else "")


class ContentKey(NamedTuple):
    """Tells whether two open shards are the same data. It is never stored.

    It is the shard's fingerprint, and each file whose content that does not cover. Only our own cover all tokens.
    """

    fingerprint: str
    tokens: FileVersion | None = None
    mask: FileVersion | None = None


def damaged(path: str, what: str) -> TokenloomError:
    return TokenloomError(f"{path}: cut off or damaged ({what}). Copy it again, or prepare it again.")


class Shard(PicklesLightly, ABC):
    format: str
    path: str  # as a config names it
    stem: str  # what the names of its files start with
    tokens: StoredArray
    num_documents: int
    description: Description | None = None  # only shards that we wrote have one
    description_checksum = ""  # the XXH3 of the file that it was read from
    tokenizer_name: str | None = None  # where another tool recorded one
    needs_dtype = False  # its files do not say how wide a token is
    suits_megatron = False
    span_names: tuple[str, ...] = ()
    mask_bytes: StoredArray | None = None  # a byte per token
    mask_bits: StoredArray | None = None  # a bit per token, lowest first
    named_mask: StoredArray | None = None  # the `mask_bytes` of a config's `loss_mask_path`

    @abstractmethod
    def __init__(self, path: str, options: OpenOptions) -> None: ...

    def __eq__(self, other: object) -> bool:
        """Two loads of one shard are equal, so a dataset is the same whether it was loaded whole or put together."""
        if self is other or not isinstance(other, Shard) or type(other) is not type(self) or other.path != self.path:
            return self is other
        return (other.description_checksum, other.content_key) == (self.description_checksum, self.content_key)

    def __hash__(self) -> int:
        return hash(self.path)

    @classmethod
    def recognises(cls, path: str, options: OpenOptions) -> bool:
        """Whether a file with one of this format's suffixes is in this format."""
        return True

    def open_side_files(self, files: Mapping[str, Any]) -> None:
        """Open what we wrote beside the shard because its format has no place for it. Its description lists `files`."""

    @property
    def stored_files(self) -> list[StoredFile]:
        """The files that tokens, bounds, masks and spans are read from."""
        return [self.tokens.file]

    @property
    def num_tokens(self) -> int:
        return self.tokens.count

    @abstractmethod
    def _read_offsets(self, documents: Int64s) -> Int64s:
        """The first token of each document, for documents above 0 and below `num_documents`."""

    def _read_offset_range(self, first: int, end: int) -> Int64s:
        """`_read_offsets` of documents `[first, end)`, which a format may read in one piece."""
        return self._read_offsets(np.arange(first, end))

    def _read_spans(self, name: str) -> tuple[Int64s, Int64s]:
        """Running span counts per document, and all `[begin, end)` pairs, each within its document."""
        raise KeyError(name)

    def offsets(self, documents: Int64s) -> Int64s:
        """The first token of each document; `num_documents` stands for the end."""
        if self._small_index is not None:
            return self._small_index[documents]
        return self._checked_offsets(documents)

    def offset_range(self, first: int, end: int) -> Int64s:
        """The bounds of documents `[first, end)`."""
        if self._small_index is not None:
            return self._small_index[first : end + 1].copy()
        offsets = np.full(end + 1 - first, self.num_tokens)
        low, high = max(first, 1), min(end + 1, self.num_documents)
        offsets[: low - first] = 0
        if low < high:
            offsets[low - first : high - first] = self._read_offset_range(low, high)
        return self._ascending(self._inside(offsets))

    def document_at(self, positions: Int64s) -> Int64s:
        """The document that holds each token."""
        if self._small_index is not None:
            return self._small_index.searchsorted(positions, "right") - 1
        return bisected(self._checked_offsets, self.num_documents, positions)

    @lazy
    def _small_index(self) -> Int64s | None:
        if self.num_documents > _SMALL_INDEX_DOCUMENTS or not _SMALL_INDEXES.claim(self, 8 * self.num_documents):
            return None
        return self._ascending(self._checked_offsets(np.arange(self.num_documents + 1)))

    def _checked_offsets(self, documents: Int64s) -> Int64s:
        offsets = np.where(documents > 0, self.num_tokens, 0)
        inner = (documents > 0) & (documents < self.num_documents)
        if inner.any():
            offsets[inner] = self._read_offsets(documents[inner])
        return self._inside(offsets)

    def _inside(self, offsets: Int64s) -> Int64s:
        if offsets.min(initial=0) < 0 or offsets.max(initial=0) > self.num_tokens:
            raise damaged(self.path, "its index points outside its tokens")
        return offsets

    def _ascending(self, offsets: Int64s) -> Int64s:
        if (offsets[1:] < offsets[:-1]).any():
            raise damaged(self.path, "its index runs backwards")
        return offsets

    def check_index(self) -> None:
        """Read all of the index, and raise if it contradicts itself."""
        self.offset_range(0, self.num_documents)
        _ = self._span_tables

    @property
    def has_loss_mask(self) -> bool:
        return MASKED in self.span_names or self.mask_bytes is not None or self.mask_bits is not None

    def loss_mask(self, begin: int, end: int) -> Bools:
        """For tokens `[begin, end)`: True where loss is taken."""
        if self.mask_bits is not None:
            bits = np.unpackbits(self.mask_bits.slice(begin // 8, (end + 7) // 8), bitorder="little")
            return bits[begin % 8 :][: end - begin].view(np.bool_)
        if self.mask_bytes is not None:
            return self.mask_bytes.slice(begin, end).astype(np.bool_)
        mask = np.ones(end - begin, np.bool_)
        if MASKED in self.span_names:
            begins, ends = self._masked_tokens
            near = slice(np.searchsorted(ends, begin, "right"), np.searchsorted(begins, end))
            for first, last in zip(begins[near].tolist(), ends[near].tolist(), strict=True):
                mask[max(first - begin, 0) : last - begin] = False
        return mask

    def expect(self, starts: Int64s, lengths: Int64s) -> None:
        """Say that these scattered runs of tokens are about to be read, with their masks."""
        ends = starts + lengths
        self.tokens.expect(starts, ends)
        if self.mask_bits is not None:
            self.mask_bits.expect(starts // 8, (ends + 7) // 8)
        elif self.mask_bytes is not None:
            self.mask_bytes.expect(starts, ends)

    def spans(self, name: str, document: int) -> Int64s:
        counts, pairs = self._span_tables[name]
        return pairs[counts[document] : counts[document + 1]].copy()

    @property
    def holds_pairs(self) -> bool:
        """Whether each document is a preference pair: a prompt and its chosen answer, then it and the rejected one."""
        return self.description is not None and self.description.pairs

    @property
    def has_rejected_answers(self) -> bool:
        """Whether it holds pairs, of ours or of Fast-LLM's. Its files record no more of them than their spans."""
        return REJECTED in self.span_names

    @property
    def holds_prompts(self) -> bool:
        """Whether each document is a prompt for the model to answer. None of its tokens takes loss."""
        return self.description is not None and self.description.prompts

    @property
    def kind(self) -> str:
        """What it holds, as messages say it. No trainer takes two kinds at once."""
        return "preference pairs" if self.holds_pairs else "prompts" if self.holds_prompts else "other documents"

    def pair_bounds(self, documents: Int64s) -> Int64s:
        """Where the rejected half of each of these pairs starts, counted from the start of its document."""
        counts, pairs = self._span_tables[CHOSEN]
        ends: Int64s = pairs[counts[documents], 1]
        return ends

    @lazy
    def _span_tables(self) -> dict[str, tuple[Int64s, Int64s]]:
        lengths, tables = np.diff(self.offset_range(0, self.num_documents)), {}
        for name in self.span_names:
            counts, pairs = self._read_spans(name)
            if counts[0] or counts[-1] != len(pairs) or (np.diff(counts) < 0).any():
                raise damaged(self.path, f"the counts of its {name} do not add up")
            if (pairs[:, 0] < 0).any() or (pairs[:, 1] < pairs[:, 0]).any():
                raise damaged(self.path, f"one of its {name} runs backwards")
            if self.holds_pairs and name != MASKED and (np.diff(counts) != 1).any():
                raise damaged(self.path, f"it holds pairs, but not one of {name} for each")
            tables[name] = counts, np.minimum(pairs, np.repeat(lengths, np.diff(counts))[:, None])
        return tables

    @lazy
    def _masked_tokens(self) -> tuple[Int64s, Int64s]:
        """Ascending begins and ends, in the shard's tokens, that cover what the masking spans cover."""
        counts, pairs = self._span_tables[MASKED]
        pairs = pairs + np.repeat(self.offset_range(0, self.num_documents)[:-1], np.diff(counts))[:, None]
        pairs = pairs[np.argsort(pairs[:, 0], kind="stable")]
        return pairs[:, 0].copy(), np.maximum.accumulate(pairs[:, 1])

    @lazy
    def fingerprint(self) -> str:
        """Keys the shuffle, wherever the shard lies. For another tool's shard: its sizes and a few fixed blocks."""
        if self.description:
            return self.description.fingerprint
        return digest([self.tokens.dtype.name, self.num_documents, self.num_tokens, sampled_checksum(self.tokens)])

    @lazy
    def content_key(self) -> ContentKey:
        """Equal for two shards if, and only if, they are known to be the same data."""
        mask = None if self.named_mask is None else FileVersion.of(self.named_mask)
        return ContentKey(self.fingerprint, None if self.description else FileVersion.of(self.tokens), mask)


class Header(PicklesLightly):
    """Reads a file's few fixed fields, from the bytes already fetched where it can."""

    def __init__(self, path: str, access: Access, length: int = 4096) -> None:
        self.file, self._length = StoredFile.open(path, access), length

    @lazy
    def head(self) -> bytes:
        return self.file.fetch(0, min(self._length, self.file.size))

    def bytes_at(self, offset: int, length: int) -> bytes:
        if offset < 0 or offset + length > self.file.size:
            raise damaged(self.file.path, f"it points to byte {offset + length:,} of {self.file.size:,}")
        if offset + length <= len(self.head):
            return self.head[offset : offset + length]
        return self.file.read(offset, length)

    def integer_at(self, offset: int, width: int) -> int:
        return int.from_bytes(self.bytes_at(offset, width), "little", signed=True)

    def array(self, offset: int, dtype: np.dtype[Any], count: int) -> StoredArray:
        return StoredArray(self.file, offset, dtype, count)


def byte_mask(path: str, shard: Shard) -> StoredArray:
    file = StoredFile.open(path, shard.tokens.file.access)
    if file.size != shard.num_tokens:
        raise damaged(path, f"it has {file.size:,} bytes for {shard.num_tokens:,} tokens")
    return StoredArray(file, 0, np.dtype("u1"), file.size)


def bisected(offsets: Callable[[Int64s], Int64s], num_documents: int, positions: Int64s) -> Int64s:
    """The document that holds each token. By hand, as `np.searchsorted` would copy the whole of a misaligned index."""
    found, span = np.zeros_like(positions), num_documents
    while span > 1:
        half = span // 2
        found += half * (offsets(found + half) <= positions)
        span -= half
    return found


def sampled_checksum(array: StoredArray) -> str:
    """Of a few fixed blocks, for a file that is too large to read on opening and has no checksum of its own."""
    last = max(array.count - _FINGERPRINT_TOKENS, 0)
    starts = [last * block // (_FINGERPRINT_BLOCKS - 1) for block in range(_FINGERPRINT_BLOCKS)]
    blocks = [array.read(start, min(start + _FINGERPRINT_TOKENS, array.count)) for start in starts]
    return xxhash.xxh3_64_hexdigest(np.concatenate(blocks).tobytes())


def whole(array: StoredArray) -> Int64s:
    return array.slice(0, array.count).astype(np.int64)


class ShardLayout(ABC):
    """How a format lays out a shard that is being written."""

    suffixes: tuple[str, ...]  # of the files that it may write; the first holds the tokens
    named_by = ""  # the suffix by which a config names the shard
    preamble = b""  # what stands before the tokens

    @staticmethod
    @abstractmethod
    def finish(
        tokens: storage.NewFile, dtype: np.dtype[Any], lengths: Int64s, mask: bytes | None, spans: dict[str, Any]
    ) -> dict[str, bytes]:
        """Complete the file of tokens, and return the other files by suffix. `mask` is bits, lowest first."""
