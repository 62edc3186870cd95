"""What a rebuild will run, worked out from the record alone. All that would stop it is found here, before any work.

The root is the dataset that the chain starts from. Every step is run again, those of side branches too, and each
reads the new results of those before it. Benchmarks, joined files and models are read as they are.
"""

import dataclasses
import os
import re
from dataclasses import dataclass
from typing import Any

from tokenloom import storage
from tokenloom.datasets.dataset import Dataset
from tokenloom.display import counted
from tokenloom.errors import TokenloomError
from tokenloom.inspection.chain import SETTINGS, command_of, name_of, short_path, shown_path
from tokenloom.inspection.staleness import change_in, kept_copy, opening_of, place_now, recorded_result
from tokenloom.lazy import lazy
from tokenloom.loading.load import load_node, try_load_node
from tokenloom.loading.selection_files import MODEL, OWN_NAME, STEPS, SelectionRecord, stored_model
from tokenloom.scanning.recording import dataset_input, recorded_fields
from tokenloom.scanning.stored_tokens import known_tokenizer
from tokenloom.scoring.linear_model import LinearModel
from tokenloom.selecting.select import numbering_used
from tokenloom.settings.curation import RebuildSettings, ScoreSettings
from tokenloom.tree.exclusions import excluded_documents, without_excluded
from tokenloom.tree.node import Node
from tokenloom.tree.steps import Step, StepInput, results_in_order, with_inputs

_BY_HAND = "Run that step and those after it by hand; `tokenloom info` prints them."
_LEARNING = ("like", "unlike", "text_field", "learn")  # arguments of `score` that the stored model replaces


@dataclass(frozen=True)
class PlannedStep:
    command: str
    arguments: dict[str, Any]  # as its function takes them
    out: str
    earlier: str | None  # the folder of the result that it makes again
    line: str  # the same, for a shell


