"""The well-known shapes of fine-tuning records, and the usual names of their fields.

A shape is only ever offered as advice, and never guessed. A side field is one that changes what a record should train.
If it is filled and the user did not name it, it is a hazard.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from tokenloom.hazards import Hazard
from tokenloom.inputs.blocks import Block, ValueColumn
from tokenloom.inputs.options import Field
from tokenloom.recipes.values import Values, from_json_text, holds_messages
from tokenloom.shards.columns import FALSE_VERDICTS, VERDICTS

_CONVERSATIONS = ("messages", "conversations", "conversation", "items")
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")
_ANSWERS = ("completion", "output", "response", "solution", "answer")

SYSTEMS = ("system", "system_prompt", "instructions")
TOOLS = ("tools", "functions")
PROMPTS = ("prompt", "question")
CONTEXTS = ("input", "context")
MASKS = ("assistant_masks", "completion_mask", "loss_mask")
MEDIA = tuple(kind + ending for kind in ("image", "video", "audio") for ending in ("s", "", "_url", "_urls", "_path"))
NO_LOSS_LABEL = -100
_UNUSED = "unused "  # starts the role of a side field


def settings_for(record: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that read this record. Empty, unless its shape is a well-known one."""
    return _ids(record) or _preference(record) or _conversation(record) or _pair(record)


def _first(record: Mapping[str, Any], names: tuple[str, ...], fits: Callable[[Any], bool]) -> str | None:
    return next((name for name in names if name in record and fits(record[name])), None)


def _is_said(value: Any) -> bool:
    return isinstance(value, str) or holds_messages(value)


def _is_conversation(value: Any) -> bool:
    return holds_messages(from_json_text(value))


def _ids(record: Mapping[str, Any]) -> dict[str, Any]:
    if "input_ids" not in record:
        return {}
    if isinstance(record.get("labels"), list):
        return {"ids_field": "input_ids", "labels_field": "labels"}
    return {"ids_field": "input_ids"} | _present(record, "mask_field", MASKS)


def _conversation(record: Mapping[str, Any]) -> dict[str, Any]:
    name = _first(record, _CONVERSATIONS, _is_conversation)
    return {"messages_field": name} | _side_settings(record) if name else {}


def _preference(record: Mapping[str, Any]) -> dict[str, Any]:
    if not (_is_said(record.get("chosen")) and _is_said(record.get("rejected"))):
        return {}
    sides = {"chosen_field": "chosen", "rejected_field": "rejected"}
    holds_its_prompt = isinstance(record["chosen"], list) and record["chosen"][:1] == record["rejected"][:1]
    prompt = _first(record, _QUESTIONS, _is_said) or _first(record, _CONVERSATIONS, holds_messages)
    if prompt and not (holds_its_prompt and len(record["chosen"]) > 1):
        return _prompted(record, prompt, "chosen", sides)
    return sides | (_side_settings(record) if holds_messages(record["chosen"]) else {})


def _pair(record: Mapping[str, Any]) -> dict[str, Any]:
    prompt, answer = _first(record, _QUESTIONS, _is_said), _first(record, _ANSWERS, _is_said)
    return _prompted(record, prompt, answer, {"completion_field": answer}) if prompt and answer else {}


def _prompted(record: Mapping[str, Any], prompt: str, answer: str, answer_settings: dict[str, Any]) -> dict[str, Any]:
    context = _first(record, CONTEXTS, lambda value: value is None or isinstance(value, str))
    names = f"{prompt},{context}" if prompt == "instruction" and context else prompt
    side_settings = _side_settings(record)
    # TRL's own names stand for text that runs on. Under any others, they are a question and its answer.
    runs_on = prompt == "prompt" and answer in ("completion", "chosen") and not side_settings
    is_text = isinstance(record[prompt], str) and isinstance(record[answer], str)
    return (
        {"prompt_field": names} | answer_settings | ({"chat": True} if is_text and not runs_on else {}) | side_settings
    )


def _side_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    return _present(record, "system_field", SYSTEMS) | _present(record, "tools_field", TOOLS)


