"""Tell a shard's format from its files, and open it."""

from collections.abc import Callable, Container

import numpy as np

from tokenloom import storage
from tokenloom.errors import TokenloomError, suggest
from tokenloom.shards import folder
from tokenloom.shards.base import OpenOptions, Shard, damaged
from tokenloom.shards.description import DESCRIPTION, OUR_NAME, Description
from tokenloom.shards.formats import bare, fast_llm, megatron
from tokenloom.storage.random_access import File, StoredArray

DTYPES = ("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64")
_READERS: dict[str, Callable[[str, OpenOptions], Shard]] = {
    fast_llm.SUFFIX: fast_llm.FastLlmShard,
    ".ds": bare.DatatroveShard,
    ".npy": bare.RawShard,
}


class _OnDisk:
    def __contains__(self, path: object) -> bool:
        entry = storage.stat(str(path))
        return entry is not None and not entry.is_folder


def shard_at(path: str, files: Container[str] = _OnDisk()) -> str | None:
    """The path of the shard that this file or prefix belongs to, if any. `files` spares a caller who has a listing."""
    stem, dot, suffix = path.rpartition(".")
    suffix = dot + suffix.lower()
    if suffix in (".idx", ".bin") and stem + ".idx" in files:
        return stem
    if path + ".idx" in files:
        return path
    return path if (suffix in _READERS or suffix == ".bin") and path in files else None


def open_shard(path: str, options: OpenOptions, files: Container[str] = _OnDisk()) -> Shard:
    found = shard_at(path, files)
    if found is None:
        if path + ".bin" in files:
            raise TokenloomError(f"{path}.idx is missing, so the shard is unfinished. Prepare or copy it again.")
        names = [name.removesuffix(".idx") for name in storage.list_folder(storage.parent(path))]
        raise TokenloomError(f"{path}: no such shard. Check the path.{suggest(storage.name(path), names)}")
    stem, dot, suffix = found.rpartition(".")
    shard: Shard
    if found + ".idx" in files:
        shard, stem = megatron.MegatronShard(found, options), found
    elif suffix.lower() != "bin":
        shard = _READERS[dot + suffix.lower()](found, options)
    elif options.dtype and storage.read_ends(found, 8)[1] not in bare.LLMC_DTYPES:
        shard = bare.RawShard(found, options)
    else:
        shard = bare.LlmcShard(found, options)
    if stem + DESCRIPTION in files:
        _describe(shard, stem)
    elif OUR_NAME.fullmatch(storage.name(stem)) and _is_our_folder(storage.parent(stem)):
        raise TokenloomError(f"{found} is unfinished: it has no {DESCRIPTION}. Run the same `tokenloom prepare` again.")
    if options.loss_mask_path:
        shard.mask_bits, shard.mask_bytes = None, bare.byte_mask(options.loss_mask_path, shard)
    return shard


def stem_of(shard: Shard) -> str:
    """What the names of the shard's files start with."""
    return shard.path.removesuffix(fast_llm.SUFFIX)


def _is_our_folder(path: str) -> bool:
    return storage.exists(f"{path}/{folder.RUN}") or storage.exists(f"{path}/{folder.MANIFEST}")


def _describe(shard: Shard, stem: str) -> None:
    shard.description = description = Description.read(stem + DESCRIPTION)
    if (description.num_documents, description.num_tokens) != (shard.num_documents, shard.num_tokens):
        raise damaged(shard.path, f"it is not the shard that {storage.name(stem)}{DESCRIPTION} describes")
    if megatron.MASK in description.files:
        size = storage.size_of(stem + megatron.MASK)
        if size != (shard.num_tokens + 7) // 8:
            raise damaged(stem + megatron.MASK, f"it has {size:,} bytes for {shard.num_tokens:,} tokens")
        file = File(stem + megatron.MASK, size, shard.tokens.file.access)
        shard.mask_bits = StoredArray(file, 0, np.dtype("u1"), size)
