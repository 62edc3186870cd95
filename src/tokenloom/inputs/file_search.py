"""From what the user named (files, folders, globs) to inputs in a stable order, and what was left out."""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.inputs.base import Input
from tokenloom.inputs.file_input import FileInput
from tokenloom.inputs.formats import INPUT_FORMATS, format_of
from tokenloom.settings import ReadSettings
from tokenloom.storage import overlapped

_GLOB = re.compile(r"[*?[]")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)([._-].*)?\.(md|txt|rst)|readme|licen[cs]e|copying|changelog\.md"
    r"|(dataset_infos?|dataset_dict|state)\.json|_success|_metadata|_common_metadata|__macosx|__pycache__|~\$.*",
    re.IGNORECASE,
)


@dataclass
class FoundInputs:
    inputs: list[Input] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # path: why
    of_unknown_format: list[str] = field(default_factory=list)  # those of them that may well be data

    def extend(self, other: "FoundInputs") -> None:
        self.inputs += other.inputs
        self.left_out |= other.left_out
        self.of_unknown_format += other.of_unknown_format


def find_inputs(
    inputs: storage.PathLike | Iterable[storage.PathLike],
    options: ReadSettings,
    *,
    output: str | None = None,
    default_format: str | None = None,
) -> FoundInputs:
    """`output` is a folder that is never taken for input; `default_format` is for files with no known suffix."""
    found = FoundInputs()
    formats: dict[storage.Entry, str] = {}
    seen: set[object] = set()
    for given in [inputs] if isinstance(inputs, str | os.PathLike) else inputs:
        for file, named in _expand(storage.absolute(given), found.left_out, output):
            path = file.path
            input_format = options.input_format or format_of(path) or default_format
            file_id = storage.file_id(path)
            if input_format is None and named:
                raise TokenloomError(
                    f"{path}: cannot tell its format from its name. Pass --input-format ({', '.join(INPUT_FORMATS)})."
                )
            if input_format is None:
                found.left_out[path] = "unknown suffix; --input-format takes it in"
                found.of_unknown_format.append(path)
            elif file_id in seen:
                found.left_out[path] = "reached twice, read once"
            else:
                seen.add(file_id)
                formats[file] = input_format
    unsure = [file.path for file in formats if not file.version]  # a bucket's listing has said it all
    looked_up = dict(zip(unsure, overlapped(storage.stat, unsure, any(map(storage.is_url, unsure))), strict=True))
    for file, input_format in formats.items():
        path, entry = file.path, looked_up.get(file.path, file)
        if entry is None:
            raise TokenloomError(f"{path}: a link to nothing. Mend or remove it.")
        found.inputs.append(FileInput(path, entry.size, entry.version, input_format))
    if not found.inputs:
        left_out = "".join(f"\n  left out {path} ({why})" for path, why in list(found.left_out.items())[:5])
        raise TokenloomError(f"No input files, so no documents. Name JSON, Parquet, CSV or text files.{left_out}")
    return found


def _expand(path: str, left_out: dict[str, str], output: str | None) -> Iterator[tuple[storage.Entry, bool]]:
    """Each file, and whether the user named that very file."""
    entry = storage.stat(path)
    if entry and not entry.is_folder:
        if not storage.is_url(path) and not os.path.isfile(path):
            raise TokenloomError(f"{path}: a pipe or device cannot be read again after a crash. Save it to a file.")
        yield entry, True
        return
    root, pattern = path, ["**"]
    if entry is None:
        parts = path.split("/")
        first = next((number for number, part in enumerate(parts) if _GLOB.search(part)), None)
        if first is None:
            raise TokenloomError(f"{path}: no such file or folder. Check the path.")
        root, pattern = "/".join(parts[:first]) or "/", parts[first:]
    elif output == path:
        raise TokenloomError(f"{path} is both an input and --out. Write the shards to a folder of their own.")
    before = len(left_out)
    files = list(_walk(root, storage.scan_folder(root), {tuple(pattern)}, left_out, output, set()))
    if entry is None and not files and len(left_out) == before:
        raise TokenloomError(f"{path}: no file matches. Check the pattern.")
    yield from ((file, False) for file in files)


def _walk(
    folder: str,
    listing: dict[str, storage.Entry],
    patterns: set[tuple[str, ...]],
    left_out: dict[str, str],
    output: str | None,
    above: set[object],
) -> Iterator[storage.Entry]:
    """The files that match what is left of a pattern. A folder that matches stands for all that is in it."""
    real = storage.file_id(folder)
    if real in above:
        return
    taken: list[storage.Entry] = []
    inside: dict[str, set[tuple[str, ...]]] = {}
    for name, entry in listing.items():
        rests = {rest for pattern in patterns for rest in _after(pattern, name)}
        if not rests or entry.path == output or not (entry.is_folder or () in rests):
            continue
        spelled_out = any(name in pattern for pattern in patterns)
        if not spelled_out and (name.startswith(".") or _NOT_DATA.fullmatch(name)):
            left_out[entry.path] = "hidden" if name.startswith(".") else "not data; name it to take it in"
            continue
        taken.append(entry)
        if entry.is_folder:
            inside[entry.path] = {rest or ("**",) for rest in rests}
    listings = dict(zip(inside, overlapped(storage.scan_folder, inside, storage.is_url(folder)), strict=True))
    for entry in taken:
        if entry.is_folder:
            yield from _walk(entry.path, listings.pop(entry.path), inside[entry.path], left_out, output, above | {real})
        else:
            yield entry


def _after(pattern: tuple[str, ...], name: str) -> list[tuple[str, ...]]:
    """What may remain of a pattern once it has matched `name`."""
    if pattern[0] == "**":
        return [pattern, *(_after(pattern[1:], name) if pattern[1:] else [()])]
    stem, suffix = os.path.splitext(name)
    matches = fnmatch.fnmatchcase(name, pattern[0]) or fnmatch.fnmatchcase(stem + suffix.lower(), pattern[0])
    return [pattern[1:]] if matches else []
