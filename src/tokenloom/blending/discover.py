"""Find the shards in a tree of folders, and write a blend that mirrors it."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from tokenloom import storage
from tokenloom.blending.data_path import cautions_of, entry_of
from tokenloom.config.blend_file import ShardTree, config_bytes
from tokenloom.errors import TokenloomError, and_more, check_choice
from tokenloom.jobs.ledger import MANIFEST, SELECTION, WORK, refuse_unfinished
from tokenloom.quantities import parse_count, short_count
from tokenloom.settings.declare import takes_arguments_of
from tokenloom.settings.tools import DiscoverSettings
from tokenloom.shards import folder
from tokenloom.shards.base import OpenOptions, Shard
from tokenloom.shards.formats.llmc import refuse_unfinished_export
from tokenloom.shards.lookup import DTYPES, open_shard, shard_at
from tokenloom.storage import overlapped
from tokenloom.tree.names import FAST_LLM_CONFIG, canonical_split
from tokenloom.tree.recorded_tokenizers import check_one_tokenizer

_INDEXED_NAME = re.compile(r"_(document|sentence)\.bin$|shard_\d+_\d+\.bin$")
_NEOX_SIDE_DATASET = re.compile(r"_(label|reward)_(document|sentence)$")
_ENDS = ("", ".bin", ".idx")  # a pattern may name a prefix or one of its files
_LISTED = 10
_SPLIT_WORD = re.compile(r"(?<![a-z])(validation|valid|val|test)(?![a-z])")


@takes_arguments_of(DiscoverSettings)
def discover(settings: DiscoverSettings) -> dict[str, Any]:
    """Write to `out` a blend of the shards under `path`, weighted by their tokens.

    Returns:
        Plain data: "tree" (a row per folder), "num_shards", "left_out" (why, by path), "data_path" (Megatron's
        list, or None if Megatron cannot read every shard whole, with its loss mask), and "data_path_cautions" (what
        Megatron would do otherwise with these shards).
    """
    split, ignore, dtype, on_error = settings.split, settings.ignore, settings.dtype, settings.on_error
    check_choice("on_error", on_error, ("fail", "skip"))
    if dtype is not None:
        check_choice("dtype", dtype, DTYPES)
    root = storage.absolute(settings.path)
    if not storage.is_folder(root):
        raise TokenloomError(f"{root}: no such folder. Check the path.")
    walk = _Walk(root, canonical_split(split), [ignore] if isinstance(ignore, str) else ignore, dtype, on_error)
    tree = walk.tree()
    if tree is None:
        left_out = "".join(f"\n  left out {path} ({why})" for path, why in list(walk.left_out.items())[:5])
        raise TokenloomError(f'{root} holds no shards of the split "{split}". Check the path and `split`.{left_out}')
    check_one_tokenizer(walk.shards)
    _check_one_kind(walk.shards, root)
    groups = tree.members if tree.members[0].members else [tree]
    budget = None if settings.tokens is None else parse_count("tokens", settings.tokens)
    weights = reweight([group.num_tokens for group in groups], settings.temperature, settings.max_epochs, budget)
    tree.weights = weights if len(groups) > 1 else None
    if settings.temperature != 1 and len(groups) == 1:
        raise TokenloomError(
            f"`temperature` weighs the top-level folders, and {root} has only one. Name the folder that holds those "
            "to be weighed, or leave it out."
        )
    if settings.out is not None:
        _write(tree, storage.absolute(settings.out))
    rows, data_path = list[dict[str, Any]](), list[str]()
    _describe(tree, 1.0, 0, rows, data_path)
    suits_megatron = not walk.has_slices and all(each.suits_megatron and not each.has_loss_mask for each in walk.shards)
    result = {"tree": rows, "num_shards": len(walk.shards), "left_out": walk.left_out}
    return result | {"data_path": data_path if suits_megatron else None, "data_path_cautions": cautions_of(walk.shards)}


def _check_one_kind(shards: list[Shard], root: str) -> None:
    folders: dict[str, dict[str, None]] = {}
    for shard in shards:
        folders.setdefault(shard.kind, {})[storage.relative(storage.parent(shard.path), root).removeprefix("./")] = None
    if len(folders) > 1:
        listed = "".join(
            f"\n  {kind}: {', '.join(list(names)[:_LISTED])}{and_more(_LISTED, len(names))}"
            for kind, names in folders.items()
        )
        raise TokenloomError(
            f"{root} holds kinds of data that no trainer takes in one blend. Keep one kind, and pass each folder of "
            f"the others as `ignore`.{listed}"
        )


def _write(tree: ShardTree, path: str) -> None:
    """The last line is a checksum, by which a later run knows that it may replace the file."""

    def sealed(content: bytes) -> bytes:
        return content + f"# tokenloom discover: {xxhash.xxh3_64_hexdigest(content)}\n".encode()

    if not path.lower().endswith((".yaml", ".yml")):
        raise TokenloomError(f"{path}: the blend is written as YAML. End `out` in .yaml.")
    if storage.exists(path) and (old := storage.read_bytes(path)) != sealed(old.rpartition(b"# tokenloom")[0]):
        raise TokenloomError(f"{path} was edited, or discover did not write it. Pick another `out`, or remove it.")
    storage.write_bytes(path, sealed(config_bytes(tree, path)))


def _describe(tree: ShardTree, share: float, depth: int, rows: list[dict[str, Any]], data_path: list[str]) -> int:
    row: dict[str, Any] = {"name": tree.name, "depth": depth, "documents": tree.num_documents}
    row |= {"tokens": tree.num_tokens, "share": share}
    rows.append(row)
    weights, shards = tree.member_weights, 0
    scale = share / sum(weights)
    for member, weight in zip(tree.members, weights, strict=True):
        if member.path is None:
            shards += _describe(member, weight * scale, depth + 1, rows, data_path)
        else:
            data_path += entry_of(weight * scale, member.path)
            shards += 1
    row["shards"] = shards
    return shards


class _Walk:
    def __init__(self, root: str, split: str, ignore: Sequence[str], dtype: str | None, on_error: str) -> None:
        self.shards: list[Shard] = []
        self.left_out: dict[str, str] = {}
        self.has_slices = False
        self._root, self._split, self._skips = root, split, on_error == "skip"
        self._options = OpenOptions(dtype=dtype)
        patterns = [fnmatch.translate(self._from_top(storage.join(root, each))) for each in ignore]
        self._ignored = re.compile("|".join(patterns)) if patterns else None
        self._seen: set[object] = set()
        self._ranges: dict[object, list[tuple[int, int]]] = {}  # by shard: the wanted split's documents

    def tree(self) -> ShardTree | None:
        above = storage.parent(self._root)
        with contextlib.suppress(TokenloomError):  # it need not be readable, nor ours to mend
            self._read_split_configs(above, storage.list_folder(above))
        name = storage.name(self._root).lower()
        return self._folder(self._root, canonical_split(name) if _SPLIT_WORD.fullmatch(name) else "train")()

    def _folder(self, path: str, split: str) -> Callable[[], ShardTree | None]:
        """Lists the folder, and returns the step that opens its shards: a config anywhere may hold some of them out.

        `split` is what the names of the folders above say.
        """
        if not self._is_new(path, storage.file_id(path)):
            return lambda: None
        try:
            names = storage.list_folder(path)
            if SELECTION in names:
                self.left_out[path] = "a selection; its tokens are in its parent's shards"
                return lambda: None
            if WORK in names:
                refuse_unfinished(path)
            refuse_unfinished_export(path, names)
            if MANIFEST in names:
                self._list_missing(path, names)
            self._read_split_configs(path, names)
        except TokenloomError as error:
            self._fail(path, error)
            return lambda: None
        inner = [f"{path}/{name}" for name, is_folder in names.items() if is_folder and name[0] != "."]
        steps = [self._folder(each, self._split_of(each) or split) for each in inner if not self._ignores(each)]

        def build() -> ShardTree | None:
            files = {f"{path}/{name}" for name, is_folder in names.items() if not is_folder}
            candidates = (shard_at(f"{path}/{name}", files) for name in names if name[0] != "." and not names[name])
            paths = [each for each in dict.fromkeys(candidates) if each and not self._ignores(each)]
            opened = overlapped(lambda each: self._open(each, files), paths, storage.is_url(path))
            own = [tree for shard in opened if shard for tree in self._parts(shard, split)]
            members = [tree for step in steps if (tree := step())]
            name = storage.name(path) if path == self._root else self._from_top(path)
            if members and own:
                own = [ShardTree.blend(own, f"{name} (own shards)")]
            return ShardTree.blend(members + own, name) if members or own else None

        return build

    def _list_missing(self, path: str, names: dict[str, bool]) -> None:
        stems = {name.partition(".")[0] for name in names}
        for name in (folder.read_manifest(path) or {}).get("shards", ()):
            if name not in stems:
                self.left_out[f"{path}/{name}"] = "it was prepared here, but its files are missing"

    def _split_of(self, path: str) -> str | None:
        """By the folder's name, or by that of what it links to."""
        if found := _split_in(storage.name(path)):
            return found
        if not os.path.islink(path):
            return None
        target, root = os.path.realpath(path), os.path.realpath(self._root)
        return _split_in(os.path.relpath(target, root) if target.startswith(root + "/") else storage.name(target))

    def _open(self, path: str, files: set[str]) -> Shard | None:
        if path.endswith(".npy") and "mask" in storage.name(path).lower():
            self._refuse_side_file(path, "is named like a loss mask, which a config gives as loss_mask_path")
            return None
        if side := _NEOX_SIDE_DATASET.search(path):
            self._refuse_side_file(path, f"holds GPT-NeoX's {side[1]}s")
            return None
        # A .bin that has lost its index must not pass for bare tokens.
        lost_index = path.endswith(".bin") and (_INDEXED_NAME.search(path) or any(f.endswith(".idx") for f in files))
        try:
            if "//" in path.partition("://")[2]:
                raise TokenloomError(f"{path}: a config cannot name a key with a doubled slash. Rename it.")
            return open_shard(path, OpenOptions() if lost_index else self._options, files)
        except TokenloomError as error:
            self._fail(path, error)
            return None

    def _refuse_side_file(self, path: str, what: str) -> None:
        self._fail(path, TokenloomError(f"{path} {what}. The blend would train on its tokens without it."))

    def _parts(self, shard: Shard, folder_split: str) -> Iterator[ShardTree]:
        """What belongs to the wanted split."""
        file_id = storage.file_id(shard.tokens.file.path)
        dtype = self._options.dtype if shard.needs_dtype else None
        ranges = self._ranges.get(file_id)
        if ranges is None:
            # "train" is also what a shard is called when nobody divided anything.
            own = shard.description.split if shard.description else _split_in(storage.name(shard.path))
            split = folder_split if own in (None, "train") else canonical_split(str(own))
            if self._split not in (split, "all"):
                self.left_out[shard.path] = f"of the split {split}"
                return
            ranges = [(0, shard.num_documents)]
        if not ranges or not shard.num_tokens:
            self.left_out[shard.path] = "empty" if ranges else "a config beside it gives it to another split"
        elif self._is_new(shard.path, file_id):
            self.shards.append(shard)
            for first, end in ranges:
                if end - first == shard.num_documents:
                    yield ShardTree(shard.num_tokens, shard.num_documents, shard.path, dtype)
                elif tokens := int(np.diff(shard.offsets(np.array([first, end])))[0]):
                    self.has_slices = True
                    shares = first / shard.num_documents, end / shard.num_documents
                    yield ShardTree(tokens, end - first, shard.path, dtype, shares)

    def _read_split_configs(self, path: str, names: dict[str, bool]) -> None:
        """Fast-LLM keeps held-out documents in the same shards as the rest, and only its configs tell them apart."""
        for name in names if self._split != "all" else ():
            if name.startswith("fast_llm_config_") and (match := FAST_LLM_CONFIG.fullmatch(name)):
                from tokenloom.loading.load import load_node  # slow to import, and seldom needed

                for segment in load_node(f"{path}/{name}").stream.stretches():
                    ranges = self._ranges.setdefault(storage.file_id(segment.shard.tokens.file.path), [])
                    documents = segment.first_document, segment.end_document
                    if canonical_split(match["split"]) == self._split and documents not in ranges:
                        ranges.append(documents)

    def _ignores(self, path: str) -> bool:
        if self._ignored is None:
            return False
        names = [name + suffix for name in (storage.name(path), self._from_top(path)) for suffix in _ENDS]
        if ignored := any(map(self._ignored.match, names)):
            self.left_out[path] = "ignored"
        return ignored

    def _from_top(self, path: str) -> str:
        return storage.relative(path, self._root).removeprefix("./")

    def _is_new(self, path: str, file_id: object) -> bool:
        if file_id in self._seen:
            self.left_out[path] = "reached twice, counted once"
            return False
        self._seen.add(file_id)
        return True

    def _fail(self, path: str, error: TokenloomError) -> None:
        if not self._skips:
            raise TokenloomError(f'{error} To leave it out, pass `ignore` or `on_error="skip"`.') from error
        self.left_out[path] = str(error)


