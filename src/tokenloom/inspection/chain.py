"""The steps that led to a dataset: as commands to paste, and whether what they read is still the same."""

import dataclasses
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tokenloom import storage
from tokenloom.display import CONTROL, one_line, percent
from tokenloom.errors import TokenloomError
from tokenloom.loading.load import folder_of, load_node
from tokenloom.loading.selection_files import OWN_NAME, SelectionRecord
from tokenloom.scanning.recording import dataset_input, identity_of_files, recorded_fields
from tokenloom.settings import curation
from tokenloom.settings.datasets import OpenSettings
from tokenloom.settings.declare import about_of, flag_of
from tokenloom.tree.node import Node
from tokenloom.tree.steps import Step, StepInput, from_stored, in_order_made, with_inputs

SETTINGS: dict[str, type] = {
    "select": curation.SelectSettings,
    "find": curation.FindSettings,
    "duplicates": curation.DuplicatesSettings,
    "leaks": curation.LeaksSettings,
    "score": curation.ScoreSettings,
}
_LONGEST_COMMENT = 500
_SOUGHT = ("phrases", "ids", "regex")  # they are text of the documents that were found


def results_behind(node: Node) -> list[StepInput]:
    """Of every step that its documents came through, side branches included, in the order in which they can run."""
    return [each for each in in_order_made(*map(dataset_input, _outermost_selections(node))) if each.step]


def _outermost_selections(node: Node) -> list[Node]:
    """Those that no other's chain holds, as it ends at a config of selections."""
    selections = list(node.selections())
    parents = {id(each.selection.parent) for each in selections if each.selection}
    outermost = (each for each in reversed(selections) if id(each) not in parents)
    # A selection is one result, whichever of its splits is read.
    return [load_node(each.entry["path"], mmap=False) if "split" in each.entry else each for each in outermost]


def chain_of(node: Node, with_phrases: bool = True) -> list[dict[str, Any]]:
    """For each step, its command, and the size of its result beside that of its data."""
    if node.selection and "split" in node.entry:  # the sizes on record are those of training
        return []
    results = results_behind(node)
    places, chain = places_of(results), []
    for result in results:
        assert result.step
        sizes = {"documents": result.documents, "tokens": result.tokens}
        sizes |= {"parent_documents": result.step.documents, "parent_tokens": result.step.tokens}
        step = result.step
        if not with_phrases:
            hidden = {name: ["…"] for name in _SOUGHT if name in step.arguments}
            step = dataclasses.replace(step, arguments=step.arguments | hidden)
        command = command_of(step, places[result.key], places)
        kind = {"passages": True} if step.arguments.get("passages") else {}
        chain.append({"name": result.name, "tool": result.step.command, "command": command, **kind, **sizes})
    return chain


def outcome_of(step: dict[str, Any]) -> str:
    """What a step of `chain_of` found or removed, in words."""
    documents, tokens = step["documents"], step["tokens"]
    all_documents, all_tokens = step["parent_documents"], step["parent_tokens"]
    if step["tool"] == "score":
        return f"scored {documents:,} documents"
    if step.get("passages"):  # the documents' tokens would be taken for those of the passages
        return f"found repeated passages in {documents:,} of {all_documents:,} documents"
    if step["tool"] not in ("select", ""):
        share = percent(tokens / max(all_tokens, 1))
        return f"found {documents:,} of {all_documents:,} documents, with {share} of the tokens"
    change = f"{'added' if tokens > all_tokens else 'removed'} {percent(abs(tokens - all_tokens) / max(all_tokens, 1))}"
    return f"{all_documents:,} documents became {documents:,}, which {change} of the tokens"


def places_of(results: Sequence[StepInput]) -> dict[str, str]:
    """By its key, the folder of each result. One that never had a folder of its own is given a name."""
    places = {}
    for number, result in enumerate(results, 1):
        has_own = result.path and not OWN_NAME.fullmatch(storage.name(result.path))
        places[result.key] = shown_path(result.path) if result.path and has_own else f"step-{number}"
    return places


def shown_path(path: str) -> str:
    return storage.without_credentials(short_path(path))


def short_path(path: str) -> str:
    """From the working directory, if it lies there."""
    if storage.is_url(path) or not path.startswith(os.getcwd().rstrip("/") + "/"):
        return path
    path = os.path.relpath(path)
    return f"./{path}" if path[0] in "-~" else path


