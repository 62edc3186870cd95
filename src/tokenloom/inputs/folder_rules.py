"""A folder is not all data: what is left out of it, and what is refused."""

import re
from collections.abc import Collection

from tokenloom import storage
from tokenloom.errors import TokenloomError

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


class Folder:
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
