"""A batch as the keyword arguments of a Hugging Face model."""

from collections.abc import Mapping
from typing import Any

from tokenloom.errors import import_extra

IGNORED = -100  # what PyTorch's and Hugging Face's losses leave out


def transformers_arguments(tensors: Mapping[str, Any], within_documents: bool) -> dict[str, Any]:
    """`tensors` are named as in `Batch`. With `pair_ids` there are no labels, as both answers would take loss."""
    torch = import_extra("torch", "torch")
    # Models find the documents from `position_ids` only if they have no cache, and by default they make one.
    arguments = {"input_ids": tensors["input_ids"], "use_cache": False}
    if "pair_ids" not in tensors:
        # A model computes a loss if it has `labels`. It would shift those, and so lose each row's last target.
        labels = torch.nn.functional.pad(tensors["targets"][:, :-1], (1, 0), value=IGNORED)
        arguments |= {"labels": labels, "shift_labels": tensors["targets"]}
    if not within_documents:
        return arguments
    positions, bounds, longest = tensors["position_ids"], tensors["cu_seqlens"], tensors["max_seqlen"]
    return arguments | {
        "position_ids": positions,
        # For FlashAttention and linear attention.
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
        # For convolutions and Mamba layers, which raise an error if they lack the kernel that heeds it.
        "seq_idx": (positions == 0).flatten().cumsum(0, dtype=torch.int32).view_as(positions) - 1,
    }
