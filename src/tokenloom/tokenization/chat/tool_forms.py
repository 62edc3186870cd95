"""The form in which a template wants tools and their arguments, learned by showing it each."""

import json
from typing import Any

from tokenloom.errors import RecordError
from tokenloom.lazy import lazy
from tokenloom.tokenization.chat.template import ChatTemplate, Message

_ARGUMENTS = {"probed_key": "probed_value"}
_PARAMETERS = {"type": "object", "properties": {"probed_key": {"type": "string", "description": "?"}}, "required": []}
_FUNCTION = {"name": "probed_tool", "description": "?", "parameters": _PARAMETERS}
_QUESTION = {"role": "user", "content": "?"}


def function_of(call: Any) -> dict[str, Any]:
    """The name and arguments of a tool call, which may or may not be wrapped."""
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {}


def wrapped(function: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": function}


class ToolForms:
    """A form is changed only where the template would fail on it or garble it."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def fit_tools(self, tools: list[Any]) -> list[Any]:
        """ShareGPT and OpenAI's `functions` list bare functions."""
        return [
            wrapped(tool) if isinstance(tool, dict) and not tool.keys() & {"function", "type"} and self._wraps else tool
            for tool in tools
        ]

    def fit_calls(self, message: Message) -> Message:
        return message | {"tool_calls": list(map(self._fit_call, message["tool_calls"]))}

    def _fit_call(self, call: Any) -> Any:
        function = function_of(call)
        arguments = function.get("arguments")
        if isinstance(arguments, str) and self._wanted_arguments is dict:
            try:
                arguments = json.loads(arguments.strip() or "{}")
            except (ValueError, RecursionError):
                raise RecordError(f"a tool call's arguments are not JSON: {arguments!r:.60}. Mend them.") from None
        elif isinstance(arguments, dict) and self._wanted_arguments is str:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        else:
            return call
        fitted = function | {"arguments": arguments}
        return fitted if function is call else call | {"function": fitted}

    @lazy
    def _wanted_arguments(self) -> type | None:
        """None if either form will do, or neither."""
        as_object, as_text = self._render_call(_ARGUMENTS), self._render_call(json.dumps(_ARGUMENTS))
        if as_object == as_text:
            return None
        is_garbled = repr(_ARGUMENTS) in as_object
        if "probed_value" in as_object and not is_garbled:
            return dict
        return str if "probed_value" in as_text else None

    @lazy
    def _wraps(self) -> bool:
        bare, within = (self._render([_QUESTION], tool) for tool in (_FUNCTION, wrapped(_FUNCTION)))
        return "probed_tool" in within and "probed_tool" not in bare

    def _render_call(self, arguments: Any) -> str:
        call = {"id": "123456789", **wrapped({"name": "probed_tool", "arguments": arguments})}  # Mistral wants nine
        return self._render([_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], wrapped(_FUNCTION))

    def _render(self, messages: list[Message], tool: dict[str, Any]) -> str:
        try:
            return self._template.render(messages, tools=[tool])
        except RecordError:
            return ""
