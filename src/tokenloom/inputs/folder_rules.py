"""A folder is not all data: what is left out of it, what is refused, and what the user is warned of."""

import re
from collections.abc import Collection

from tokenloom import storage
from tokenloom.errors import TokenloomError, and_more, warn
from tokenloom.inputs.formats import format_of, without_compression

_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)([._-].*)?\.(md|txt|rst)|readme|licen[cs]e|copying|changelog\.md"
    r"|(dataset_infos?|dataset_dict|state)\.json|_success|_metadata|_common_metadata|__macosx|__pycache__|~\$.*"
    r"|_spark_metadata|_(started|committed)_\w+",
    re.IGNORECASE,
)
_OUR_MARK = re.compile(r"\.tokenloom|tokenloom(\.\w+)?\.json")
_BESIDE_OUR_SHARDS = re.compile(
    rf"{_OUR_MARK.pattern}|skipped\.jsonl|selection-\d+\.parquet|.+-\d{{6}}-\d{{5}}(\.\w+)*\.(json|\w+\.parquet)"
)
_ARCHIVE = re.compile(r".*\.(tar|tgz|zip|7z|rar)", re.IGNORECASE)
# As `datasets` tells splits: by a word of the path, set off by digits or punctuation.
_HELD_OUT = re.compile(r"(?<![a-z])(validation|valid|val|dev|test|testing|eval|evaluation)(?![a-z])", re.IGNORECASE)
_TRAIN = re.compile(r"(^|[-._ /0-9])(train|training)[-._ /0-9]")
_LISTED = 3

_AS_TEXT_ADVICE = "Pass --unknown-as-text to take each that holds text as a document, or name their --input-format."


class Folder:
    """What the names in a folder say of it."""

    def __init__(self, path: str, names: Collection[str]) -> None:
        self._path, self._names = path, names
        self.is_ours = any(map(_OUR_MARK.fullmatch, names))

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


def warn_of_held_out_files(paths: list[str], are_one_folder: bool) -> None:
    """Only where they are mixed with other files: whoever names just a test set means it."""
    shared = len(_shared_folder(paths))
    held_out = [path for path in paths if _HELD_OUT.search(path[shared:])]
    others = set(paths).difference(held_out)
    if not held_out or not others:
        return
    # `--split` hands the folder to `datasets`, which wants these names, and reads only these formats as we do.
    is_repository = all(_TRAIN.search(path[shared:]) and format_of(path) in ("json", "parquet") for path in others)
    remedy = "pass --split train" if are_one_folder and is_repository else "name only the other files"
    listed = ", ".join(held_out[:_LISTED]) + and_more(_LISTED, len(held_out))
    warn(f"Files named as a validation or test split are read with the rest: {listed}. To keep them out, {remedy}.")


def _shared_folder(paths: list[str]) -> str:
    folder = paths[0] if paths else ""
    for path in paths:
        while folder and not path.startswith(f"{folder}/"):
            folder = folder.rpartition("/")[0]
    return folder


def warn_of_compressed_copies(paths: list[str]) -> None:
    first_seen: dict[str, str] = {}
    copies = [path for path in paths if first_seen.setdefault(without_compression(path), path) != path]
    if copies:
        warn(
            f"Both {first_seen[without_compression(copies[0])]} and {copies[0]} are read{and_more(1, len(copies))}. "
            "If one is a compressed copy of the other, its documents come twice: name only one, or remove the other."
        )


def warn_if_most_is_left_out(left_out: list[storage.Entry], taken_bytes: int) -> None:
    """`left_out` are the files of unknown suffix."""
    size = sum(file.size for file in left_out)
    if size > taken_bytes:
        largest = max(left_out, key=lambda file: file.size).path
        remedy = "Unpack the archives." if is_named_as_archive(largest) else _AS_TEXT_ADVICE
        warn(
            f"Most of the input ({size:,} of {size + taken_bytes:,} bytes) was left out for its unknown suffix: "
            f"{largest}{and_more(1, len(left_out))}. {remedy}"
        )
