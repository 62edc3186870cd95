"""`tl.verify`."""

from typing import Any

import xxhash

from tokenloom import storage
from tokenloom.datasets.load import Loadable, folder_of, load_node
from tokenloom.errors import TokenloomError, and_more
from tokenloom.shards import folder
from tokenloom.shards.description import DESCRIPTION, Description

_LISTED_FAULTS = 20


def verify(path: Loadable, *, dtype: str | None = None) -> dict[str, int]:
    """Read everything, and raise an error that lists whatever is not as it was written.

    Other tools' shards have no checksums, so only their indexes are checked. Returns the counts "shards" and
    "shards_with_checksums".
    """
    root = folder_of(path)
    manifest = folder.read_manifest(root) if root else None
    faults: list[str] = []
    if manifest:
        checked = {name: _check(f"{root}/{name}", facts) for name, facts in manifest["files"].items()}
        faults += filter(None, checked.values())
        stems, others = [f"{root}/{name}" for name in manifest["shards"] if not checked[name + DESCRIPTION]], []
    else:
        shards = load_node(path, dtype=dtype).shards
        stems = [shard.stem for shard in shards if shard.description]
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
        listed = "".join(f"\n  {fault}" for fault in faults[:_LISTED_FAULTS]) + and_more(_LISTED_FAULTS, len(faults))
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
