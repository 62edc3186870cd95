"""The settings of `vocab` and `TextDataset`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tokenloom.settings.declare import Switch, about, declared, like, setting, unescaped
from tokenloom.settings.inputs import FileSettings
from tokenloom.settings.tokens import TokenSettings
from tokenloom.storage import PathLike

PathOrPaths = PathLike | Iterable[PathLike]

_FILES = about("Files, folders, globs or URLs. An unknown suffix means plain text.", repeatable=True)


@declared
class VocabSettings(FileSettings):
    """Of `vocab`."""

    inputs: PathOrPaths = field(kw_only=False, metadata=_FILES)
    out: PathLike | None = field(
        default=None, kw_only=False, metadata=about("The file to write. Without it, nothing is written.", "FILE")
    )
    min_count: int = setting(1, "Leave out what occurs less often.", "N")
    max_size: int | None = setting(None, "The most items to keep, <unk> included.", "N")
    coverage: float = setting(1.0, "Stop once this share of the text is covered.", "SHARE")
    unk: bool = setting(True, "Give id 0 to <unk>. Without it, an unknown item is an error.")
    split_on_char: bool = setting(True, "Count characters, or else words.")
    document_delimiter: str | None = setting(
        "\n",
        r"What ends a document; \n and \t work.",
        "TEXT",
        in_python="None reads each text whole.",
        parse=unescaped,
        flag_default=r"\n",
        switches=[Switch("whole", None, "Read each text whole, with no document delimiter.")],
    )
    format: str | None = setting(
        None, "The format of `out`.  [default: flair for .pkl and .pickle, or else json]", choices=("json", "flair")
    )
    text_field: str = like(TokenSettings, "text_field")


@dataclass(frozen=True, eq=False, repr=False)
class _FlairArguments:
    path: PathOrPaths = field(metadata=_FILES)
    dictionary: PathLike | Any = field(metadata=about("A `Vocabulary`, its path, or a live flair `Dictionary`."))
    expand_vocab: bool = setting(False, "Add unknown items to it, in order of appearance.")
    forward: bool = setting(True, "False reverses the whole stream.")
    split_on_char: bool = setting(True, "False gives words.")
    random_case_flip: bool = setting(True, "Lower or raise some documents.")
    document_delimiter: str | None = setting(
        "\n", "What ends a document. None reads each text whole, blank lines included, and flips nothing."
    )
    shuffle: bool = setting(True, "Shuffle whole documents.")


@declared
class TextDatasetSettings(FileSettings, _FlairArguments):
    """Of `TextDataset`."""

    seed: int = setting(0, "Picks the flips and the order.")
    lower_rate: float = setting(0.01, "The share of documents that go through `str.lower`.")
    upper_rate: float = setting(0.01, "The share of documents that go through `str.upper`.")
    text_field: str = like(TokenSettings, "text_field")
