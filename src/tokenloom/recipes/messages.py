"""Messages and tools in the form of OpenAI's chat completions, which is the one that templates read.

They may come in that form, in ShareGPT's, as Anthropic's blocks, or as the items of OpenAI's Responses API.
"""

import functools
import re
from typing import Any

from tokenloom.errors import RecordError
from tokenloom.inputs.records import kind_of
from tokenloom.recipes.shapes import MEDIA, is_filled
from tokenloom.recipes.values import ITEM_TYPES, Values, from_json_text
from tokenloom.tokenization.chat.template import Message
from tokenloom.tokenization.chat.tool_forms import wrapped
from tokenloom.tokenization.chat.turns import REASONING_KEYS

_OWN_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "observation": "tool"}
_ROLES |= {"function_call": "assistant", "function_response": "tool", "chatgpt": "assistant"}
_ROLES |= {role: role for role in _OWN_ROLES}

# The types of the parts of a message's content.
_TEXTS = (None, "text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")
_CALLS = ("tool_use", "tool_call", "function_call")
_RESULTS = ("tool_result", "function_call_output")
_MEDIA_PARTS = (*MEDIA, "input_image", "input_audio", "input_video")
_BETWEEN_THOUGHTS = "\n\n"

# Each key that can take a turn out of the loss, with the value that does.
_NO_LOSS_IN_VERSION_1 = {"weight": 0, "loss_weight": 0, "train": False, "training": False, "masked": True}
_NO_LOSS = _NO_LOSS_IN_VERSION_1 | {"loss": False, "trainable": False}
_WORDS_OF_SWITCHES = {"loss", "train", "trained", "trainable", "training", "mask", "masked", "weight", "learn"}
_WORDS_OF_OMISSION = {"ignore", "ignored", "skip", "skipped", "exclude", "excluded"}  # harmless while false


def messages_of(value: Any, name: str, record: Values) -> list[Message]:
    """`value` is a list of messages, or that as JSON text. What is returned may share messages with it."""
    listed = from_json_text(value)
    if not isinstance(listed, list):
        raise RecordError(f"the {name} are {kind_of(listed)}, not a list.")
    if not all(map(_is_plain, listed)):
        turns = _turns(listed)
        _drop_even_weights([turn for _, turn in turns])
        listed = [each for number, given in turns for each in _messages(given, number, record)]
    messages: list[Message] = []
    for message in listed:
        if message["role"] == "function" and messages and _awaits_results(messages[-1]):  # OpenAI's former name
            message = message | {"role": "tool"}
        messages.append(message)
    return messages


def tools_of(value: Any, record: Values) -> list[Any] | None:
    tools = from_json_text(value)
    if not isinstance(tools, list | None):
        raise RecordError(f"the tools are {kind_of(tools)}, not a list.")
    return [_tool(from_json_text(each), record) for each in tools] if tools else None


def text_of(content: Any, whose: str) -> Any:
    """Content that is a list of text parts, joined. Any other is returned as it is."""
    return "".join(_text_in(part, whose) for part in content) if isinstance(content, list) else content


def _tool(tool: Any, record: Values) -> Any:
    """A tool in the form of OpenAI's chat completions. Anthropic's and the Responses API's are converted."""
    is_flat = isinstance(tool, dict) and "name" in tool and "function" not in tool
    if not is_flat or not ("input_schema" in tool or tool.get("type") == "function"):
        return tool
    record.was_read_otherwise = True
    kept = {key: value for key, value in tool.items() if key not in ("type", "cache_control")}
    return wrapped({"parameters" if key == "input_schema" else key: value for key, value in kept.items()})


def _awaits_results(message: Message) -> bool:
    return "tool_calls" in message or message["role"] == "tool"


def _is_plain(given: Any) -> bool:
    """Whether a message has just a known role and a text. Most do, and need no conversion."""
    is_short = type(given) is dict and len(given) == 2
    return is_short and given.get("role") in _OWN_ROLES and type(given.get("content")) is str


