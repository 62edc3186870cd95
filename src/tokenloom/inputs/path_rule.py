"""The one rule for whether an input names files, or is the texts themselves.

The command line and configs give `Paths`, which are never in doubt; nor is a lone string, or a `Path`. Only a
collection of strings from Python can be either, and then its items decide.
"""

import glob
import itertools
import os
import re
from collections.abc import Iterable
from typing import Any

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.inputs.formats import format_of
from tokenloom.settings import InputLike

_URL = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s]*(/.*)?", re.IGNORECASE)
_WEB = re.compile(r"https?://", re.IGNORECASE)
_FILE_IN_A_FOLDER = re.compile(r".*\S/[^/]*\.[A-Za-z]\w{1,7}")
_LOOKED_AT = 100  # items of a list; each look may cost a listing of a folder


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
