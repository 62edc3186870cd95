"""Turn whatever was passed into inputs: paths, hub names, lists of texts, dataset objects."""

import os
import re
from collections.abc import Iterable
from typing import Any

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.hazards import Allowed, Hazard
from tokenloom.inputs import hub
from tokenloom.inputs.file_search import FoundInputs, find_inputs
from tokenloom.inputs.formats import format_of
from tokenloom.inputs.in_memory import InMemoryInput
from tokenloom.inputs.path_rule import as_paths_or_records
from tokenloom.inputs.portion import SliceInput
from tokenloom.inputs.split_slices import parse_split
from tokenloom.settings import HubSettings, InputLike, ReadSettings
from tokenloom.settings.declare import changed_values
from tokenloom.spelling import option

_REPOSITORY = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?")


def resolve_inputs(
    given: InputLike,
    options: ReadSettings,
    choice: HubSettings = HubSettings(),  # noqa: B008
    *,
    output: str | None = None,
    lenient: bool = False,
) -> FoundInputs:
    """`output` is a folder that is never taken for input.

    With `lenient`, a bare name that is no file is a hub name, and a list of bare words is texts.
    """
    if lenient and isinstance(given, str) and _is_hub_name(given):
        given = hub.SCHEME + given
    items = as_paths_or_records(given, words_are_texts=lenient)
    split, part = parse_split(choice.split)
    if part is None:
        return _resolved(items, options, choice, output)
    if split == "train" and not (isinstance(items, storage.Paths) and any(map(_may_have_splits, items))):
        split = None  # as in `datasets`, what has no splits is all "train"
    found = _resolved(items, options, HubSettings(config=choice.config, split=split, revision=choice.revision), output)
    found.inputs = [SliceInput(found.inputs, part)]
    return found


def _may_have_splits(name: str) -> bool:
    if name.startswith(hub.SCHEME):
        return not format_of(name)
    path = storage.absolute(name)
    return storage.is_folder(path) and not hub.is_one_saved_split(path)


def _resolved(items: Iterable[Any], options: ReadSettings, choice: HubSettings, output: str | None) -> FoundInputs:
    if not isinstance(items, storage.Paths):
        _refuse_unused(choice)
        return FoundInputs([InMemoryInput(items)])
    found, paths, uses_choice = FoundInputs(named=items), list[str](), False

    def flush() -> None:
        if paths:
            found.extend(find_inputs(paths, options, output=output))
            paths.clear()

    for item in items:
        if pinned := hub.pinned_files(item, choice):
            paths.append(pinned)
            uses_choice = True
            continue
        is_on_hub = item.startswith(hub.SCHEME)
        is_folder = not is_on_hub and not format_of(item) and storage.is_folder(storage.absolute(item))
        saved = hub.saved_files(storage.absolute(item), choice) if is_folder else None
        if saved is None and (is_on_hub or (is_folder and changed_values(HubSettings, choice))):
            flush()
            found.inputs.append(hub.HubInput(item.removeprefix(hub.SCHEME), choice, output))
            _refuse_ignored(item, options)
            uses_choice = True
        else:
            paths += [item] if saved is None else saved
            uses_choice |= saved is not None
    flush()
    if not uses_choice:
        _refuse_unused(choice)
    if not found.inputs:
        raise TokenloomError("No input was given, so there are no documents.")
    return found


def _is_hub_name(name: str) -> bool:
    return bool(_REPOSITORY.fullmatch(name)) and not format_of(name) and not os.path.exists(name)


def _refuse_ignored(repository: str, options: ReadSettings) -> None:
    if ignored := ", ".join(map(option, sorted(changed_values(ReadSettings, options).keys() - {"allow"}))):
        cause = (
            f"{repository} is read by `datasets`, which ignores {ignored}. For that to apply, name the split's files "
            "themselves, and leave out `config` and `split`."
        )
        Allowed(options.allow).check([Hazard("ignored-flags", cause)])


def _refuse_unused(choice: HubSettings) -> None:
    if changed_values(HubSettings, choice):
        raise TokenloomError(
            "`config`, `split` and `revision` pick a part of a Hugging Face dataset, and no input is one. "
            'Files are all "train", so a part of them is train[:10%]. To divide the output of prepare, use `splits`.'
        )
