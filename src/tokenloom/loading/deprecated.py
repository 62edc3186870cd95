"""Entries of types that Fast-LLM has retired, as entries of current types."""

import dataclasses
import itertools

from tokenloom import storage
from tokenloom.config import models, syntax, validation
from tokenloom.errors import TokenloomError, warn
from tokenloom.loading.place import Place
from tokenloom.tree.splits import pick_split


def as_concatenation(config: models.ConcatenatedMemmap, place: Place) -> models.Config:
    warn(f'{place}: the type "concatenated_memmap" is deprecated. `tokenloom discover` writes a current config.')
    path = place.path(config.path)
    names = storage.list_folder(path)
    prefixes = [name.removesuffix(".idx") for name in names if name.endswith(".idx")]
    if "index.txt" in names:
        prefixes = [line.strip() for line in syntax.read_text(f"{path}/index.txt").splitlines() if line.strip()]
    if not prefixes:
        raise TokenloomError(f"{path} holds no shards. Check the path.")
    shards = [{"type": "memmap", "path": storage.join(path, prefix)} for prefix in prefixes]
    return validation.validated({"type": "concatenated", "datasets": shards}, str(place))


def as_blend_of_slices(config: models.Legacy, place: Place) -> tuple[models.Config, Place]:
    """The entry, and the place to build it in."""
    warn(f'{place}: the type "legacy" is deprecated. Use "blended" and "slice".')
    if config.fim.get("rate"):
        raise TokenloomError(validation.NOT_SUPPORTED["fim"])
    if config.format == "random":
        return models.Random(type="random"), place.with_split(None)
    items = [config.path] if isinstance(config.path, str) else config.path
    content = validation.data_path_as_blend(items)
    if config.format == "file":
        path = place.path(items[0]) if len(items) == 1 else ""
        listing = syntax.parse(syntax.read_text(path), path) if path else None
        if not listing or not validation.is_legacy_json(listing):
            raise TokenloomError('with "format: file", path must be one fast_llm_dataset.json.')
        content = validation.legacy_json_as_blend(listing, path)
        place = dataclasses.replace(place, folder=storage.parent(path))
    splits = {name: n for n, name in enumerate(["train", "validation", "test"]) if any(config.split[n : n + 1])}
    number = splits[pick_split(list(splits), place.split)]
    bounds = [0, *itertools.accumulate(config.split)]
    part = {"type": "slice", "begin": bounds[number] / bounds[-1], "end": bounds[number + 1] / bounds[-1]}
    content["datasets"] = [part | {"dataset": member} for member in content["datasets"]]
    return validation.validated(content, str(place)), place.with_split(None)