def _split_in(name: str) -> str | None:
    words = _SPLIT_WORD.findall(name.lower())
    return canonical_split(words[-1]) if words else None


def reweight(sizes: list[int], temperature: float, max_epochs: float | None, budget: int | None) -> list[float] | None:
    """Shares by temperature and under a cap on epochs, or None where the sizes themselves are the weights."""
    if not temperature > 0:
        raise TokenloomError(f"`temperature` must be above 0; got {temperature}.")
    if (max_epochs is None) != (budget is None) or budget == 0:
        raise TokenloomError("`max_epochs` and `tokens` go together: the cap depends on the length of the run.")
    caps = [1.0 if max_epochs is None or budget is None else max_epochs * size / budget for size in sizes]
    if not sum(caps) >= 1 - 1e-12:
        raise TokenloomError(
            f"{max_epochs:g} epochs of {short_count(sum(sizes))} tokens fall short of {short_count(budget or 0)}. "
            "Raise `max_epochs` or lower `tokens`."
        )
    if temperature == 1:
        return None
    shares, free = list(caps), set(range(len(sizes)))
    while free:  # what the capped ones cannot take goes to the others, who may then reach their own caps
        largest = max(sizes[n] for n in free)
        wishes = {n: (sizes[n] / largest) ** (1 / temperature) for n in free}
        scale = (1 - sum(cap for n, cap in enumerate(caps) if n not in free)) / sum(wishes.values())
        capped = {n for n in free if wishes[n] * scale > caps[n]}
        for n in free:
            shares[n] = min(wishes[n] * scale, caps[n])
        free = free - capped if capped else set()
    return [float(f"{share:.12g}") for share in shares]
