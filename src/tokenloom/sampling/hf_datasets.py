"""Documents and samples as a `datasets.Dataset`, with the columns that TRL's trainers read.

The rows are written to an Arrow file in the cache of `datasets`, which maps it. The file is named for its content, so
the ranks of a run end up sharing one, and it is never stale.
"""

import os
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import xxhash

from tokenloom.arrays import Array, Int64s, offsets_of
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, import_extra
from tokenloom.sampling.sample_order import Order
from tokenloom.sampling.stream import Stream
from tokenloom.shards.base import CHOSEN, REJECTED
from tokenloom.storage.files import naming_failures

if TYPE_CHECKING:
    import datasets
else:
    datasets = import_extra("datasets", "datasets")

_IGNORED = -100
_BLOCK_TOKENS = 1 << 21


class _Finished(datasets.Dataset):  # type: ignore[misc]
    """Rows that TRL must not prepare again.

    `DPOTrainer` would look for text to tokenize. `SFTTrainer` would cut packed rows to its own length, and leave
    their documents' bounds as they were.
    """

    def map(self, function: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if getattr(function, "__module__", "").startswith("trl."):
            return self
        return super().map(function, *arguments, **keywords)


def documents_as_dataset(stream: Stream, name: str) -> Any:
    """`input_ids` and `labels`; or for preference pairs, `prompt_ids`, `chosen_ids` and `rejected_ids`."""
    if not stream.num_documents:
        raise TokenloomError(f'"{name}" has no documents.')
    are_pairs = {{CHOSEN, REJECTED} <= set(shard.span_names) for shard in stream.shards}
    if len(are_pairs) > 1:
        raise TokenloomError(f'"{name}" holds preference pairs and other documents. Load each kind apart.')
    if are_pairs.pop():
        return _finished(_written(map(_pair_columns, _blocks(stream))))
    return datasets.Dataset.from_file(_written(map(_document_columns, _blocks(stream))))


def samples_as_dataset(order: Order, count: int) -> Any:
    """`input_ids`, `labels` and `seq_lengths`, the lengths of the pieces in a row."""
    if any(shard.holds_pairs for source in order.sources for shard in source.stream.shards):
        raise TokenloomError("These samples hold preference pairs, which TRL does not pack. Use dataset.to_dataset().")
    step = _BLOCK_TOKENS // order.seq_len + 1
    blocks = (np.arange(first, min(first + step, count)) for first in range(0, count, step))
    return _finished(_written(_sample_columns(order, indices) for indices in blocks))


def _finished(path: str) -> Any:
    return _Finished(datasets.Dataset.from_file(path).data)


def _blocks(stream: Stream) -> Iterator[Documents]:
    first = 0
    while first < stream.num_documents:
        limit = stream.offsets(np.array([first])) + _BLOCK_TOKENS
        end = int(stream.document_at(limit)[0]) + 1 if limit[0] < stream.num_tokens else stream.num_documents
        yield stream.read(first, end)
        first = end


def _lists(values: Array, offsets: Int64s) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), pa.array(values.ravel().astype(np.int32)))


def _document_columns(documents: Documents) -> dict[str, pa.Array]:
    labels = np.where(documents.trained, documents.tokens.astype(np.int32), _IGNORED)
    return {"input_ids": _lists(documents.tokens, documents.offsets), "labels": _lists(labels, documents.offsets)}


def _pair_columns(documents: Documents) -> dict[str, pa.Array]:
    parts: dict[str, list[Array]] = {"prompt_ids": [], "chosen_ids": [], "rejected_ids": []}
    for number, spans in enumerate(zip(documents.spans[CHOSEN], documents.spans[REJECTED], strict=True)):
        (chosen_begin, bound), (rejected_begin, _) = spans[0][0], spans[1][0]
        first, second = documents[number][:bound], documents[number][bound:]
        # TRL has one prompt for both, so it ends where a token differs, as one that straddles the prompt's end may.
        length = min(chosen_begin, rejected_begin - bound)
        shared = int(np.argmax(np.append(first[:length] != second[:length], True)))
        for column, ids in zip(parts.values(), (first[:shared], first[shared:], second[shared:]), strict=True):
            column.append(ids)
    return {name: _lists(np.concatenate(each), offsets_of(list(map(len, each)))) for name, each in parts.items()}


def _sample_columns(order: Order, indices: Int64s) -> dict[str, pa.Array]:
    rows = order.rows(indices, separate_documents=True)
    inputs = rows.tokens[:, :-1].astype(np.int32)
    labels = inputs if rows.untrained is None else np.where(rows.untrained[:, :-1], _IGNORED, inputs)
    bounds, starts = np.arange(len(indices) + 1) * order.seq_len, rows.sequence_starts
    lengths = _lists(np.diff(starts, append=inputs.size), starts.searchsorted(bounds))
    return {"input_ids": _lists(inputs, bounds), "labels": _lists(labels, bounds), "seq_lengths": lengths}


def _written(blocks: Iterator[dict[str, pa.Array]]) -> str:
    """The path of an Arrow stream that holds these blocks of columns."""
    root, content = os.path.join(datasets.config.HF_DATASETS_CACHE, "tokenloom"), xxhash.xxh3_128()
    with naming_failures(root):
        os.makedirs(root, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root) as folder, open(f"{folder}/rows.arrow", "wb") as file:
            for number, batch in enumerate(map(pa.record_batch, blocks)):
                for message in [batch.serialize()] if number else [batch.schema.serialize(), batch.serialize()]:
                    file.write(message)
                    content.update(message)
            file.flush()
            os.fsync(file.fileno())
            path = f"{root}/{content.hexdigest()}/rows.arrow"  # in a folder of its own, where `map` keeps its results
            if not os.path.exists(path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.replace(file.name, path)
    return path