def _turns(listed: list[Any]) -> list[tuple[int, Message]]:
    """Each with its number in the list. The Responses API's items become the parts of the turns that they belong to."""
    turns: list[tuple[int, Message]] = []
    is_after_reasoning = False
    for number, given in enumerate(map(from_json_text, listed), start=1):
        if not isinstance(given, dict):
            raise RecordError(f"message {number} is {kind_of(given)}, not an object.")
        # Data that has been through a table has nulls for the keys of other messages, and templates test for keys.
        turn = {key: value for key, value in given.items() if value is not None}
        item = None if "role" in turn or "from" in turn else turn.get("type")
        if item in ITEM_TYPES:
            turn = {"role": "tool" if item in _RESULTS else "assistant", "content": [turn]} | _switches_of(turn)
        elif item is not None:
            raise RecordError(f"message {number} is an item of the type {item!r:.40}, which has no place in a chat.")
        goes_on = is_after_reasoning or item == "function_call"
        if goes_on and turns and turn.get("role") == turns[-1][1].get("role") == "assistant":
            number, earlier = turns.pop()
            turn = earlier | turn | {"content": _as_parts(earlier) + _as_parts(turn)}
        turns.append((number, turn))
        is_after_reasoning = item == "reasoning"
    return turns


def _drop_even_weights(turns: list[Message]) -> None:
    """A weight of 1 on every message is only a default that was written out. It asks for no loss on the prompts."""
    for key in ("weight", "loss_weight"):
        if all(turn.get(key) == 1 for turn in turns):
            for turn in turns:
                del turn[key]


def _as_parts(message: Message) -> list[Any]:
    content = message.get("content", [])
    return content if isinstance(content, list) else [{"text": content}]


def _messages(others: Message, number: int, record: Values) -> list[Message]:
    """One message; or several, where it holds the results of tools."""
    named = others.pop("role" if "role" in others else "from", None)
    content = others.pop("content" if "content" in others else "value", None)
    if not isinstance(named, str) or named.lower() not in _ROLES:
        raise RecordError(f"message {number} has the role {named!r:.40}. Use system, user, assistant or tool.")
    role, results = _ROLES[named.lower()], []
    if others and _takes_no_loss(others, role, number, record):
        others["weight"] = 0
    for key in (key for key in MEDIA if key in others and is_filled(others[key])):
        record.note_hazard("images", f'message {number} has "{key}", and only text can be stored.')
    if isinstance(content, list):
        content = _without_media(content, number, record)
        if role == "assistant":
            content = _without_thoughts_and_calls(content, others, number, record)
        else:
            results = [_result(part, number, record) for part in content if _type_of(part) in _RESULTS]
            content = [part for part in content if _type_of(part) not in _RESULTS]
        if results and not content:
            return results
        content = text_of(content, f"message {number}")
    if named.lower() == "function_call" and not others.keys() & {"tool_calls", "function_call"}:
        content, others["function_call"] = "", content
    if others:
        _gather_calls(others, number)
        _alias_reasoning(others)
    if not isinstance(content, str) and not (content is None and "tool_calls" in others):
        raise RecordError(f"the content of message {number} is {kind_of(content)}, not a string.")
    return [*results, {"role": role, "content": content or "", **others}]


def _type_of(part: Any) -> Any:
    return part.get("type") if isinstance(part, dict) else None


def _first_of(part: dict[str, Any], *keys: str) -> Any:
    return next((part[key] for key in keys if part.get(key) not in (None, [])), None)


def _text_in(part: Any, whose: str) -> str:
    if isinstance(part, dict) and _type_of(part) in _TEXTS:
        text = _first_of(part, "text", "value", "refusal")
        if isinstance(text, str):
            return text
    kind = f" ({_type_of(part)!r:.40})" if _type_of(part) else ""
    raise RecordError(f"{whose} has a part that is not text{kind}, which cannot be served.")


def _without_media(content: Any, number: int, record: Values) -> Any:
    if not isinstance(content, list):
        return content
    for kind in (kind for kind in map(_type_of, content) if kind in _MEDIA_PARTS):
        record.note_hazard("images", f"message {number} has a part that is not text ({kind!r}).")
    return [part for part in content if _type_of(part) not in _MEDIA_PARTS]


