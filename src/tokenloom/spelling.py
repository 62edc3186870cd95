"""How a message names an option: as an argument in Python, a flag on the command line, or a key in a config.

The library writes Python's form, in backticks: `out`, `overwrite=True`, `text_field="content"`. Whoever shows the
message to someone who used flags or keys respells it.
"""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

NO_VALUE: Any = object()  # of an option that is only named

# Gives an option's name and value in another form, or None if that is no option there.
Speller = Callable[[str, Any], str | None]

_STRING = r""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'"""
_QUOTED = rf"(?<!\w)(?:{_STRING})(?!\w)"
_IN_BACKTICKS = rf"""(?<![^\s(\[])`(?P<options>[a-z_]+(?:=(?:{_STRING}|[^`"'\n])+)?)`(?![\w/]|\.\w)"""

_config_keys: ContextVar[Collection[str]] = ContextVar("config_keys", default=())


def option(name: str, value: Any = NO_VALUE) -> str:
    """An option as a message writes it, for when the name or the value is computed."""
    if value is NO_VALUE:
        return f"`{name}`"
    return f"`{name}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)}`"


def respelled(message: str, spell: Speller, given: Iterable[str] = ()) -> str:
    """The message with its options as `spell` gives them.

    Users' text stays as it is: whatever stands in quotes or within a path, and each text of `given`.
    """

    def replace(found: re.Match[str]) -> str:
        spelled = [spell(name, value) for name, value in _options_in(found["options"] or "")]
        return " ".join(filter(None, spelled)) if spelled and all(spelled) else found[0]

    kept = [re.escape(text) for text in given if "`" in text]
    return re.sub("|".join([*kept, _QUOTED, _IN_BACKTICKS]), replace, message)


def _options_in(text: str) -> list[tuple[str, Any]]:
    if text.isidentifier():
        return [(text, NO_VALUE)]
    try:
        call = ast.parse(f"call({text})", mode="eval").body
        keywords = call.keywords if isinstance(call, ast.Call) else []
        return [(keyword.arg or "", ast.literal_eval(keyword.value)) for keyword in keywords]
    except (SyntaxError, ValueError):
        return []


@contextlib.contextmanager
def in_config_entry(keys: Collection[str]) -> Iterator[None]:
    """While an entry is built, its keys are what the user can set."""
    token = _config_keys.set(keys)
    try:
        yield
    finally:
        _config_keys.reset(token)


def with_config_keys(message: str) -> str:
    """Respelled for the config entry that is being built, if any."""
    return respelled(message, _as_key)


def _as_key(name: str, value: Any) -> str | None:
    if name not in _config_keys.get():
        return None
    if value is NO_VALUE:
        return f'"{name}"'
    import yaml

    entry = yaml.safe_dump({name: value}, default_flow_style=True, allow_unicode=True, width=1 << 30)
    return f"`{entry.strip()[1:-1]}`" if "\n" not in entry.strip() else f"`{name}: {json.dumps(value)}`"
