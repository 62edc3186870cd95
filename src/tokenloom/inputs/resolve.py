"""Turn whatever was passed as input into sources: paths, hub names, lists of texts, dataset objects."""

import itertools
import os
import re
from collections.abc import Iterable
from typing import Any

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.inputs import hub
from tokenloom.inputs.blocks import ReadOptions
from tokenloom.inputs.file_input import format_of
from tokenloom.inputs.file_search import Inputs, find_inputs
from tokenloom.inputs.in_memory import InMemorySource

InputLike = storage.PathLike | Iterable[Any]

_REPOSITORY = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@[\w./-]+)?")


def _cannot_be_a_path(item: object) -> bool:
    if not isinstance(item, str):
        return not isinstance(item, os.PathLike)
    return "\n" in item or "\0" in item or len(item) > 4096 or any(len(name) > 255 for name in item.split("/"))


def _names_a_file(item: Any) -> bool:
    """It is there; or it looks so much like a data file that it is one, or a slip in typing one."""
    if isinstance(item, os.PathLike) or (item.strip("/.") and os.path.exists(item)):
        return True
    is_stored = storage.is_url(item) and not item.startswith("http")  # a web address in a list is more likely text
    return not any(map(str.isspace, item)) and (is_stored or "/*" in item or format_of(item) is not None)


def resolve_inputs(
    given: InputLike,
    options: ReadOptions,
    choice: hub.HubChoice = hub.HubChoice(),  # noqa: B008
    *,
    output: str | None = None,
    lenient: bool = False,
) -> Inputs:
    """A list of strings is paths or texts, by its look. Where the look says neither, and where a bare name is no
    file, `lenient` takes them for texts and a hub name; otherwise they are paths, and a typing slip is an error.
    """
    if isinstance(given, str | os.PathLike):
        name = os.fspath(given)
        is_bare = lenient and isinstance(given, str) and _REPOSITORY.fullmatch(name) and not format_of(name)
        items: list[Any] = [hub.SCHEME + name if is_bare and not os.path.exists(name) else name]
    elif not isinstance(given, Iterable):
        raise TokenloomError(f"The input must be a path, a list or a dataset; got a {type(given).__name__}.")
    elif not _are_paths(given := _listed_if_paths(given), lenient):
        _refuse_unused(choice)
        return Inputs([InMemorySource(given)])
    else:
        items = [os.fspath(item) for item in given]
    found, paths, used = Inputs(), list[str](), False

    def flush() -> None:
        if paths:
            files = find_inputs(paths, options, output=output)
            found.sources += files.sources
            found.left_out |= files.left_out
            paths.clear()

    for item in items:
        is_folder = (
            not item.startswith(hub.SCHEME) and not format_of(item) and storage.is_folder(storage.absolute(item))
        )
        saved = hub.saved_files(storage.absolute(item), choice) if is_folder else None
        if saved is None and (item.startswith(hub.SCHEME) or (is_folder and choice != hub.HubChoice())):
            flush()
            found.sources.append(hub.HubSource(item.removeprefix(hub.SCHEME), choice, output))
            used = True
        else:
            paths += [item] if saved is None else saved
            used |= saved is not None
    flush()
    if not used:
        _refuse_unused(choice)
    if not found.sources:
        raise TokenloomError("No input was given, so there are no documents.")
    return found


def _listed_if_paths(given: Iterable[Any]) -> Iterable[Any]:
    """An iterator, set or array of paths, such as a glob gives, becomes a sorted list. Any other stays as it is."""
    if isinstance(given, list | tuple | dict) or hasattr(given, "with_format") or hasattr(given, "columns"):
        return given
    items = iter(given)
    head = list(itertools.islice(items, 1))
    again = itertools.chain(head, items)
    if head and not _cannot_be_a_path(head[0]) and _names_a_file(head[0]) and os.path.exists(head[0]):
        return sorted(again)
    return again if items is given else given


def _are_paths(given: Iterable[Any], lenient: bool) -> bool:
    if not isinstance(given, list | tuple) or any(map(_cannot_be_a_path, given)):
        return False
    if lenient:
        return all(map(_names_a_file, given))
    return any(map(_names_a_file, given)) or not any(" " in item for item in given)


def _refuse_unused(choice: hub.HubChoice) -> None:
    if choice != hub.HubChoice():
        raise TokenloomError(
            "--config, --split and --revision pick a part of a Hugging Face dataset, and no input is one. "
            "To divide the output, use --splits."
        )
