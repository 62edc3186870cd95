"""Tell a shard's format from its files, and open it."""

import functools
from collections.abc import Container

import xxhash

from tokenloom import storage
from tokenloom.errors import TokenloomError, suggest
from tokenloom.jobs.ledger import MANIFEST, Ledger, Receipt
from tokenloom.lazy import listed_class
from tokenloom.shards import formats
from tokenloom.shards.base import CHOSEN, REJECTED, OpenOptions, Shard, byte_mask, damaged
from tokenloom.shards.description import DESCRIPTION, MEND, OUR_NAME, Description

DTYPES = ("uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64")
_SUFFIXES = {suffix for each in formats.SHARD_FORMATS.values() for suffix in each.suffixes}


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
    return path if suffix in _SUFFIXES and path in files else None


def open_shard(path: str, options: OpenOptions, files: Container[str] = _OnDisk()) -> Shard:
    found = shard_at(path, files)
    if found is None:
        if path + ".bin" in files:
            raise TokenloomError(f"{path}.idx is missing, so the shard is unfinished. Prepare or copy it again.")
        if OUR_NAME.match(storage.name(path)) and _is_our_folder(storage.parent(path)):
            raise TokenloomError(f"{path} is missing. Copy it again, or run the same `tokenloom prepare` again.")
        names = [name.removesuffix(".idx") for name in storage.list_folder(storage.parent(path))]
        raise TokenloomError(f"{path}: no such dataset or shard. Check the path.{suggest(storage.name(path), names)}")
    stem, _, suffix = (found + ".idx" if found + ".idx" in files else found).rpartition(".")
    readers = _readers_of("." + suffix.lower())
    shard = next(reader for reader in readers if reader.recognises(found, options))(found, options)
    shard.stem = stem
    if stem + DESCRIPTION in files:
        _describe(shard, stem)
    elif OUR_NAME.fullmatch(storage.name(stem)) and _is_our_folder(storage.parent(stem)):
        raise TokenloomError(f"{found} is unfinished: it has no {DESCRIPTION}. Run the same `tokenloom prepare` again.")
    if options.loss_mask_path:
        shard.mask_bits = None
        shard.mask_bytes = shard.named_mask = byte_mask(options.loss_mask_path, shard)
    return shard


@functools.cache
def _readers_of(suffix: str) -> list[type[Shard]]:
    listed = formats.SHARD_FORMATS.values()
    return [listed_class(formats.__name__, each.reader) for each in listed if suffix in each.suffixes]


def _is_our_folder(path: str) -> bool:
    return storage.exists(f"{path}/{MANIFEST}") or Ledger(path, Receipt).plan() is not None


def _describe(shard: Shard, stem: str) -> None:
    path = stem + DESCRIPTION
    data = storage.read_bytes(path)
    shard.description = description = Description.from_bytes(path, data)
    shard.description_checksum = xxhash.xxh3_64_hexdigest(data)
    if (description.num_documents, description.num_tokens) != (shard.num_documents, shard.num_tokens):
        raise damaged(shard.path, f"it is not the shard that {storage.name(path)} describes")
    shard.open_side_files(description.files)
    if description.num_trained_tokens != description.num_tokens and not shard.has_loss_mask:
        raise TokenloomError(f"{path}: damaged (it counts masked tokens, but lists no loss mask). {MEND}")
    if description.pairs and not {CHOSEN, REJECTED} <= set(shard.span_names):
        raise TokenloomError(f"{path}: damaged (it speaks of pairs, but lists no spans). {MEND}")
    for file in shard.stored_files:
        file.checksum = description.files.get(file.path.removeprefix(stem), {}).get("xxh3")
