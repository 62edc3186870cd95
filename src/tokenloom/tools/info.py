"""`info` and `verify`."""

import os
from collections import Counter
from typing import Any

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.datasets.dataset import Dataset, tokenizers_of
from tokenloom.datasets.load import Loadable, load
from tokenloom.errors import TokenloomError
from tokenloom.sampling.stream import Segment
from tokenloom.shards import folder
from tokenloom.shards.base import Shard
from tokenloom.shards.description import DESCRIPTION, Description
from tokenloom.shards.lookup import stem_of

_STEP = 1 << 24
_LISTED_FAULTS = 20


def _folder_of(path: Loadable) -> str | None:
    is_folder = isinstance(path, str | os.PathLike) and storage.is_folder(storage.absolute(path))
    return storage.absolute(path) if is_folder else None  # type: ignore[arg-type]


def info(path: Loadable, *, split: str | None = None, dtype: str | None = None) -> dict[str, Any]:
    """Counts, tokenizer, markers and document lengths, as plain JSON data.

    For an unfinished folder: `{"finished": False, "units": ..., "missing_units": [...]}`.
    """
    root = _folder_of(path)
    if root and (state := folder.progress(root)):
        return {"finished": False, "units": state[0], "missing_units": state[1]}
    manifest = (root and folder.read_manifest(root)) or {}
    if manifest and split is None and "train" not in manifest["splits"]:
        split = next(iter(manifest["splits"]))
    dataset = load(path, split=split, dtype=dtype)
    segments = dataset._stream.segments
    shards = list(dict.fromkeys(segment.shard for segment in segments))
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


def _lengths(dataset: Dataset) -> dict[str, Any] | None:
    counts: Counter[int] = Counter()
    for segment in dataset._stream.segments:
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


def verify(path: Loadable, *, dtype: str | None = None) -> dict[str, int]:
    """Read everything, and raise an error that lists whatever is not as it was written.

    Other tools' shards have no checksums, so only their indexes are checked. Returns the counts "shards" and
    "shards_with_checksums".
    """
    root = _folder_of(path)
    manifest = folder.read_manifest(root) if root else None
    faults: list[str] = []
    if manifest:
        faults += [fault for name, facts in manifest["files"].items() if (fault := _check(f"{root}/{name}", facts))]
        stems, others = [f"{root}/{name}" for name in manifest["shards"]], []
        stems = [stem for stem in stems if not any(fault.startswith(stem + DESCRIPTION) for fault in faults)]
    else:
        shards: list[Shard] = list(dict.fromkeys(each.shard for each in load(path, dtype=dtype)._stream.segments))
        stems = [stem_of(shard) for shard in shards if shard.description]
        others = [shard for shard in shards if not shard.description]
    for stem in stems:
        description = Description.read(stem + DESCRIPTION)
        if description.name != storage.name(stem):
            faults.append(f"{stem}: it was written as {description.name}")
        faults += [fault for suffix, facts in description.files.items() if (fault := _check(stem + suffix, facts))]
    for shard in others:
        try:
            shard.check_index()
        except TokenloomError as error:
            faults.append(str(error))
    if faults:
        more = f"\n  and {len(faults) - _LISTED_FAULTS} more" * (len(faults) > _LISTED_FAULTS)
        listed = "".join(f"\n  {fault}" for fault in faults[:_LISTED_FAULTS]) + more
        raise TokenloomError(
            f"Not as written:{listed}\nRestore these, or delete them and run the same `tokenloom prepare` again."
        )
    return {"shards": len(stems) + len(others), "shards_with_checksums": len(stems)}


def _check(path: str, facts: dict[str, Any]) -> str | None:
    entry = storage.stat(path)
    if entry is None:
        return f"{path}: missing"
    if entry.size != facts["size"]:
        return f"{path}: {entry.size:,} bytes instead of {facts['size']:,}"
    content = xxhash.xxh3_64()
    with storage.open_stream(path) as file:
        while block := file.read(1 << 20):
            content.update(block)
    return None if content.hexdigest() == facts["xxh3"] else f"{path}: its checksum differs"
