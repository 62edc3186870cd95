"""Is what a recorded step read still as it was? `verify` reports the changes, and `rebuild` plans round them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.inspection.chain import name_of
from tokenloom.loading.load import folder_of, load_node, try_load_node
from tokenloom.loading.selection_files import SelectionRecord
from tokenloom.scanning.recording import identity_of_files
from tokenloom.settings.datasets import OpenSettings
from tokenloom.tree.node import Node
from tokenloom.tree.steps import Step, StepInput, from_stored


def place_now(given: StepInput) -> str | None:
    """Where the input is now: at its path relative to the selection, or else where it was when it was read."""
    has_stayed = given.path and given.first_path and not identity_of_files(given.path)
    return given.first_path if has_stayed else given.path


def recorded_result(path: Any) -> StepInput | None:
    """A stored selection's chain, from its record alone. So it works if the selection is stale or its data gone."""
    folder = folder_of(path)
    record = SelectionRecord.read(folder) if folder else None
    if not (folder and record and record.step):
        return None
    return StepInput("dataset", storage.name(folder), folder, step=from_stored(record.step, folder))


def opening_of(step: Step) -> dict[str, Any]:
    """The step's arguments that say how to load its data, such as `split`."""
    return {name: value for name, value in step.arguments.items() if hasattr(OpenSettings, name)}


class Change(NamedTuple):
    how: str  # the rest of a sentence about the input
    is_there: bool = True


def change_in(given: StepInput, **opening: Any) -> Change | None:
    """How an input differs from when it was read. None if it does not, or if it has no path to look at."""
    if (path := place_now(given)) is None:
        return None
    missing = Change("is missing", is_there=False)
    if given.kind == "file":
        now = identity_of_files(path)
        return None if now == given.identity else Change("has other content") if now else missing
    try:
        changes = load_node(path, **opening, mmap=False).identity.changes_since(given.identity)
    except TokenloomError as error:
        return Change(f"cannot be loaded ({error})", is_there=False) if storage.exists(path) else missing
    return Change(f"has other {changes[0]}") if changes else None


def kept_copy(data: StepInput, results: Sequence[StepInput]) -> Node | None:
    """The dataset `data` as it was, from the copy of its config that a selection of it stores. None if none has it."""
    for result in results:
        is_its_parent = result.step and result.step.arguments["data"].identity == data.identity
        node = try_load_node(result.path) if is_its_parent and result.path else None
        if node and node.selection and not node.selection.parent.identity.changes_since(data.identity):
            return node.selection.parent
    return None


def changes_behind(results: Sequence[StepInput]) -> Iterator[tuple[str, Change]]:
    """For each input of these steps that is not as it was: a sentence that names both, and the change."""
    for result in results:
        assert result.step
        for name, given in result.step.inputs():
            change = change_in(given, **(opening_of(result.step) if name == "data" and not given.step else {}))
            if change and not (name == "data" and kept_copy(given, results)):
                yield f"{name_of(result)} ({result.step.command}): {name_of(given)} {change.how}", change
