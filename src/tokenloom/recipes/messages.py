"""Messages in OpenAI's form, from that or from ShareGPT's."""

from typing import Any

from tokenloom.errors import RecordError
from tokenloom.inputs.records import kind_of
from tokenloom.recipes.values import from_json_text
from tokenloom.tokenization.chat.template import Message
from tokenloom.tokenization.chat.tool_forms import wrapped
from tokenloom.tokenization.chat.tracers import REASONING_KEYS

_OWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_ROLES |= {"function_call": "assistant", "function_response": "tool", "chatgpt": "assistant"}
_ROLES |= {role: role for role in _OWN_ROLES}
# Each key that can take a turn out of the loss, with the value that does.
_NO_LOSS = {"weight": 0, "loss_weight": 0, "train": False, "training": False, "masked": True}


def messages_of(value: Any, name: str) -> list[Message]:
    """`value` is a list of messages, or that as JSON text. What is returned may share messages with it."""
    listed = from_json_text(value)
    if not isinstance(listed, list):
        raise RecordError(f"the {name} are {kind_of(listed)}, not a list.")
    messages: list[Message] = []
    for given in listed:
        message = given if _is_plain(given) else _message(from_json_text(given), len(messages) + 1)
        if message["role"] == "function" and messages and _awaits_results(messages[-1]):  # OpenAI's former name
            message = message | {"role": "tool"}
        messages.append(message)
    return messages


def _awaits_results(message: Message) -> bool:
    return "tool_calls" in message or message["role"] == "tool"


def _is_plain(given: Any) -> bool:
    """Most are, and need no work."""
    is_short = type(given) is dict and len(given) == 2
    return is_short and given.get("role") in _OWN_ROLES and type(given.get("content")) is str


def _message(given: Any, number: int) -> Message:
    if not isinstance(given, dict):
        raise RecordError(f"message {number} is {kind_of(given)}, not an object.")
    # Data that has been through a table has nulls for the keys of other messages, and templates test for keys.
    others = {key: value for key, value in given.items() if value is not None}
    role = others.pop("role" if "role" in others else "from", None)
    content = others.pop("content" if "content" in others else "value", None)
    if not isinstance(role, str) or role.lower() not in _ROLES:
        raise RecordError(f"message {number} has the role {role!r:.40}. Use system, user, assistant or tool.")
    if isinstance(content, list):
        content = "".join(_text_of(part, number) for part in content)
    if role.lower() == "function_call" and not others.keys() & {"tool_calls", "function_call"}:
        content, others["function_call"] = "", content
    if others:
        _gather_calls(others, number)
        _alias_reasoning(others)
        if _ROLES[role.lower()] == "assistant" and _takes_no_loss(others, number):
            others["weight"] = 0
    if not isinstance(content, str) and not (content is None and "tool_calls" in others):
        raise RecordError(f"the content of message {number} is {kind_of(content)}, not a string.")
    return {"role": _ROLES[role.lower()], "content": content or "", **others}


def _text_of(part: Any, number: int) -> str:
    if isinstance(part, dict):
        text = part.get("text")
        if text is None and part.get("type") == "text":
            text = part.get("value")
        if isinstance(text, str):
            return text
    raise RecordError(f"message {number} has parts that are not text, which cannot be served.")


def _gather_calls(message: Message, number: int) -> None:
    """Leave all its calls, if it has any, under `tool_calls`."""
    calls = from_json_text(message.pop("tool_calls", None)) or []
    if not isinstance(calls, list):
        raise RecordError(f"the tool calls of message {number} are {kind_of(calls)}, not a list.")
    if (former := from_json_text(message.pop("function_call", None))) and not calls:
        functions = former if isinstance(former, list) else [former]
        if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in functions):
            raise RecordError(
                f'the function call of message {number} is not JSON with a "name" and "arguments". '
                "Mend it, or give it the assistant's role to train on it as text."
            )
        calls = [wrapped(each | {"arguments": each.get("arguments") or {}}) for each in functions]
    if calls:
        message["tool_calls"] = list(map(from_json_text, calls))


def _alias_reasoning(message: Message) -> None:
    """As transformers does: most templates read `reasoning_content`, and gpt-oss's reads `thinking`."""
    if given := [message[key] for key in REASONING_KEYS if key in message]:
        message["reasoning_content"] = reasoning = next(filter(None, given), given[0])
        message["thinking"] = message.get("thinking") or reasoning


def _takes_no_loss(message: Message, number: int) -> bool:
    keys = [key for key in _NO_LOSS if key in message]
    for key in keys:
        if message[key] not in (0, 1):
            choices = "true or false" if isinstance(_NO_LOSS[key], bool) else "0 (no loss) or 1"
            raise RecordError(f"message {number} has the {key} {message[key]!r:.40}. Use {choices}.")
    return any(message[key] == _NO_LOSS[key] for key in keys)