def _without_thoughts_and_calls(parts: list[Any], others: Message, number: int, record: Values) -> list[Any]:
    """The parts that are neither reasoning nor tool calls. Those two move to their keys in `others`."""
    rest = [part for part in parts if _type_of(part) not in _THOUGHTS + _CALLS]
    record.was_read_otherwise |= any("text" in part for part in parts if _type_of(part) in _THOUGHTS + _CALLS)
    if thoughts := [text for part in parts if _type_of(part) in _THOUGHTS for text in _thoughts(part, number)]:
        reasoning = _BETWEEN_THOUGHTS.join(thoughts)
        if any(others.get(key) and others[key] != reasoning for key in REASONING_KEYS):
            raise RecordError(f"message {number} has reasoning both as a part and as a key. Remove one.")
        others["reasoning_content"] = reasoning
    if calls := [_call(part, number) for part in parts if _type_of(part) in _CALLS]:
        if from_json_text(others.get("tool_calls")):
            raise RecordError(f"message {number} has tool calls both as parts and as a key. Remove one.")
        others["tool_calls"] = calls
    return rest


def _thoughts(part: dict[str, Any], number: int) -> list[str]:
    """The reasoning itself if it is there, and else its summary. What is encrypted has neither."""
    given = _first_of(part, "thinking", "reasoning", "text", "value", "content", "summary") or []
    pieces = given if isinstance(given, list) else [{"text": given}]
    return [_text_in(piece, f"the reasoning of message {number}") for piece in pieces]


def _call(part: dict[str, Any], number: int) -> dict[str, Any]:
    call = from_json_text(_first_of(part, "tool_call", "value", "text")) or part
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise RecordError(f'a tool call of message {number} has no "name". Mend it.')
    arguments = _first_of(function, "arguments", "input", "args") or {}
    call_id = _first_of(part | call, "call_id", "id")
    return ({} if call_id is None else {"id": call_id}) | wrapped({"name": function["name"], "arguments": arguments})


def _result(part: dict[str, Any], number: int, record: Values) -> Message:
    given = _without_media(_first_of(part, "content", "output"), number, record)
    content = text_of(given, f"the tool's result in message {number}")
    if not isinstance(content, str | None):
        raise RecordError(f"the tool's result in message {number} is {kind_of(content)}, not a string.")
    call_id = _first_of(part, "tool_use_id", "call_id", "tool_call_id")
    return {"role": "tool", "content": content or ""} | ({} if call_id is None else {"tool_call_id": call_id})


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
    """Give reasoning both its names, as transformers does: `reasoning_content`, and `thinking` for gpt-oss."""
    if given := [message[key] for key in REASONING_KEYS if key in message]:
        message["reasoning_content"] = reasoning = next(filter(None, given), given[0])
        message["thinking"] = message.get("thinking") or reasoning


@functools.lru_cache(maxsize=256)
def _looks_like_a_switch(key: str, is_set: bool) -> bool:
    telling = _WORDS_OF_SWITCHES | _WORDS_OF_OMISSION if is_set else _WORDS_OF_SWITCHES
    return any(word.lower() in telling for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", str(key)))


def _switches_of(message: Message) -> Message:
    """Its keys that seem to say whether it takes loss."""
    return {key: value for key, value in message.items() if _looks_like_a_switch(key, bool(value))}


def _takes_no_loss(message: Message, role: str, number: int, record: Values) -> bool:
    """Whether a switch takes an assistant's message out of the loss. One that cannot be obeyed is a hazard."""
    switches = _switches_of(message)
    for key, value in switches.items():
        found = f"message {number} has the {key} {value!r:.40}"
        if key not in _NO_LOSS:
            remedy = 'If it says whether the turn takes loss, write it as "loss": true or false.'
            record.note_hazard("loss-keys", f"{found}, which is not obeyed. {remedy}")
        elif role != "assistant":
            if value != _NO_LOSS[key]:
                record.note_hazard("loss-keys", f"{found}, but only the assistant's turns take loss. Remove the key.")
        elif value not in (0, 1):
            choices = "true or false" if isinstance(_NO_LOSS[key], bool) else "0 (no loss) or 1"
            raise RecordError(f"{found}. Use {choices}.")
    off = {key for key in switches.keys() & _NO_LOSS if role == "assistant" and switches[key] == _NO_LOSS[key]}
    record.was_read_otherwise |= bool(off) and off.isdisjoint(_NO_LOSS_IN_VERSION_1)
    return bool(off)
