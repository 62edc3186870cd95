"""megatron-core as a peer, and shards for it to read."""

import os
import struct
from pathlib import Path
from types import SimpleNamespace

import numpy as np


def write_shard(prefix: Path, lengths: np.ndarray, tokens: np.ndarray | None = None) -> None:
    """Without `tokens`, the `.bin` is a sparse file of zeros."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    arrays = [lengths.astype("<i4"), 2 * (np.cumsum(lengths) - lengths), np.arange(len(lengths) + 1)]
    Path(f"{prefix}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
    with Path(f"{prefix}.bin").open("wb") as file:
        file.write(b"" if tokens is None else tokens.astype("<u2").tobytes())
        file.truncate(2 * int(lengths.sum()))


def builder(prefixes: list[str], weights: list[float] | None, num_samples: int | None, cache: str):
    """A function that builds the training dataset. Its imports are done by the time it is returned."""
    import torch.distributed
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=2048,
        blend=(prefixes, weights),
        split="100,0,0",
        path_to_cache=cache,
        tokenizer=SimpleNamespace(eod=50256, vocab_size=50257, unique_identifiers={"name": "gpt2"}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    return lambda: BlendedMegatronDatasetBuilder(GPTDataset, [num_samples, 0, 0], lambda: True, config).build()[0]
