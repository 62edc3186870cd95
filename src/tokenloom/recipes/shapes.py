"""The well-known shapes of fine-tuning records. They are only ever offered as advice: no shape is guessed."""

from collections.abc import Callable, Mapping
from typing import Any

from tokenloom.recipes.side_fields import CONTEXTS, MASKS, SYSTEMS, TOOLS
from tokenloom.recipes.values import from_json_text, holds_messages

_CONVERSATIONS = ("messages", "conversations", "conversation", "items")
_QUESTIONS = ("prompt", "instruction", "question", "query", "problem", "input")
_ANSWERS = ("completion", "output", "response", "solution", "answer")


def flags_for(record: Mapping[str, Any]) -> list[str]:
    """The flags that read this record, each with its value. None, unless its shape is a well-known one."""
    return _ids(record) or _preference(record) or _conversation(record) or _pair(record)


def _first(record: Mapping[str, Any], names: tuple[str, ...], fits: Callable[[Any], bool]) -> str | None:
    return next((name for name in names if name in record and fits(record[name])), None)


def _is_said(value: Any) -> bool:
    return isinstance(value, str) or holds_messages(value)


def _is_conversation(value: Any) -> bool:
    return holds_messages(from_json_text(value))


def _ids(record: Mapping[str, Any]) -> list[str]:
    if "input_ids" not in record:
        return []
    if isinstance(record.get("labels"), list):
        return ["--ids-field input_ids", "--labels-field labels"]
    return ["--ids-field input_ids", *[f"--mask-field {name}" for name in MASKS if name in record][:1]]


def _conversation(record: Mapping[str, Any]) -> list[str]:
    name = _first(record, _CONVERSATIONS, _is_conversation)
    return [f"--messages-field {name}", *_side_flags(record)] if name else []


def _preference(record: Mapping[str, Any]) -> list[str]:
    if not (_is_said(record.get("chosen")) and _is_said(record.get("rejected"))):
        return []
    flags = ["--chosen-field chosen", "--rejected-field rejected"]
    holds_its_prompt = isinstance(record["chosen"], list) and record["chosen"][:1] == record["rejected"][:1]
    prompt = _first(record, _QUESTIONS, _is_said) or _first(record, _CONVERSATIONS, holds_messages)
    if prompt and not (holds_its_prompt and len(record["chosen"]) > 1):
        return _prompted(record, prompt, "chosen", flags)
    return flags + (_side_flags(record) if holds_messages(record["chosen"]) else [])


def _pair(record: Mapping[str, Any]) -> list[str]:
    prompt, answer = _first(record, _QUESTIONS, _is_said), _first(record, _ANSWERS, _is_said)
    return _prompted(record, prompt, answer, [f"--completion-field {answer}"]) if prompt and answer else []


def _prompted(record: Mapping[str, Any], prompt: str, answer: str, answer_flags: list[str]) -> list[str]:
    context = _first(record, CONTEXTS, lambda value: value is None or isinstance(value, str))
    names = f"{prompt},{context}" if prompt == "instruction" and context else prompt
    side_flags = _side_flags(record)
    # TRL's own names stand for text that runs on. Under any others, they are a question and its answer.
    runs_on = prompt == "prompt" and answer in ("completion", "chosen") and not side_flags
    is_text = isinstance(record[prompt], str) and isinstance(record[answer], str)
    return [f"--prompt-field {names}", *answer_flags, *(["--chat"] if is_text and not runs_on else []), *side_flags]


def _side_flags(record: Mapping[str, Any]) -> list[str]:
    systems = [f"--system-field {name}" for name in SYSTEMS if name in record]
    return systems[:1] + [f"--tools-field {name}" for name in TOOLS if name in record][:1]
