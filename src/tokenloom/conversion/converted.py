"""What is written again: a dataset's documents, or the samples that a run draws from it, each as a document."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import digest
from tokenloom.display import percent
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError
from tokenloom.hazards import Hazard
from tokenloom.lazy import PicklesLightly, lazy
from tokenloom.sampling.sample_order import Order
from tokenloom.shards.base import MASKED, Shard
from tokenloom.tree.exclusions import without_excluded
from tokenloom.tree.node import Node
from tokenloom.tree.table import DocumentTable

_WEIGHT_TOLERANCE = 0.01  # relative; weights that people work out from sizes are rounded


class Converted(PicklesLightly, ABC):
    num_documents: int
    version: str  # changes whenever a document does
    # The version as 0.2 worked it out, to finish a folder that it began. None where it would miss a difference.
    version_in_old_plans: str | None
    has_loss_mask: bool
    span_names: list[str]

    def __init__(self, node: Node) -> None:
        self.node, self.name, common = node, node.name, node.stream.dtype
        self.dtype = "uint16" if common == np.uint8 else common.name if common.itemsize <= 2 else "int32"

    @abstractmethod
    def offset(self, document: int) -> int:
        """How many tokens come before this document."""

    @abstractmethod
    def _document_at(self, position: int) -> int: ...

    @abstractmethod
    def _read(self, first: int, end: int) -> Documents: ...

    @abstractmethod
    def table(self, first: int, end: int, names: list[str] | None = None) -> pa.Table:
        """The columns of documents `[first, end)`."""

    @property
    @abstractmethod
    def kept_columns(self) -> list[str]:
        """The columns to store: those that a prepared folder does not compute for itself."""

    def read(self, first: int, end: int) -> Documents:
        documents = self._read(first, end)
        tokens, limits = documents.tokens, np.iinfo(self.dtype)
        if len(tokens) and not limits.min <= int(tokens.min()) <= int(tokens.max()) <= limits.max:
            raise TokenloomError(f"The id {tokens.max():,} does not fit {self.dtype}. Check `dtype`.")
        return documents

    def ranges(self, first: int, end: int, most_tokens: int) -> Iterator[tuple[int, int]]:
        """Documents `[first, end)`, cut into ranges of up to so many tokens, or of one longer document."""
        last_token = self.offset(end)
        while first < end:
            limit = self.offset(first) + most_tokens
            stop = end if limit >= last_token else max(self._document_at(limit), first + 1)
            yield first, stop
            first = stop


class AllDocuments(Converted):
    def __init__(self, node: Node) -> None:
        included = without_excluded(node)
        super().__init__(included)
        self._stream = included.stream
        self.num_documents, self.version = included.num_documents, node.identity.key
        has_evidence = any(each.selection and each.selection.evidence for each in node.selections())
        old = digest([node.stream.fingerprint, list(map(_content_version, node.shards))])
        is_beyond_old = has_evidence or node.stream.is_edited or included.stream is not node.stream
        self.version_in_old_plans = None if is_beyond_old else old
        self.has_loss_mask = node.stream.has_loss_mask
        self.span_names = sorted({name for shard in node.shards for name in shard.span_names} - {MASKED})

    def offset(self, document: int) -> int:
        return int(self._stream.offsets(np.array([document]))[0])

    def _document_at(self, position: int) -> int:
        return int(self._stream.document_at(np.array([position]))[0])

    def _read(self, first: int, end: int) -> Documents:
        return self._stream.read(first, end)

    @lazy
    def _table(self) -> DocumentTable:
        return DocumentTable(self.node)

    def table(self, first: int, end: int, names: list[str] | None = None) -> pa.Table:
        return self._table.rows(np.arange(first, end), names)

    @property
    def kept_columns(self) -> list[str]:
        return self._table.stored_names


class DrawnSamples(Converted):
    """Each sample is a document of `seq_len + 1` tokens, masked where it has padding or takes no loss."""

    def __init__(self, node: Node, order: Order, num_samples: int) -> None:
        super().__init__(node)
        if any(shard.holds_pairs for shard in node.shards):
            raise TokenloomError(f'"{node.name}" holds preference pairs, whose bounds rows lose. Leave `tokens` out.')
        self._order, self._width = order, order.seq_len + 1
        self.num_documents, self.span_names, mix = num_samples, [], order.mix
        self.has_loss_mask = bool(order.packing != "concat" or mix.exclusions or node.stream.has_loss_mask)
        sources = [
            [each.name, each.stream.fingerprint, each.seed, each.first_shuffled_epoch, each.overlong]
            for each in mix.sources
        ]
        steering = [repr(mix.stages), [[tokens, stream.fingerprint] for tokens, stream in mix.exclusions]]
        sizes = [order.seq_len, order.window, order.seed, order.shuffle, order.packing, order.overlong, num_samples]
        sizes += [each.num_untrained for each in order.layout.packed.values() if each.num_untrained]  # dropped
        sizes += ["in groups"] if order.drawing.grouped else []
        self.version = digest([node.identity.key, sizes, order.packings, order.pad_documents_to, order.keep_untrained])
        old = digest([sources, steering, sizes, list(map(_content_version, node.shards))])
        is_beyond_old = order.pad_documents_to or order.keep_untrained or node.stream.is_edited
        self.version_in_old_plans = None if is_beyond_old else old

    def offset(self, document: int) -> int:
        return document * self._width

    def _document_at(self, position: int) -> int:
        return position // self._width

    def _read(self, first: int, end: int) -> Documents:
        rows = self._order.rows(np.arange(first, end))
        mask = None if rows.untrained is None else ~rows.untrained.ravel()
        return Documents(rows.tokens.ravel(), np.arange(end - first + 1) * self._width, mask)

    def table(self, first: int, end: int, names: list[str] | None = None) -> pa.Table:
        sources = pa.array([source.name for source in self._order.mix.sources], pa.string())
        return pa.table({"source": sources.take(self._order.rows(np.arange(first, end)).sources)})

    @property
    def kept_columns(self) -> list[str]:
        return ["source"]


def lost_weights(node: Node, remedy: str) -> Iterator[Hazard]:
    """A hazard if a blend's weights differ from its sources' sizes, which are all that a written copy keeps."""
    mix = node.mix()
    for _, weights in mix.stages:
        for source, weight in zip(mix.sources, weights, strict=True):
            tokens = source.stream.num_tokens * len(source.first_documents)
            if not math.isclose(tokens, weight * node.num_tokens, rel_tol=_WEIGHT_TOLERANCE):
                yield Hazard(
                    "ignored-weights",
                    f'"{node.name}" gives "{source.name}" {percent(float(weight))} of a run, but with each document '
                    f"written once it would have {percent(tokens / node.num_tokens)}.{remedy}",
                )
                return


def recorded_split(node: Node) -> str:
    """The split that all its shards say they belong to, or else "train"."""
    recorded = {shard.description.split if shard.description else "train" for shard in node.shards}
    return recorded.pop() if len(recorded) == 1 else "train"


def refuse_own_folder(node: Node, out: str) -> None:
    if any(storage.parent(shard.path) == out for shard in node.shards):
        raise TokenloomError(f"{out} holds the shards being converted. Pick another `out`.")


def _content_version(shard: Shard) -> str:
    """A shard's version, as the plans of 0.2 have it."""
    return shard.description_checksum if shard.description and not shard.named_mask else files_version(shard)


def files_version(shard: Shard) -> str:
    """The version of a shard's files, as the plans of 0.2 have it."""
    entry, mask = storage.stat(shard.tokens.file.path), shard.content_key.mask
    named_mask = f" {shard.named_mask.file.path} {mask.version}" if mask and shard.named_mask else ""
    return f"{entry and entry.version}{named_mask}"
