"""The splits that stand beside a dataset's training split. What is made of the one is made of the others too."""

from dataclasses import dataclass, field

from tokenloom import storage
from tokenloom.datasets.dataset import Dataset, node_of
from tokenloom.errors import TokenloomError
from tokenloom.loading.load import Loadable, load_node, try_load_node
from tokenloom.shards.folder import read_manifest
from tokenloom.tree.names import is_all_splits, is_training, splits_in
from tokenloom.tree.node import Node


@dataclass(frozen=True)
class HeldOut:
    splits: dict[str, Node] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)  # those that cannot be had, with the reason


def held_out_of(data: Loadable, node: Node, split: str | None, dtype: str | None, mmap: bool = True) -> HeldOut:
    """The held-out splits of `data`, which was loaded as `node`. None are given if a `split` was picked."""
    found, source = HeldOut(), _with_its_splits(data)
    if split is not None or source is None or not all(map(is_training, splits_in(node.shards))):
        return found
    folders = dict.fromkeys(storage.parent(shard.stem) for shard in node.shards if shard.description)
    # A blend has only such splits as all its members have, so the first folder names them all.
    manifest = next(filter(None, map(read_manifest, folders)), {"splits": ()})
    for name in (name for name in manifest["splits"] if not is_training(name)):
        try:
            found.splits[name] = load_node(source, split=name, dtype=dtype, mmap=mmap)
        except TokenloomError as error:
            found.missing[name] = str(error)
    return found


def same_split_of(data: Loadable, node: Node, split: str) -> Node:
    """The split of that name of a selection that `select` applies, or all of it (`node`) if it has no such split."""
    source = _with_its_splits(data)
    return node if source is None else try_load_node(source, split=split) or node


def refuse_all_splits(split: str | None, node: Node) -> None:
    if is_all_splits(split) and len(splits_in(node.shards)) > 1:
        raise TokenloomError('`split="all"` would mix held-out documents with the others. It is for searches only.')


def _with_its_splits(data: Loadable) -> Loadable | None:
    """What to load the other splits from. A `Dataset` has none, unless it is a stored selection as it was loaded."""
    if not isinstance(data, Dataset):
        return data
    node = node_of(data)
    is_as_stored = node.selection and node.selection.splits and node.exclusions == node.selection.parent.exclusions
    return node.selection.folder if node.selection and is_as_stored else None
