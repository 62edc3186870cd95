"""From what the user named (files, folders, globs) to inputs in a stable order, and what was left out."""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.hazards import Allowed
from tokenloom.inputs import content
from tokenloom.inputs.base import Input
from tokenloom.inputs.file_input import FileInput, partitions_of
from tokenloom.inputs.folders import FolderNames, hazards_of, is_named_as_archive
from tokenloom.inputs.formats import INPUT_FORMATS, format_of
from tokenloom.jobs.ledger import refuse_unfinished
from tokenloom.settings import ReadSettings
from tokenloom.storage import Entry, overlapped

_GLOB = re.compile(r"[*?[]")
_EVERYTHING = ("**",)
_READ_ONCE = "cannot be read again after a crash. Save it to a file, and name that."


@dataclass
class FoundInputs:
    inputs: list[Input] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # path: why
    of_unknown_format: list[str] = field(default_factory=list)  # those of them that may well be data
    named: storage.Paths = field(default_factory=storage.Paths)  # what the user named, if that was paths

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
    given = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    found, allowed = FoundInputs(), Allowed(options.allow)
    files, named = _files(given, found.left_out, output)
    taken: list[FileInput] = []
    unknown: list[Entry] = []
    if options.unknown_as_text:
        default_format = "text"
        binary = _binary([file.path for file in files if file.path not in named], options)
        found.left_out |= binary
        unknown = [file for file in files if binary.get(file.path) not in (None, *content.HOLD_NO_TEXT)]
        files = [file for file in files if file.path not in binary]
    for file in files:
        if input_format := options.input_format or format_of(file.path) or default_format:
            if not file.version and not storage.is_url(file.path):
                raise TokenloomError(f"{file.path}: a link to nothing. Mend or remove it.")
            taken.append(FileInput(file.path, file.size, file.version, input_format))
        elif file.path in named:
            content.refuse_all_but_text(file.path, content.head_of(file.path), options)
            raise TokenloomError(
                f"{file.path}: cannot tell its format from its name. Pass `input_format` ({', '.join(INPUT_FORMATS)})."
            )
        else:
            is_archive = is_named_as_archive(file.path)
            why = "an archive; unpack it" if is_archive else "unknown suffix; see `unknown_as_text` and `input_format`"
            found.left_out[file.path] = why
            unknown.append(file)
    found.of_unknown_format = [file.path for file in unknown]
    if not taken:
        hidden_last = sorted(found.left_out.items(), key=lambda item: item[1] == "hidden")
        left_out = "".join(f"\n  left out {path} ({why})" for path, why in hidden_last[:5])
        raise TokenloomError(f"No input files, so no documents. Name JSON, Parquet, CSV or text files.{left_out}")

    allowed.check(hazards_of(taken, unknown, options))
    for input, partition in zip(taken, partitions_of([input.name for input in taken]), strict=True):
        input.partition = partition
    found.inputs += taken
    return found


def files_named(path: str) -> list[str]:
    """The files that a name, a folder or a glob stands for, whatever their format. Empty if none can be read."""
    try:
        return [file.path for file, _ in _expand(path, {}, None)]
    except TokenloomError:
        return []


def _files(given: list[storage.PathLike], left_out: dict[str, str], output: str | None) -> tuple[list[Entry], set[str]]:
    """Each file once, with its size and version; and the paths of those that the user named themselves."""
    files: dict[object, Entry] = {}
    named = set()
    for each in given:
        if each == "-" and not os.path.exists(each):
            raise TokenloomError(f'"-": standard input {_READ_ONCE}')
        for file, is_named in _expand(storage.absolute(each), left_out, output):
            if is_named:
                named.add(file.path)
            file_id = storage.file_id(file.path)
            if file_id not in files:
                files[file_id] = file
            elif format_of(file.path) and not format_of(files[file_id].path):  # a link gives a blob its name
                left_out[files.pop(file_id).path] = "reached twice, read once"
                files[file_id] = file
            else:
                left_out[file.path] = "reached twice, read once"
    unsure = [file.path for file in files.values() if not (file.version or _is_on_hub(file))]
    looked_up = dict(zip(unsure, overlapped(storage.stat, unsure, any(map(storage.is_url, unsure))), strict=True))
    regular = []
    for file in (looked_up.get(file.path) or file for file in files.values()):
        if _is_pipe_or_device(file):
            left_out[file.path] = "a pipe or device"
        else:
            regular.append(file)
    return regular, named


