"""What one `load` has opened so far."""

from typing import Any

from tokenloom.corpus.stream import Stream
from tokenloom.errors import TokenloomError
from tokenloom.loading.place import Place
from tokenloom.loading.prepared_folder import Manifests
from tokenloom.shards.base import OpenOptions, Shard
from tokenloom.shards.lookup import open_shard
from tokenloom.tree.exclusions import why_not_subtractable
from tokenloom.tree.node import Location, Node

MAX_NODES = 1_000_000
_MAX_LEVELS = 64


class Opened:
    """The shards and exclusions of one `load`. It opens each shard once, and refuses an absurd number of datasets."""

    def __init__(self, options: OpenOptions) -> None:
        self.options, self.manifests = options, Manifests()
        self.nodes = 0
        self.exclusions: list[tuple[Place, Node]] = []  # those that have yet to be checked
        self._shards: dict[object, Shard] = {}

    def count(self, place: Place, nodes: int = 1) -> None:
        self.nodes += nodes
        if self.nodes > MAX_NODES:
            raise TokenloomError(f"the config and its includes come to more than {MAX_NODES:,} datasets. Use fewer.")
        if place.level > _MAX_LEVELS:
            raise TokenloomError(f"datasets and includes are nested more than {_MAX_LEVELS} deep. Flatten them.")

    def shard(self, path: str, options: OpenOptions) -> Shard:
        if (path, options) not in self._shards:
            opened = open_shard(path, options)
            self.manifests.check_shard(opened)
            self._shards[path, options] = opened
        return self._shards[path, options]

    def node(self, name: str, path: str, options: OpenOptions) -> Node:
        """The node of one shard."""
        entry: dict[str, Any] = {"type": "memmap", "path": Location(path)}
        if options.dtype:
            entry["dtype"] = options.dtype
        if options.loss_mask_path:
            entry["loss_mask_path"] = Location(options.loss_mask_path)
        return Node(name, Stream.of(self.shard(path, options)), entry)

    def check_exclusions(self, whole: Node) -> None:
        """Refuse exclusions that miss the data. It needs the whole tree, as a stage excludes from the whole run."""
        for place, excluded in self.exclusions:
            if fault := why_not_subtractable(excluded, whole):
                raise TokenloomError(
                    f"{place}: {fault} Take it out of the config, find the documents again, and exclude those. To go "
                    'on as it is, or to resume a run that had it, add "allow_unmatched: true" to the stage.'
                )
