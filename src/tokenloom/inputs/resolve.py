"""Turn whatever was passed into inputs: paths, hub names, lists of texts, dataset objects.

One rule says whether an input names files, or is the texts themselves. The command line and configs give `Paths`, which
are never in doubt; nor is a lone string, or a `Path`. Only a collection of strings from Python can be either, and then
its items decide.
"""

import glob
import itertools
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
from tokenloom.inputs.portion import SliceInput, parse_split
from tokenloom.settings import HubSettings, InputLike, ReadSettings
from tokenloom.settings.declare import changed_values
from tokenloom.spelling import option

_REPOSITORY = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?")
_URL = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s]*(/.*)?", re.IGNORECASE)
_WEB = re.compile(r"https?://", re.IGNORECASE)
_FILE_IN_A_FOLDER = re.compile(r".*\S/[^/]*\.[A-Za-z]\w{1,7}")
_LOOKED_AT = 100  # items of a list; each look may cost a listing of a folder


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


def is_web_address(name: str) -> bool:
    return _WEB.match(name) is not None


def as_paths_or_records(given: InputLike, words_are_texts: bool = False) -> storage.Paths | Iterable[Any]:
    """`Paths` if the input names files, and otherwise its records.

    A list of strings is paths if all are paths, or all are spelled like a file in a folder, or some are paths and the
    others may be slips in typing one. Where nothing says which it is, as in `["cdoe"]`, it is paths too, so that the
    slip is an error; unless `words_are_texts`.
    """
    if isinstance(given, storage.Paths):
        return given
    if isinstance(given, str | os.PathLike):
        return storage.Paths([os.fspath(given)])
    if not isinstance(given, Iterable):
        raise TokenloomError(f"The input must be a path, a list or a dataset; got a {type(given).__name__}.")
    items = _listed_if_paths(given)
    if isinstance(items, list | tuple) and _are_paths(items, words_are_texts):
        return storage.Paths(map(os.fspath, items))
    return items


def _are_paths(items: list[Any] | tuple[Any, ...], words_are_texts: bool) -> bool:
    if not all(map(_could_be_a_path, items)):
        return False
    sample = items[:_LOOKED_AT]
    paths = [os.fspath(item) for item in sample if _is_path(item)]
    if len(paths) == len(sample) or all(_FILE_IN_A_FOLDER.fullmatch(os.fspath(item)) for item in sample):
        return True
    files = [path for path in paths if not is_web_address(path) or format_of(path)]  # texts often hold addresses
    if words_are_texts:
        return 2 * len(files) >= len(sample)
    return bool(files) or not any(" " in os.fspath(item) for item in items)


def _could_be_a_path(item: object) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    is_too_long = len(item) > 4096 or any(len(name) > 255 for name in item.split("/"))
    return not (is_too_long or "\n" in item or "\0" in item)


def _is_path(item: Any) -> bool:
    """It is a URL, or is there, or is a glob that matches; or it is spelled like a data file, there or not."""
    if isinstance(item, os.PathLike) or _URL.fullmatch(item):
        return True
    if item.strip("/.") and os.path.exists(item):
        return True
    if not any(map(str.isalnum, item)):  # "***" and "*/" match anywhere, and are common lines of text
        return False
    is_one_word = not any(map(str.isspace, item))
    if (format_of(item) and (is_one_word or "*" in item)) or (is_one_word and "/*" in item):
        return True
    return next(glob.iglob(os.path.expanduser(item), recursive=True), None) is not None


def _listed_if_paths(given: Iterable[Any]) -> Iterable[Any]:
    """An iterator, set or array of paths, such as a glob gives, becomes a sorted list. Any other stays as it is."""
    if isinstance(given, list | tuple | dict) or hasattr(given, "with_format") or hasattr(given, "columns"):
        return given
    items = iter(given)
    head = list(itertools.islice(items, 1))
    again = itertools.chain(head, items)
    if head and _could_be_a_path(head[0]) and _is_path(head[0]) and os.path.exists(head[0]):
        return sorted(again)
    return again if items is given else given