class RebuildPlan:
    """The steps of a rebuild. Making a plan raises an error that lists all that cannot be repeated.

    Attributes:
        steps: in the order in which they run.
        changes: a sentence for each input that is not as it was, or that leaves out some of the new data.
    """

    def __init__(self, settings: RebuildSettings) -> None:
        self._settings, self.out = settings, storage.absolute(settings.out)
        last = _last_result(settings.path)
        self._results = results_in_order(last)
        self.root = last
        while self.root.step:
            self._first, self.root = self.root, self.root.step.arguments["data"]
        self._check_out()
        self._folders = _folders_for(self._results, self.out)
        self._in_memory: dict[StepInput, Any] = {}  # what stands for an input that has no path
        self._obstacles: list[str] = []
        self.changes: list[str] = []
        self.steps = list(map(self._planned, self._results))
        if settings.on is not None:
            self._check_keeps_exclusions()
        if self._obstacles:
            listed = "".join(f"\n  {each}" for each in dict.fromkeys(self._obstacles))
            raise TokenloomError(f"{name_of(last)} cannot be rebuilt, and nothing was written:{listed}")
        self.changes = list(dict.fromkeys(self.changes))

    def _check_out(self) -> None:
        read = [each.path for each in self._results]
        if self._settings.on is not None:
            read.append(dataset_input(self._load_on(), self._settings.on).path)
        for path in filter(None, read):
            if _contains(path, self.out) or _contains(self.out, path):
                raise TokenloomError(
                    f"To write {self.out} would change {path}, which it is made from. Pick another `out`."
                )

    def _load_on(self) -> Node:
        assert self._settings.on is not None and self._first.step
        return load_node(self._settings.on, **opening_of(self._first.step))

    @lazy
    def _old_root(self) -> Node | None:
        """As it was, if that is still known: `on` may be the same config, with more in it."""
        assert self._first.step
        if kept := kept_copy(self.root, self._results):
            return kept
        return try_load_node(self.root.path, **opening_of(self._first.step)) if self.root.path else None

    def _check_keeps_exclusions(self) -> None:
        if self._old_root and (exclusions := self._old_root.exclusions):
            included = without_excluded(self._load_on())
            if count := int(excluded_documents(dataclasses.replace(included, exclusions=exclusions)).sum()):
                self._obstacles.append(
                    f"`on` would bring back {counted(count, 'document')} that {name_of(self.root)} excluded. Give it "
                    "the same stages with exclude."
                )

    def _check_needs_no_numbers(self, result: StepInput, step: Step) -> None:
        """Refuse a `select` that names documents by their numbers, which in other data are those of others."""
        if not self._load_on().identity.changes_since({"documents": self.root.identity["documents"]}):
            return
        joined = step.arguments.get("join")
        is_as_it_was = isinstance(joined, StepInput) and not change_in(joined)
        if column := numbering_used(step.arguments.get("where"), step.arguments.get("on") if is_as_it_was else None):
            self._obstacles.append(
                f"{name_of(result)} was chosen or joined by the column {column}, and in `on` the same numbers mean "
                "other documents. Run that step and those after it by hand, with the new numbers."
            )

    def _planned(self, result: StepInput) -> PlannedStep:
        step, out = result.step, self._folders[result.key]
        assert step
        if why := _why_unknown(step):
            self._obstacles.append(f"{name_of(result)} {why}")
            return PlannedStep(step.command, {}, out, None, "")
        arguments = dict(step.arguments)
        if step.model:
            arguments = {name: value for name, value in arguments.items() if name not in (*_LEARNING, "model")}
        arguments = with_inputs(arguments, lambda given: self._input_now(result, step, given))
        if step.model:
            arguments["model"] = self._model_of(result, step)
        if self._settings.on is not None and "state" in arguments and "run" not in arguments:
            arguments |= self._run_behind(result, step)
        if self._settings.on is not None and step.command == "select":
            self._check_needs_no_numbers(result, step)
        line = command_of(Step(step.command, arguments), shown_path(out), {})
        values = with_inputs(arguments, lambda given: self._in_memory.get(given, short_path(given.path or "")))
        return PlannedStep(step.command, values, out, result.path, line)

    def _input_now(self, result: StepInput, step: Step, given: StepInput) -> StepInput:
        """What the step reads this time, in the place of `given`."""
        if given.step:
            return StepInput("dataset", given.name, self._folders[given.key])
        if given.kind == "function":
            return self._function_for(result, given)
        is_data = given is step.arguments["data"]
        opening = opening_of(step) if is_data else {}
        if (on := self._settings.on) is not None:
            if self._is_root(given):
                return self._standing_for(load_node(on, **opening), on)
            # The root's own validation split, as a benchmark.
            split = step.arguments.get("against_split")
            if split and given.path == self.root.path and (node := try_load_node(on, split=split)):
                return self._standing_for(node, on)
        change = change_in(given, **opening) if given.path else None
        if is_data and on is None and (change or not given.path) and (kept := kept_copy(given, self._results)):
            return self._standing_for(kept, Dataset(kept))
        if given.path is None:
            self._obstacles.append(f"{name_of(result)} read {given.name}, which is not stored. {_BY_HAND}")
        elif change and not change.is_there:
            remedy = "Restore it, or pass `on`." if self._is_root(given) else "Restore it."
            self._obstacles.append(f"{name_of(result)} read {name_of(given)}, which {change.how}. {remedy}")
        else:
            self.changes += [f"{name_of(given)} {change.how} than when it was read."] if change else []
            if on is not None and (is_data or (given.kind == "dataset" and step.command == "select")):
                self._check_covers_new_data(result, given, opening)
        return dataclasses.replace(given, path=place_now(given))

    def _run_behind(self, result: StepInput, step: Step) -> dict[str, StepInput]:
        """The argument `run` for a `select` with `state`: an unchanged state is still of a run on the old data."""
        state, data = step.arguments["state"], step.arguments["data"]
        if state.path is None or change_in(state):
            return {}
        if data.path is None or change_in(data, **opening_of(step)):
            self._obstacles.append(
                f"{name_of(result)} read the state of a run on {name_of(data)}, which is no longer as it was. "
                "Restore it."
            )
        return {"run": dataclasses.replace(data, path=place_now(data), step=None)}

    def _is_root(self, given: StepInput) -> bool:
        is_at_its_place = given.path is not None and given.path == self.root.path
        return given.kind == "dataset" and (is_at_its_place or given.identity == self.root.identity)

    def _standing_for(self, node: Node, value: Any) -> StepInput:
        standing = dataclasses.replace(dataset_input(node, value), step=None)
        self._in_memory[standing] = value
        return standing

    def _check_covers_new_data(self, result: StepInput, given: StepInput, opening: dict[str, Any]) -> None:
        """Refuse a side input that covers the old data and not the new, as the step would miss the new documents."""
        assert given.path
        held = {shard.content_key for shard in load_node(given.path, **opening).shards}
        if held.issuperset(shard.content_key for shard in self._load_on().shards):
            return
        if self._old_root and held.issuperset(shard.content_key for shard in self._old_root.shards):
            self._obstacles.append(
                f"{name_of(result)} read {name_of(given)}, which covers all of {name_of(self.root)} but not all "
                "of `on`. Add the new data to it."
            )
        else:
            self.changes.append(f"{name_of(result)} reads {name_of(given)} again, which covers only a part of `on`.")

    def _function_for(self, result: StepInput, given: StepInput) -> StepInput:
        """A record only names a function, and nothing is ever imported by that name.

        A name that several steps share stands for none. Such a function goes by the folder of its new result.
        """
        functions = self._settings.functions or {}
        others = {name for each in self._results if each is not result for name in _names_of_function(each)}
        folder = storage.name(self._folders[result.key])
        names = [name for name in _names_of_function(result) if name not in others] or [folder]
        standing = dataclasses.replace(given)
        if name := next((each for each in names if each in functions), None):
            self._in_memory[standing] = functions[name]
        else:
            self._obstacles.append(
                f"{name_of(result)} was scored by the Python function {given.name}. Call tl.rebuild with "
                f"functions={{{names[0]!r}: ...}}."
            )
        return standing

    def _model_of(self, result: StepInput, step: Step) -> StepInput:
        """The folder that holds the model which this step applied: its own result, or the one that it named."""
        applied = step.arguments.get("model")
        for folder in filter(None, [result.path, applied and place_now(applied)]):
            record = SelectionRecord.read(folder)
            if record and record.files.get(MODEL, {}).get("xxh3") == step.model:
                self._check_model_fits(folder, step)
                return StepInput("file", storage.name(folder), folder)
        self._obstacles.append(f"{name_of(result)} no longer holds the model that it was scored by. Restore it.")
        return result

    def _check_model_fits(self, folder: str, step: Step) -> None:
        if self._settings.on is None or "tokenizer" in step.arguments:
            return
        data = self._load_on()
        if not (tokenizer := known_tokenizer(data, None)):
            return
        learned_on = LinearModel.from_bytes(folder, stored_model(folder) or b"").tokenizer
        if not tokenizer.extends(learned_on["fingerprint"], learned_on["vocab_size"]):
            self._obstacles.append(
                f"The model in {shown_path(folder)} was learned on the ids of {learned_on['name']}, and `on` has those "
                f"of {tokenizer.name}. Rebuild on data with the old tokenizer, and `tokenloom prepare` the result."
            )


