"""How a selection was made: a command, its arguments, and what it read, which other steps may have made in turn.

A selection keeps its whole chain, so it can be made again after the results along the way have been deleted.
All of it is plain data. docs/formats.md describes the stored form.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

from tokenloom import storage
from tokenloom.arrays import digest
from tokenloom.lazy import lazy


@dataclass(frozen=True, eq=False)
class Step:
    command: str  # empty for a list of numbers
    arguments: dict[str, Any]  # those that are not at their default: JSON values, with a `StepInput` for what was read
    documents: int = 0  # in the dataset that it was run on
    tokens: int = 0
    is_recorded: bool = True  # if not, it has only the argument "data"
    model: str = ""  # for `score`: the checksum of the model that it applied

    @lazy
    def key(self) -> str:
        """A digest that is equal for the same command on the same inputs."""
        return digest([self.command, with_inputs(self.arguments, lambda each: each.key)])

    def inputs(self) -> Iterator[tuple[str, "StepInput"]]:
        """All that the step read, each with the name of its argument."""
        for name, value in self.arguments.items():
            found: list[StepInput] = []
            with_inputs(value, found.append)
            yield from ((name, each) for each in found)


@dataclass(frozen=True, eq=False)
class StepInput:
    """Something that a step read, as it was then. Of a "function" or an "object" only the name is known."""

    kind: Literal["dataset", "file", "function", "object"]
    name: str
    path: str | None = None  # absolute; None if it was only in memory
    identity: dict[str, str] = field(default_factory=dict)
    documents: int | None = None
    tokens: int | None = None
    step: Step | None = None  # that made it
    first_path: str | None = None  # where a file was when it was read, since it may stay behind when folders move

    @lazy
    def key(self) -> str:
        """A digest that is equal wherever in a chain the same thing was read."""
        return digest([self.kind, self.path or self.name, self.identity, self.step and self.step.key])


def with_inputs(value: Any, change: Callable[[StepInput], Any]) -> Any:
    """Arguments, or one of them, with something else in the place of each input."""
    if isinstance(value, list):
        return [with_inputs(each, change) for each in value]
    if isinstance(value, dict):
        return {key: with_inputs(each, change) for key, each in value.items()}
    return change(value) if isinstance(value, StepInput) else value


def in_order_made(*results: StepInput) -> list[StepInput]:
    """These and all that led to them, each once, and after whatever its step read."""
    ordered: dict[str, StepInput] = {}

    def visit(made: StepInput) -> None:
        if made.key not in ordered:
            for _, each in made.step.inputs() if made.step else ():
                visit(each)
            ordered[made.key] = made

    for result in results:
        visit(result)
    return list(ordered.values())


def results_in_order(*results: StepInput) -> list[StepInput]:
    """`in_order_made`, less the inputs that no step made."""
    return [each for each in in_order_made(*results) if each.step]


def as_stored(step: Step, folder: str, stored_since: Mapping[Step | None, str]) -> dict[str, Any]:
    """The chain as JSON, with paths relative to `folder`. `stored_since` places results that were read in memory."""
    inputs = in_order_made(*(each for _, each in step.inputs()))
    numbers = {each.key: number for number, each in enumerate(inputs)}

    def stored_value(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(stored_value, value))
        if isinstance(value, dict):
            return {"mapping": value}
        return {"input": numbers[value.key]} if isinstance(value, StepInput) else value

    def stored_step(step: Step) -> dict[str, Any]:
        arguments = {name: stored_value(value) for name, value in step.arguments.items()}
        return _values_of(step) | {"arguments": arguments}

    def stored_input(given: StepInput) -> dict[str, Any]:
        path = given.path or stored_since.get(given.step)
        content = _values_of(given)
        path = path and storage.without_credentials(storage.relative(path, folder))
        content |= {"path": path, "step": given.step and stored_step(given.step)}
        return {name: value for name, value in content.items() if value is not None}

    return stored_step(step) | {"inputs": list(map(stored_input, inputs))}


def from_stored(content: dict[str, Any], folder: str) -> Step:
    inputs: list[StepInput] = []

    def value_of(stored: Any) -> Any:
        if isinstance(stored, list):
            return list(map(value_of, stored))
        if isinstance(stored, dict):
            return inputs[stored["input"]] if "input" in stored else stored["mapping"]
        return stored

    def step_of(stored: dict[str, Any]) -> Step:
        arguments = {name: value_of(value) for name, value in stored["arguments"].items()}
        return replace(Step(**stored), arguments=arguments)

    for each in content["inputs"]:
        path, step = each.get("path"), each.get("step")
        inputs.append(StepInput(**each | {"path": path and storage.join(folder, path), "step": step and step_of(step)}))
    return step_of({name: value for name, value in content.items() if name != "inputs"})


def _values_of(record: Step | StepInput) -> dict[str, Any]:
    return {each.name: getattr(record, each.name) for each in fields(record)}
