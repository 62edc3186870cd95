"""The well-known shapes of fine-tuning records. They are only ever offered as advice: no shape is guessed."""

from collections.abc import Callable, Mapping
from typing import Any

from tokenloom.recipes.side_fields import CONTEXTS, MASKS, SYSTEMS, TOOLS
from tokenloom.recipes.values import from_json_text, holds_messages

_CONVERSATIONS = ("messages", "conversations", "conversation", "items")
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")
_ANSWERS = ("completion", "output", "response", "solution", "answer")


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