def _last_result(path: Any) -> StepInput:
    found = recorded_result(path) or dataset_input(load_node(path), path)
    if found.step is None:
        raise TokenloomError(
            f"{name_of(found)} is no selection, so it has no steps. Pass a result of {', '.join(SETTINGS)}."
        )
    return found


def _why_unknown(step: Step) -> str | None:
    """Why the step cannot be run, or None. A record may not set what is never recorded, such as `out`."""
    if not step.is_recorded:
        how = (
            f"by an older `tokenloom {step.command}`, which recorded no step"
            if step.command
            else "from a list of numbers"
        )
        return f"was made {how}. {_BY_HAND}"
    known = recorded_fields(SETTINGS[step.command]) if step.command in SETTINGS else {}
    unknown = [name for name in step.arguments if name not in known]
    return f"was made by {step.command} with {unknown[0]}, which this version lacks. Upgrade it." if unknown else None


def _names_of_function(result: StepInput) -> list[str]:
    """The keys of `functions` that can name its function: the function's name, and that of its column."""
    arguments = result.step.arguments if result.step else {}
    if "function" not in arguments:
        return []
    own = arguments["function"].name
    return [own] * own.isidentifier() + [arguments.get("name", ScoreSettings.name)]


def _folders_for(results: list[StepInput], out: str) -> dict[str, str]:
    """The new folder of each result, by its key: `out` for the last, and one inside it for each of the others."""
    folders = {results[-1].key: out}
    for number, result in enumerate(results[:-1], 1):
        name = storage.name(result.path or "")
        if not name or OWN_NAME.fullmatch(name) or re.fullmatch(r"\.+", name):
            name = f"step-{number}"
        while f"{out}/{STEPS}/{name}" in folders.values():
            name += f"-{number}"
        folders[result.key] = f"{out}/{STEPS}/{name}"
    return folders


def _contains(folder: str, path: str) -> bool:
    outer, inner = (each if storage.is_url(each) else os.path.realpath(each) for each in (folder, path))
    return f"{inner}/".startswith(f"{outer}/")