def _present(record: Mapping[str, Any], setting: str, names: tuple[str, ...]) -> dict[str, Any]:
    """The setting with the first of these fields that the record has, if any."""
    return next(({setting: name} for name in names if name in record), {})


def is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "null")
    return value is not None and (not isinstance(value, list | dict) or len(value) > 0)


def _holds(number: int) -> Callable[[Any], bool]:
    return lambda value: isinstance(listed := from_json_text(value), list) and number in listed


def _is_false(value: Any) -> bool:
    return isinstance(value, int | float | str) and str(value).lower() in FALSE_VERDICTS


class _SideField(NamedTuple):
    cause: str  # follows the field's name, which is {0}
    matters: Callable[[Any], bool] = is_filled
    hazard: str = "unused-fields"


_SYSTEM = _SideField('is not used. Pass `system_field="{0}"` (with `chat=True`, for plain text).')
_TOOLS = _SideField('is not used. Pass `tools_field="{0}"` (with `chat=True`, for plain text).')
_CONTEXT = _SideField('is not used. Add it to the prompt: `prompt_field="NAME,{0}"`.')
_MASK = _SideField('is not used, so every id would take loss. Pass `mask_field="{0}"`.', _holds(0))
_VERDICT = _SideField(
    "is false, which in KTO data marks a bad answer, and it would be trained on like a good one. Pass "
    '`keep="label={0}"`. Then train on to_dataset("kto"), or take the good answers with '
    '`tokenloom select --where "label::boolean is not false"`.',
    _is_false,
    "bad-answers",
)
_KNOWN = {
    **dict.fromkeys(SYSTEMS, _SYSTEM),
    **dict.fromkeys(TOOLS, _TOOLS),
    **dict.fromkeys(CONTEXTS, _CONTEXT),
    **dict.fromkeys(MASKS, _MASK),
    **dict.fromkeys(VERDICTS, _VERDICT),
    **dict.fromkeys(MEDIA, _SideField("is filled, and only text can be stored.", hazard="images")),
    "reasoning": _SideField("is not used. Write the answer as a message, with it as reasoning_content."),
    "history": _SideField("is not used. Write the whole conversation as messages, and pass `messages_field`."),
    "labels": _SideField('is not used, so every id would take loss. Pass `labels_field="{0}"`.', _holds(NO_LOSS_LABEL)),
    "attention_mask": _SideField(
        'marks padding, which would take loss. If there are no labels and no other mask, pass `mask_field="{0}"`.',
        _holds(0),
    ),
}


def watched(names: Iterable[str], used: Iterable[Field]) -> tuple[Field, ...]:
    """Fields for those of these names that are not used."""
    taken = {field.name for field in used}
    return tuple(
        Field(_UNUSED + name, name, is_optional=True, is_extra=True, is_only_watched=True)
        for name in names
        if name not in taken
    )


class Unused(NamedTuple):
    """A watched field that a record fills."""

    hazard: Hazard
    system: str | None  # its text, if it is a system prompt

    def is_lost_from(self, record: Values) -> bool:
        """Many datasets repeat the conversation's system message in a field."""
        return self.system is None or self.system.strip() != record.own_system


def split_off_unused(block: Block) -> tuple[Block, dict[int, list[Unused]]]:
    """The block without its watched fields, and those that are filled, by the index of the record."""
    filled: dict[int, list[Unused]] = {}
    roles = [role for role in block.columns if role.startswith(_UNUSED)]
    for role in roles:
        name = role.removeprefix(_UNUSED)
        cause, matters, hazard_name = _KNOWN[name]
        hazard = Hazard(hazard_name, f'the field "{name}" {cause.format(name)}')
        for index, value in enumerate(block.column(role, ValueColumn).values):
            if value is not None and matters(value):
                system = value if name in SYSTEMS and isinstance(value, str) else None
                filled.setdefault(index, []).append(Unused(hazard, system))
    return Block({role: each for role, each in block.columns.items() if role not in roles}, block.rows), filled