def command_of(step: Step, out: str, places: dict[str, str]) -> str:
    """A line for a shell. What no command can say is a comment."""

    def spelled(given: StepInput) -> str:
        return places.get(given.key) or (shown_path(given.path) if given.path else given.name)

    arguments = with_inputs(step.arguments, spelled)
    if not step.is_recorded:
        how = f"`{step.command}`, whose arguments are not recorded" if step.command else "a list of numbers"
        return _comment(f"{out} was made from {arguments['data']} by {how}")
    fields = recorded_fields(SETTINGS[step.command]) if step.command in SETTINGS else {}
    typed = [_words(fields[name], value) if name in fields else None for name, value in arguments.items()]
    if None in typed or not all(each.path or each.step for _, each in step.inputs()):
        listed = ", ".join(f"{name}={value!r}" for name, value in (arguments | {"out": out}).items())
        return _comment(f"tl.{step.command}({listed})")
    positional, flags = list[str](), list[str]()
    for name, words in zip(arguments, typed, strict=True):
        (flags if fields[name].kw_only or name == "against" else positional).extend(words or ())
    flags += [flag_of("out"), out]
    words = [*flags, "--", *positional] if any(each.startswith("-") for each in positional) else positional + flags
    return " ".join(["tokenloom", step.command, *map(_quoted, words)])


def _words(field: dataclasses.Field[Any], value: Any) -> list[str] | None:
    """What is typed to give a setting this value. None if nothing is."""
    about = about_of(field)
    if switch := next((each for each in about.switches if each.value == value), None):
        return [flag_of(switch.name)]
    if not about.has_flag or (isinstance(value, dict) and not about.parse):
        return None
    if isinstance(value, bool):
        return [flag_of(field.name if value else f"no_{field.name}")]
    is_several = about.repeatable and isinstance(value, list) and not all(isinstance(each, int) for each in value)
    between = "=" if "=" in (about.metavar or "") else ","
    if between == "=" and any("=" in pair[0] for pair in value):  # the command would part it at the wrong one
        return None
    texts = [_text(each, between) for each in (value if is_several else [value])]
    if not field.kw_only and field.name != "against":
        return texts
    return [word for text in texts for word in (flag_of(field.name), text)]


def _text(value: Any, between: str) -> str:
    if isinstance(value, dict):
        return ",".join(f"{key}:{each}" for key, each in value.items())
    return between.join(map(str, value)) if isinstance(value, list) else str(value)


def _quoted(word: str) -> str:
    """For a POSIX shell, on one line, and without a character that a terminal would act on."""
    if CONTROL.search(word) or re.search("[\n\t]", word):
        data = word.encode(errors="surrogateescape")
        return "$'" + "".join(chr(n) if 32 <= n < 127 and n not in b"'\\!" else f"\\{n:03o}" for n in data) + "'"
    # Round SQL's single quotes, double ones are easier to read than what `shlex` writes.
    return f'"{word}"' if "'" in word and not re.search(r'["$`\\!]', word) else shlex.quote(word)


def _comment(text: str) -> str:
    """At its prompt, zsh takes no line for a comment."""
    line = one_line(text, _LONGEST_COMMENT)
    return f"# {_quoted(line) if re.search('[$`;|&<>]', line) else line}"


def place_now(given: StepInput) -> str | None:
    """A file moves with the selection, or stays where it was."""
    has_stayed = given.path and given.first_path and not identity_of_files(given.path)
    return given.first_path if has_stayed else given.path


def recorded_result(path: Any) -> StepInput | None:
    """That of a stored selection, which is not loaded for this. So it may be stale, or its data gone."""
    folder = folder_of(path)
    record = SelectionRecord.read(folder) if folder else None
    if not (folder and record and record.step):
        return None
    return StepInput("dataset", storage.name(folder), folder, step=from_stored(record.step, folder))


def opening_of(step: Step) -> dict[str, Any]:
    """How it loaded its data."""
    return {name: value for name, value in step.arguments.items() if hasattr(OpenSettings, name)}


def loaded(path: Any, **opening: Any) -> Node | None:
    try:
        return load_node(path, **opening, mmap=False)
    except TokenloomError:
        return None


class Change(NamedTuple):
    how: str  # the rest of a sentence about the input
    is_there: bool = True


def change_in(given: StepInput, **opening: Any) -> Change | None:
    """How it differs from when it was read. None if it does not, or if it has no path to look at."""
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
    """A selection has its own copy of its parent's config, whatever has become of the file."""
    for result in results:
        is_its_parent = result.step and result.step.arguments["data"].identity == data.identity
        node = loaded(result.path) if is_its_parent and result.path else None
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


def name_of(given: StepInput) -> str:
    return shown_path(given.path) if given.path else f'"{given.name}"'
