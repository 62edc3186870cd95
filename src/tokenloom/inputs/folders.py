"""A folder is not all data. Its names say what is left out, what is refused, and what is a hazard to read.

A source tree or a collection of articles has such names by chance, so there less counts as a hazard.
"""

import os
import re
from collections.abc import Collection, Iterator

from tokenloom import storage
from tokenloom.errors import TokenloomError, and_more
from tokenloom.hazards import Hazard
from tokenloom.inputs.file_input import FileInput
from tokenloom.inputs.formats import format_of, without_compression
from tokenloom.settings import ReadSettings

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)([._-].*)?\.(md|txt|rst)|readme|licen[cs]e|copying|changelog\.md"
    r"|(dataset_infos?|dataset_dict|state)\.json|_success|_metadata|_common_metadata|__macosx|__pycache__|~\$.*"
    r"|_spark_metadata|_(started|committed)_\w+",
    re.IGNORECASE,
)
_OUR_MARK = re.compile(r"\.tokenloom|tokenloom(\.\w+)?\.json")
_EXPORTED_TEXT = re.compile(r".+-\d+-of-\d+\.jsonl")  # as `convert` names them. They are raw text again
_BESIDE_OUR_SHARDS = re.compile(
    rf"{_OUR_MARK.pattern}|skipped\.jsonl|selection-\d+\.parquet|.+-\d{{6}}-\d{{5}}(\.\w+)*\.(json|\w+\.parquet)"
)
# As `datasets` tells splits: by a word of the path, set off by digits or punctuation. A capital does so too.
_WORD = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:(?:{})(?:set|data)?)(?![a-z])"
_HELD_OUT = re.compile(_WORD.format("validation|valid|val|dev|test|testing|eval|evaluation|held_?out|holdout"))
_TRAIN = re.compile(_WORD.format("train|training"))
_PLAIN_DATA = (".txt", ".text", ".raw", ".tokens")
_ARCHIVE = re.compile(r".*\.(tar|tgz|zip|7z|rar)", re.IGNORECASE)
_HOLDS_NO_TEXT = re.compile(
    r".*\.(png|jpe?g|gif|webp|svg|ico|bmp|tiff?|mp[34]|wav|flac|ogg|webm|mov|woff2?|ttf|otf|pyc|so|o|a|dll|safetensors)",
    re.IGNORECASE,
)
_FEW = 3  # programs or pages, which make no tree
_LISTED = 3


class FolderNames:
    """What the names in a folder say of it."""

    def __init__(self, path: str, names: Collection[str]) -> None:
        self._path, self._names = path, names
        marks = list(filter(_OUR_MARK.fullmatch, names))
        self.is_text_export = marks == [".tokenloom"] and any(map(_EXPORTED_TEXT.fullmatch, names))
        self.is_ours = bool(marks) and not self.is_text_export

    def why_not_data(self, name: str) -> str | None:
        if name.startswith("."):
            return "hidden"
        if name == "_temporary":
            return "unfinished output of Spark or Hadoop"
        if name.startswith("cache-") and name.endswith(".arrow") and "dataset_info.json" in self._names:
            return "a cache of `datasets`, which repeats its rows"
        if self.is_ours and _BESIDE_OUR_SHARDS.fullmatch(name):
            return "written by tokenloom"
        return "not data; name it to take it in" if _NOT_DATA.fullmatch(name) else None

    def refuse_versioned_table(self) -> None:
        """Such a table keeps the files of deleted and replaced rows, and only its log says which those are."""
        path = self._path
        if "_delta_log" in self._names:
            kind = "a Delta"
        elif ".hoodie" in self._names:
            kind = "a Hudi"
        elif storage.name(path) == "metadata" and any(re.fullmatch(r"snap-.*\.avro", name) for name in self._names):
            kind, path = "an Iceberg", storage.parent(path)
        else:
            return
        raise TokenloomError(
            f"{path} is {kind} table, whose files also hold deleted and outdated rows. "
            "Export its current version as plain Parquet, and name that folder."
        )


def is_named_as_archive(path: str) -> bool:
    return _ARCHIVE.fullmatch(without_compression(path)) is not None


def hazards_of(files: list[FileInput], unknown: list[storage.Entry], options: ReadSettings) -> Iterator[Hazard]:
    """`files` are read, and the `unknown` ones are left out for their format."""
    left_out = [file for file in unknown if not _HOLDS_NO_TEXT.fullmatch(file.path)]  # nobody expects those to be read
    is_a_tree = _is_a_tree_of_documents(files, left_out)
    yield from _held_out_files(files, is_a_tree)
    if not is_a_tree:
        yield from _compressed_copies([file.name for file in files])
    yield from _most_left_out(left_out, sum(file.size for file in files), options)


def _is_data(file: FileInput) -> bool:
    """As against a program or a page."""
    return file.format != "text" or without_compression(file.name).lower().endswith(_PLAIN_DATA)


