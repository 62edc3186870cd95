"""The steps that led to a dataset, as commands to paste into a shell, each with what it found or removed."""

import dataclasses
import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

from tokenloom import storage
from tokenloom.display import CONTROL, counted, one_line, percent
from tokenloom.loading.load import load_node
from tokenloom.loading.selection_files import OWN_NAME
from tokenloom.scanning.recording import dataset_input, recorded_fields
from tokenloom.settings import curation
from tokenloom.settings.declare import about_of, flag_of
from tokenloom.tree.node import Node
from tokenloom.tree.steps import Step, StepInput, results_in_order, with_inputs

SETTINGS: dict[str, type] = {
    "select": curation.SelectSettings,
    "find": curation.FindSettings,
    "duplicates": curation.DuplicatesSettings,
    "leaks": curation.LeaksSettings,
    "score": curation.ScoreSettings,
}
_LONGEST_COMMENT = 500
_SOUGHT = ("phrases", "ids", "regex")  # arguments that quote the documents that were found


def results_behind(node: Node) -> list[StepInput]:
    """The result of every step that led to the dataset, side branches included, in an order in which they can run."""
    return results_in_order(*map(dataset_input, _outermost_selections(node)))


def _outermost_selections(node: Node) -> list[Node]:
    """The selections that are no other's parent. There may be several, as a recorded chain stops at a config."""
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
    places, chain = _folders_of(results), []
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
        return f"scored {counted(documents, 'document')}"
    if step.get("passages"):  # the documents' tokens would be taken for those of the passages
        return f"found repeated passages in {documents:,} of {all_documents:,} documents"
    if step["tool"] not in ("select", ""):
        share = percent(tokens / max(all_tokens, 1))
        return f"found {documents:,} of {all_documents:,} documents, with {share} of the tokens"
    change = f"{'added' if tokens > all_tokens else 'removed'} {percent(abs(tokens - all_tokens) / max(all_tokens, 1))}"
    return f"{counted(all_documents, 'document')} became {documents:,}, which {change} of the tokens"


def _folders_of(results: Sequence[StepInput]) -> dict[str, str]:
    """By its key, the folder of each result. One that never had a folder of its own is given a name."""
    places = {}
    for number, result in enumerate(results, 1):
        has_own = result.path and not OWN_NAME.fullmatch(storage.name(result.path))
        places[result.key] = shown_path(result.path) if result.path and has_own else f"step-{number}"
    return places


def shown_path(path: str) -> str:
    return storage.without_credentials(short_path(path))


def short_path(path: str) -> str:
    """The path relative to the working directory, if it lies inside that."""
    if storage.is_url(path) or not path.startswith(os.getcwd().rstrip("/") + "/"):
        return path
    path = os.path.relpath(path)
    return f"./{path}" if path[0] in "-~" else path


def command_of(step: Step, out: str, places: dict[str, str]) -> str:
    """The step as a line for a shell, or as a comment if no command line can express it."""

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
    """The words of a command line that give a setting this value. None if there is no way to type it."""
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
    """A comment that is safe to paste. An interactive zsh would run it, so shell syntax in it is quoted."""
    line = one_line(text, _LONGEST_COMMENT)
    return f"# {_quoted(line) if re.search('[$`;|&<>]', line) else line}"


def name_of(given: StepInput) -> str:
    return shown_path(given.path) if given.path else f'"{given.name}"'
