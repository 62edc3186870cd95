"""`tl.verify`."""

from typing import Any

from tokenloom import storage
from tokenloom.arrays import numbers_in_blocks
from tokenloom.errors import TokenloomError, and_more
from tokenloom.inspection.chain import results_behind
from tokenloom.inspection.staleness import changes_behind, recorded_result
from tokenloom.loading.load import folder_of, load_node
from tokenloom.loading.selection_files import SelectionRecord, file_path
from tokenloom.settings.declare import takes_arguments_of
from tokenloom.settings.tools import VerifySettings
from tokenloom.shards import folder
from tokenloom.shards.description import DESCRIPTION, Description
from tokenloom.tree.node import Node
from tokenloom.tree.selected import parent_documents
from tokenloom.tree.steps import StepInput, results_in_order

_LISTED_FAULTS = 20
_STEP_DOCUMENTS = 1 << 20


@takes_arguments_of(VerifySettings)
def verify(settings: VerifySettings) -> dict[str, int]:
    """Read everything, and raise an error that lists whatever is not as it was written.

    Of a prepared folder or a selection, every split is checked. Other tools' shards have no checksums, so only their
    indexes are.
    Returns the counts "shards" and "shards_with_checksums", and "selections" if any are stored. A step is stale if
    what it read has changed. "missing_inputs" counts what steps read that is no longer there to check.
    """
    root = folder_of(settings.path)
    manifest = folder.read_manifest(root) if root else None
    faults: list[str] = []
    selections: dict[str, Node] = {}
    results: list[StepInput] = []
    if manifest:
        checked = {name: _check(f"{root}/{name}", facts) for name, facts in manifest["files"].items()}
        faults += filter(None, checked.values())
        stems, others = [f"{root}/{name}" for name in manifest["shards"] if not checked[name + DESCRIPTION]], []
    else:
        try:
            node = load_node(settings.path, dtype=settings.dtype)
        except TokenloomError:
            if recorded := recorded_result(settings.path):
                _check_steps(results_in_order(recorded))
            raise
        results = results_behind(node)
        splits = node.selection.splits if root and node.selection else {}
        kept = [name for name, facts in splits.items() if "folder" in facts]
        nodes = [node, *(load_node(settings.path, split=name, dtype=settings.dtype) for name in kept)]
        shards = [shard for each in nodes for shard in each.shards]
        selections = {place: found for each in nodes for place, found in _stored_selections(each).items()}
        stems = [shard.stem for shard in shards if shard.description]
        others = [shard for shard in shards if not shard.description]
    for stem in stems:
        description = Description.read(stem + DESCRIPTION)
        if description.name != storage.name(stem):
            faults.append(f"{stem}: it was written as {description.name}")
        faults += [fault for suffix, facts in description.files.items() if (fault := _check(stem + suffix, facts))]
    for shard in others:
        try:
            shard.check_index()
        except TokenloomError as error:
            faults.append(str(error))
    _refuse(faults, "delete them and run the same `tokenloom prepare` again")
    faults = [fault for place, node in selections.items() for fault in _faults_of_selection(place, node)]
    _refuse(faults, "make the selection again, as with `tokenloom select --overwrite`")
    counts = {"shards": len(stems) + len(others), "shards_with_checksums": len(stems)}
    more = {"selections": len(selections), "missing_inputs": _check_steps(results)}
    return counts | {name: count for name, count in more.items() if count}


def _check_steps(results: list[StepInput]) -> int:
    """Raise if an input of a step has changed. Returns how many are gone: a selection needs only its parent."""
    changes = list(changes_behind(results))
    if stale := [f"\n  {sentence} than when it was read" for sentence, change in changes if change.is_there]:
        raise TokenloomError(f"Stale steps:{''.join(stale)}\nRestore what changed, or run `tokenloom rebuild`.")
    return len(changes)


def _refuse(faults: list[str], remedy: str) -> None:
    if faults:
        listed = "".join(f"\n  {fault}" for fault in faults[:_LISTED_FAULTS]) + and_more(_LISTED_FAULTS, len(faults))
        raise TokenloomError(f"Not as written:{listed}\nRestore these, or {remedy}.")


def _stored_selections(node: Node) -> dict[str, Node]:
    """The stored selections that the dataset draws on or excludes, by their folders."""
    found = (each for top in [node, *(excluded for _, excluded in node.exclusions)] for each in top.selections())
    return {each.selection.folder: each for each in found if each.selection and each.selection.folder}


def _faults_of_selection(place: str, node: Node) -> list[str]:
    record, selection = SelectionRecord.read(place), node.selection
    assert record and selection
    checked = (_check(file_path(place, record.generation, suffix), facts) for suffix, facts in record.files.items())
    if (faults := list(filter(None, checked))) or selection.edits:
        return faults
    # The fingerprint of another tool's shard does not cover its index.
    for documents in numbers_in_blocks(node.num_documents, _STEP_DOCUMENTS):
        in_parent = selection.parent.stream.lengths_of(parent_documents(selection, documents))
        if len(differing := documents[in_parent != node.stream.lengths_of(documents)]):
            return [f"{place}: its document {differing[0]:,} has another length in the parent, which has changed"]
    return []


def _check(path: str, facts: dict[str, Any]) -> str | None:
    entry = storage.stat(path)
    if entry is None:
        return f"{path}: missing"
    if entry.size != facts["size"]:
        return f"{path}: {entry.size:,} bytes instead of {facts['size']:,}"
    return None if storage.checksum_of(path) == facts["xxh3"] else f"{path}: its checksum differs"