def _is_a_tree_of_documents(files: list[FileInput], left_out: list[storage.Entry]) -> bool:
    """Whether programs and pages are most of the files, and records are not most of the bytes."""
    data_files = sum(map(_is_data, files))
    documents = {without_compression(file.name) for file in files if not _is_data(file)}
    record_bytes = sum(file.size for file in files if file.format != "text")
    all_bytes = sum(file.size for file in files) + sum(file.size for file in left_out)
    return len(documents) + len(left_out) > max(data_files, _FEW) and 2 * record_bytes <= all_bytes


def _held_out_files(files: list[FileInput], is_a_tree: bool) -> Iterator[Hazard]:
    """Only where they are mixed with other files: whoever names just a test set means it."""
    start = len(_shared_folder([file.name for file in files])) + 1
    by_path = {file.name[start:]: file for file in files}
    if not any(map(_HELD_OUT.search, by_path)):
        return
    records = [path for path, file in by_path.items() if file.format != "text"]
    if all(_HELD_OUT.search(path) or _TRAIN.search(path) for path in by_path):  # whatever they hold, as train.de
        held_out = _twins_of_train(list(by_path))
    else:
        held_out = _twins_of_train(records if is_a_tree else [path for path in by_path if _is_data(by_path[path])])
    if not is_a_tree:
        held_out |= _held_out_records(records)
    others = [path for path in by_path if path not in held_out]
    if not held_out or not others:
        return
    rest = ", ".join(by_path[path].name for path in others[:_LISTED]) + and_more(_LISTED, len(others))
    listed = ", ".join(by_path[path].name for path in sorted(held_out)[:_LISTED]) + and_more(_LISTED, len(held_out))
    yield Hazard(
        "held-out-files",
        f"Files named as a validation or test split would be read with the rest: {listed}. "
        f"To keep them out, name only the other files, one by one or with a pattern: {rest}.",
    )


def _twins_of_train(paths: list[str]) -> set[str]:
    """The held-out paths that a path of training data matches but for the split, as wiki.test.txt or test/a.txt."""
    of_train = {_without(_TRAIN, path) for path in paths if _TRAIN.search(path)}
    return {path for path in paths if _HELD_OUT.search(path) and _without(_HELD_OUT, path) in of_train}


def _held_out_records(paths: list[str]) -> set[str]:
    """Beside training files, any that name a held-out split. Otherwise as test.csv, or a_test.csv beside a.csv."""
    named = {path for path in paths if _HELD_OUT.search(path)}
    others = set(paths) - named
    if any(map(_TRAIN.search, others)):
        return named
    plain = {("", ""), *((os.path.dirname(path), _letters(_stem(os.path.basename(path)))) for path in others)}
    return {path for path in named if others and _without(_HELD_OUT, path) in plain}


def _without(word: re.Pattern[str], path: str) -> tuple[str, str]:
    """Of the first file or folder of the path that has the word: its folder, and the other letters of its name."""
    parts = path.split("/")
    place = next(number for number, part in enumerate(parts) if word.search(part))
    return "/".join(parts[:place]), _letters(word.sub("", _stem(parts[place])))


def _stem(name: str) -> str:
    name = without_compression(name)
    return name.rpartition(".")[0] if format_of(name) else name


def _letters(stem: str) -> str:
    """Without numbering, such as 00001-of-00008."""
    return re.sub(r"(?<=\d)-of-|[\W\d_]", "", stem)


def _shared_folder(paths: list[str]) -> str:
    folder = paths[0]
    for path in paths:
        while folder and not path.startswith(f"{folder}/"):
            folder = folder.rpartition("/")[0]
    return folder


def _compressed_copies(paths: list[str]) -> Iterator[Hazard]:
    first_seen: dict[str, str] = {}
    copies = [path for path in paths if first_seen.setdefault(without_compression(path), path) != path]
    if copies:
        yield Hazard(
            "compressed-copies",
            f"Both {first_seen[without_compression(copies[0])]} and {copies[0]} would be read"
            f"{and_more(1, len(copies))}. If one is a compressed copy of the other, its documents come twice: name "
            "only one, or remove the other.",
        )


def _most_left_out(left_out: list[storage.Entry], taken_bytes: int, options: ReadSettings) -> Iterator[Hazard]:
    size = sum(file.size for file in left_out)
    if size <= taken_bytes:
        return
    largest = max(left_out, key=lambda file: file.size).path
    if options.unknown_as_text or is_named_as_archive(largest):
        remedy = "Unpack archives and name what they hold, extract the text of documents, or pass an `input_format`."
    else:
        remedy = (
            "If they are records, pass their `input_format`. To take each that holds text as one document, pass "
            '`unknown_as_text=True`, and in a source tree `input_format="text"` too.'
        )
    yield Hazard(
        "unknown-files",
        f"Most of the input ({size:,} of {size + taken_bytes:,} bytes) is of no format that is read, and would be "
        f"left out: {largest}{and_more(1, len(left_out))}. {remedy}",
    )