def _is_on_hub(file: Entry) -> bool:
    """There the commit in a file's path is its version. A bucket's listing has one for each file."""
    return file.path.startswith("hf://")


def _is_pipe_or_device(file: Entry) -> bool:
    return not file.size and os.path.exists(file.path) and not os.path.isfile(file.path)


def _binary(paths: list[str], options: ReadSettings) -> dict[str, str]:
    """Those of unknown suffix that hold no text, and what they hold."""
    unknown = [path for path in paths if not format_of(path) and (storage.is_url(path) or os.path.isfile(path))]

    def kind_of(path: str) -> str | None:
        return content.binary_kind(content.head_of(path), options)

    kinds = overlapped(kind_of, unknown, any(map(storage.is_url, unknown)))
    return {path: kind for path, kind in zip(unknown, kinds, strict=True) if kind}


def _expand(path: str, left_out: dict[str, str], output: str | None) -> Iterator[tuple[Entry, bool]]:
    """Each file, and whether the user named that very file."""
    entry = storage.stat(path)
    if entry and not entry.is_folder:
        if _is_pipe_or_device(entry):
            raise TokenloomError(f"{path}: a pipe or device {_READ_ONCE}")
        yield entry, True
        return
    if entry and output == path:
        raise TokenloomError(f"{path} is both an input and `out`. Write the shards to a folder of their own.")
    root, pattern = (path, _EVERYTHING) if entry else _root_and_pattern(path)
    listing = storage.scan_folder(root)
    if entry and FolderNames(root, listing).is_ours:
        raise TokenloomError(
            f"{path} was written by tokenloom, and is not raw text. `tl.load` takes it as it is. So does `tokenloom "
            "prepare`, if it is the only input and no option says how to read records. If it also holds raw files, "
            "name those."
        )
    before = len(left_out)
    files = list(_walk(root, listing, {pattern}, left_out, output, set()))
    if entry is None and not files and len(left_out) == before:
        raise TokenloomError(f"{path}: no file matches. Check the pattern.")
    yield from ((file, False) for file in files)


def _root_and_pattern(path: str) -> tuple[str, tuple[str, ...]]:
    """The folder from which a glob starts, and the rest. A real folder, such as `data [old]`, is no pattern."""
    parts = path.split("/")
    for number, part in enumerate(parts):
        if _GLOB.search(part) and not ("[" in part and storage.is_folder("/".join(parts[: number + 1]))):
            return "/".join(parts[:number]) or "/", tuple(parts[number:])
    raise TokenloomError(f"{path}: no such file or folder. Check the path.")


def _walk(
    path: str,
    listing: dict[str, Entry],
    patterns: set[tuple[str, ...]],
    left_out: dict[str, str],
    output: str | None,
    above: set[object],
) -> Iterator[Entry]:
    """The files that match what is left of a pattern. A folder that matches stands for all that is in it."""
    real, folder = storage.file_id(path), FolderNames(path, listing)
    if real in above:
        return
    if folder.is_ours and above and _EVERYTHING in patterns:
        left_out[path] = "written by tokenloom"
        return
    if folder.is_text_export:
        refuse_unfinished(path)
    folder.refuse_versioned_table()
    taken: list[Entry] = []
    inside: dict[str, set[tuple[str, ...]]] = {}
    for name, entry in listing.items():
        rests = {rest for pattern in patterns for rest in _after(pattern, name)}
        if not rests or entry.path == output or not (entry.is_folder or () in rests):
            continue
        spelled_out = any(name in pattern for pattern in patterns)
        if not spelled_out and (why := folder.why_not_data(name)):
            left_out[entry.path] = why
            continue
        taken.append(entry)
        if entry.is_folder:
            inside[entry.path] = {rest or _EVERYTHING for rest in rests}
    listings = dict(zip(inside, overlapped(storage.scan_folder, inside, storage.is_url(path)), strict=True))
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
    spellings = (name, stem + suffix.lower())
    matches = name == pattern[0] or any(fnmatch.fnmatchcase(each, pattern[0]) for each in spellings)
    return [pattern[1:]] if matches else []
