"""Blocks of columns as a plain `datasets.Dataset`, and packed samples in the form that TRL's `SFTTrainer` reads.

The rows are written to an Arrow file in the cache of `datasets`, which maps it. The file is named for its content, so
the ranks of a run end up sharing one, and it is never stale.
"""

import os
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from tokenloom.arrays import Array, Int64s, numbers_in_blocks
from tokenloom.errors import TokenloomError, import_extra
from tokenloom.sampling.made_for import MadeFor
from tokenloom.sampling.rows import IGNORED
from tokenloom.sampling.sample_order import Order
from tokenloom.storage.files import naming_failures

datasets = import_extra("datasets", "datasets")

BLOCK_TOKENS = 1 << 21
TRL_MAX_LENGTH = 1024  # the default in its configs

Columns = dict[str, pa.Array]


def samples_as_dataset(
    order: Order, count: int, max_length: int | None, is_in_order: bool, order_at_risk: str | None
) -> Any:
    """`input_ids`, `labels` and `seq_lengths`, the lengths of the pieces in a row.

    `order_at_risk` names what a trainer that does not read the rows in order would undo, if anything.
    """
    are_pairs = [shard.has_rejected_answers for shard in order.space.stream.shards]
    if any(are_pairs) and not all(are_pairs):
        raise TokenloomError(
            "These samples hold both preference pairs and other documents, and no trainer of TRL takes both. Load "
            'each kind apart, and give the pairs to DPOTrainer with dataset.to_dataset("dpo").'
        )
    if any(are_pairs):
        raise TokenloomError(
            'These samples hold preference pairs, which TRL does not pack. Use dataset.to_dataset("dpo"); with '
            "`num_rows=N` it follows a blend's weights."
        )
    if max_length is not None and order.seq_len > max_length:
        raise TokenloomError(
            f"These rows have {order.seq_len:,} tokens, and SFTTrainer would cut them to its max_length, "
            f"{max_length:,}. Pass `max_length={order.seq_len}` to both to_dataset and SFTConfig."
        )
    if order_at_risk and not is_in_order:
        raise TokenloomError(
            f"SFTTrainer would shuffle these samples, which undoes {order_at_risk}. Pass "
            '`train_sampling_strategy="sequential"` to both to_dataset and SFTConfig. If you mean to shuffle, pass '
            "`allow_shuffle=True` to to_dataset."
        )
    blocks = numbers_in_blocks(count, BLOCK_TOKENS // order.seq_len + 1)
    made_for = MadeFor("sft", order.seq_len, is_packed=True, is_in_order=is_in_order)
    rows = dataset_of((_sample_columns(order, indices) for indices in blocks), made_for)
    if not len(rows):
        raise TokenloomError("None of these samples has a target: all their tokens are excluded or masked.")
    return rows


def id_lists(values: Array, offsets: Int64s) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), pa.array(values.astype(np.int32)))


def dataset_of(blocks: Iterable[Columns], made_for: MadeFor) -> Any:
    """There must be at least one block."""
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
    return datasets.Dataset.from_file(path, datasets.DatasetInfo(description=made_for.description))


def _sample_columns(order: Order, indices: Int64s) -> Columns:
    """Rows without a target, such as those that exclusions have emptied, are left out."""

    def of_fixed_length(values: Array) -> pa.Array:
        """TRL's own packing refuses such lists. It would otherwise drop `seq_lengths` and join the documents."""
        return pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), order.seq_len)

    rows = order.rows(indices, separate_documents=True)
    inputs = rows.tokens[:, :-1].astype(np.int32)
    labels = inputs if rows.untrained is None else np.where(rows.untrained[:, :-1], IGNORED, inputs)
    bounds, starts = np.arange(len(indices) + 1) * order.seq_len, rows.sequence_starts
    lengths = id_lists(np.diff(starts, append=inputs.size), starts.searchsorted(bounds))
    columns = {"input_ids": of_fixed_length(inputs), "labels": of_fixed_length(labels), "seq_lengths": lengths}
    has_target = (labels[:, 1:] != IGNORED).any(axis=1)
    return {name: column.filter(has_target) for name, column in columns.items()}
