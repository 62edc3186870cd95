"""`tl.info`."""

from collections import Counter
from typing import Any

import numpy as np

from tokenloom.datasets.load import Loadable, folder_of, load_node
from tokenloom.datasets.node import Node, tokenizers_of
from tokenloom.sampling.stream import Segment
from tokenloom.shards import folder

_STEP = 1 << 24


def info(path: Loadable, *, split: str | None = None, dtype: str | None = None) -> dict[str, Any]:
    """Counts, tokenizer, markers and document lengths, as plain JSON data.

    For an unfinished folder: `{"finished": False, "units": ..., "missing_units": [...]}`.
    """
    root = folder_of(path)
    if root and (state := folder.progress(root)):
        return {"finished": False, "units": state[0], "missing_units": state[1]}
    manifest = (root and folder.read_manifest(root)) or {}
    if manifest and split is None and "train" not in manifest["splits"]:
        split = next(iter(manifest["splits"]))
    dataset = load_node(path, split=split, dtype=dtype)
    segments = dataset.stream.segments
    shards = dataset.shards
    markers = [shard.description.markers if shard.description else None for shard in shards]
    return {
        "finished": True,
        "name": dataset.name,
        "splits": manifest.get("splits"),
        "documents": dataset.num_documents,
        "tokens": dataset.num_tokens,
        "trained_tokens": sum(map(_trained_tokens, segments)),
        "shards": len(shards),
        "formats": sorted({shard.format for shard in shards}),
        "dtypes": sorted({shard.tokens.dtype.name for shard in shards}),
        "tokenizer": next((facts for _, facts in tokenizers_of(shards)), None),
        "markers": markers[0] if all(each == markers[0] for each in markers) else None,
        "lengths": _lengths(dataset),
    }


def _trained_tokens(segment: Segment) -> int:
    shard, begin, end = segment.shard, segment.first_token, segment.end_token
    if not shard.has_loss_mask:
        return end - begin
    return sum(int(shard.loss_mask(start, min(start + _STEP, end)).sum()) for start in range(begin, end, _STEP))


def _lengths(dataset: Node) -> dict[str, Any] | None:
    counts: Counter[int] = Counter()
    for segment in dataset.stream.segments:
        lengths = np.diff(segment.shard.offset_range(segment.first_document, segment.end_document))
        counts.update(dict(zip(*(each.tolist() for each in np.unique(lengths, return_counts=True)), strict=True)))
    if not counts:
        return None
    ordered = sorted(counts)
    median = ordered[int(np.searchsorted(np.cumsum([counts[each] for each in ordered]), dataset.num_documents / 2))]
    bins: Counter[int] = Counter()
    for length, count in counts.items():
        bins[length.bit_length()] += count
    histogram = [
        {"from": (1 << bits) // 2, "to": (1 << bits) - 1, "documents": bins[bits]}
        for bits in range(min(bins), max(bins) + 1)
    ]
    return {"min": ordered[0], "median": median, "max": ordered[-1], "histogram": histogram}
