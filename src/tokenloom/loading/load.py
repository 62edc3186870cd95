"""`tl.load`."""

import os
from typing import Any

from tokenloom import storage
from tokenloom.datasets.dataset import Dataset, node_of
from tokenloom.errors import TokenloomError, check_choice
from tokenloom.loading.builder import Builder
from tokenloom.loading.place import Place
from tokenloom.quantities import parse_size
from tokenloom.settings.datasets import Loadable as Loadable
from tokenloom.settings.datasets import LoadSettings
from tokenloom.settings.declare import takes_arguments_of
from tokenloom.shards.base import OpenOptions
from tokenloom.shards.lookup import DTYPES, shard_at
from tokenloom.storage.page_cache import PageCache
from tokenloom.storage.random_access import Access
from tokenloom.tree.names import is_all_splits, refuse_split, splits_in
from tokenloom.tree.node import Node
from tokenloom.tree.recorded_tokenizers import check_one_tokenizer


@takes_arguments_of(LoadSettings)
def load(settings: LoadSettings) -> Dataset:
    """Open tokenized data. No index is built, and only a config's `text` entries are tokenized, into the cache."""
    path, split, dtype, cache_dir = settings.path, settings.split, settings.dtype, settings.cache_dir
    if dtype is not None:
        check_choice("dtype", dtype, DTYPES)
    cache = None
    if cache_dir is not None:
        cache = PageCache(storage.absolute(cache_dir), parse_size("cache_size", settings.cache_size))
    builder = Builder(OpenOptions(Access(settings.mmap, cache), dtype))
    place = Place(os.getcwd(), split=None if split is None else str(split))
    if isinstance(path, Dataset):
        refuse_split(path.name, split, node_of(path).shards)
        _check_has_all(node_of(path), place.split)
        return path
    if isinstance(path, str | os.PathLike) and not _is_data_path(path):
        node = builder.from_path(storage.absolute(path), place)
    else:
        node = builder.entries.from_python(path, place)
    _check_has_all(node, place.split)
    check_one_tokenizer(node.shards)
    builder.opened.check_exclusions(node)
    return Dataset(node)


def load_node(path: Loadable, **how: Any) -> Node:
    """`load`, for the rest of the package."""
    return node_of(load(path, **how))


def try_load_node(path: Loadable, **how: Any) -> Node | None:
    """None if it cannot be loaded. No file is mapped."""
    try:
        return load_node(path, **how, mmap=False)
    except TokenloomError:
        return None


def folder_of(path: Loadable) -> str | None:
    """The folder that was named, if it was a folder."""
    if isinstance(path, str | os.PathLike) and storage.is_folder(storage.absolute(path)):
        return storage.absolute(path)
    return None


def _check_has_all(node: Node, split: str | None) -> None:
    """Refuse `split="all"` for data with one split, as a search of it would pass for a comparison of several."""
    if is_all_splits(split) and len(splits := splits_in(node.shards)) < 2 and splits != {"all"}:
        raise TokenloomError(f'"{node.name}" has only one split, so `split="all"` has nothing to join. Leave it out.')


def _is_data_path(path: storage.PathLike) -> bool:
    """A string of several words, the second of which is a shard, and not one path with spaces in it."""
    words = path.split() if isinstance(path, str) else []
    if len(words) < 2 or storage.exists(storage.absolute(path)) or shard_at(storage.absolute(path)):
        return False
    return words[0].replace(".", "", 1).isdigit() or shard_at(storage.absolute(words[1])) is not None
