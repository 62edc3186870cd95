"""The files of a stored selection, and how they become a node again. docs/formats.md describes them."""

import re
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import xxhash

from tokenloom import storage
from tokenloom.arrays import digest
from tokenloom.corpus.document_list import ArrayInMemory
from tokenloom.corpus.edits import Edits
from tokenloom.errors import TokenloomError
from tokenloom.jobs.ledger import SELECTION
from tokenloom.shards.base import INT64
from tokenloom.storage.random_access import Access, StoredArray, StoredFile
from tokenloom.tree.evidence import StoredEvidence
from tokenloom.tree.names import Name, canonical_split
from tokenloom.tree.node import Location, Node, Selection
from tokenloom.tree.selected import selected_node
from tokenloom.tree.steps import from_stored

VERSION = 2  # version 1 knows its parent only by fingerprints
DOCUMENTS, TOKENS, EDITS, EVIDENCE, MODEL = ".documents", ".tokens", ".edits", ".parquet", ".model"
STEPS = "steps"  # the folder in which `rebuild` puts the results along the way
# The number counts the times that the folder was written, so the old selection is whole until the new one is.
OWN_NAME = re.compile(
    r"(?:selection|split|parent|work)-(?P<generation>\d+)(\.documents|\.tokens|\.edits|\.parquet|\.model|-\d+)?"
)
_REMEDY = "Copy it again, or make the selection again, overwriting it."


@dataclass(frozen=True)
class SourceList:
    """What was chosen from one source of the parent."""

    parent_fingerprint: str
    parent_documents: int
    documents: int
    fingerprint: str


@dataclass(frozen=True)
class SelectionRecord:
    generation: int
    parent: dict[str, Any]  # a config entry, with paths relative to the folder
    exclusions: list[dict[str, Any]]  # the parent's: from_tokens, and an entry as "dataset"
    sources: list[SourceList]
    files: dict[str, dict[str, Any]]  # by suffix: size, xxh3
    notes: dict[str, Any]
    parent_identity: dict[str, str] = field(default_factory=dict)  # the parts of it that the selection rests on
    evidence_checksum: str = ""  # that which its evidence had in memory, where that stands for the file's
    step: dict[str, Any] | None = None  # that made it, with all that led to it
    # Each held-out split is a selection in a "folder" inside this one, and has its sizes here. Or it is "missing".
    splits: dict[str, dict[str, Any]] = field(default_factory=dict)
    split: str | None = None  # its name, if this is such a split

    def write(self, folder: str) -> None:
        content = {"version": VERSION, **asdict(self)}
        storage.write_json(f"{folder}/{SELECTION}", content | {"checksum": digest(content)})

    @classmethod
    def read(cls, folder: str) -> Self | None:
        path = f"{folder}/{SELECTION}"
        if not storage.exists(path):
            return None
        content = storage.read_json(path, VERSION, remedy=_REMEDY)
        if content.pop("checksum", None) != digest(content):
            raise _damaged(path, "its checksum differs")
        del content["version"]
        content["sources"] = [SourceList(**each) for each in content["sources"]]
        return cls(**content)


def file_path(folder: str, generation: int, suffix: str) -> str:
    return f"{folder}/selection-{generation}{suffix}"


def work_folder(folder: str, generation: int) -> str:
    """Where a scan keeps what a later one can reuse."""
    return f"{folder}/work-{generation}"


def split_records(folder: str, wanted: str) -> dict[str, str]:
    """By split, the record's path within the folder. Nothing if the selection has no held-out split on record."""
    record = SelectionRecord.read(folder)
    splits = record.splits if record else {}
    for name, facts in splits.items():
        if "missing" in facts and canonical_split(name) == canonical_split(wanted):
            raise TokenloomError(f'The selection {folder} was made without the split "{name}": {facts["missing"]}')
    kept = {name: f"{facts['folder']}/{SELECTION}" for name, facts in splits.items() if "folder" in facts}
    return {"train": SELECTION, **kept} if kept else {}


def stored_model(folder: str) -> bytes | None:
    """The model that gave a selection its scores, if one did. The selection's parent need not be there."""
    record = SelectionRecord.read(folder)
    if record is None or MODEL not in record.files:
        return None
    path = file_path(folder, record.generation, MODEL)
    content = storage.read_bytes(path)
    if xxhash.xxh3_64_hexdigest(content) != record.files[MODEL]["xxh3"]:
        raise _damaged(path, "its checksum differs")
    return content


def open_selection(folder: str, record: SelectionRecord, parent: Node, access: Access) -> Node:
    sources = parent.sources()
    if [source.stream.fingerprint for source in sources] != [each.parent_fingerprint for each in record.sources]:
        had = sum(each.parent_documents for each in record.sources)
        raise _stale(folder, parent, f"it had {had:,} documents, and has {parent.num_documents:,}")
    if record.parent_identity and (changes := parent.identity.changes_since(record.parent_identity)):
        raise _stale(folder, parent, f"its {changes[0]} differ")
    documents, tokens = (_open(folder, record, suffix, access) for suffix in (DOCUMENTS, TOKENS))
    lists: list[StoredArray | ArrayInMemory] = []
    edits = Edits(_open(folder, record, EDITS, access), record.files[EDITS]["xxh3"]) if EDITS in record.files else None
    streams, before, tokens_before = [], 0, 0
    for place, (source, chosen) in enumerate(zip(sources, record.sources, strict=True)):
        lists.append(StoredArray(documents, INT64.itemsize * before, INT64, chosen.documents))
        bounds = StoredArray(tokens, INT64.itemsize * (before + place), INT64, chosen.documents + 1)
        streams.append(source.stream.listed(lists[-1], bounds, chosen.fingerprint, edits, tokens_before))
        before, tokens_before = before + chosen.documents, tokens_before + streams[-1].num_tokens
    evidence = None
    if EVIDENCE in record.files:
        checksum = record.evidence_checksum or record.files[EVIDENCE]["xxh3"]
        evidence = StoredEvidence(file_path(folder, record.generation, EVIDENCE), checksum)
    step = from_stored(record.step, folder) if record.step else None
    selection = Selection(parent, lists, evidence, record.notes, folder, step=step, splits=record.splits, edits=edits)
    named = storage.parent(folder) if record.split else folder
    node = selected_node(selection, streams, Name(storage.name(named), named))
    node.entry = {"type": "file", "path": Location(named)} | ({"split": record.split} if record.split else {})
    return node


def _open(folder: str, record: SelectionRecord, suffix: str, access: Access) -> StoredFile:
    path, expected = file_path(folder, record.generation, suffix), record.files[suffix]["size"]
    file = StoredFile.open(path, access)
    if file.size != expected:
        raise _damaged(path, f"it has {file.size:,} bytes instead of {expected:,}")
    return file


def _stale(folder: str, parent: Node, how: str) -> TokenloomError:
    return TokenloomError(
        f'{folder}: its parent "{parent.name}" has changed since the selection was made ({how}). Restore the parent, '
        "or make the selection again, overwriting it. `tokenloom rebuild` makes it again in a new folder."
    )


def _damaged(path: str, what: str) -> TokenloomError:
    return TokenloomError(f"{path}: damaged ({what}). {_REMEDY}")
