"""The settings that say how a conversation is rendered, checked."""

import datetime
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import xxhash

from tokenloom.errors import RecordError, TokenloomError, check_choice
from tokenloom.inputs.records import kind_of
from tokenloom.recipes.values import checked_text, from_json_text
from tokenloom.settings import Settings
from tokenloom.tokenization.tokenizer_files import read_tokenizer_file

_OUR_VARIABLES = {"messages", "add_generation_prompt"}
_CONSTANTS = {"true": True, "false": False, "none": None}  # in any case: as text, "False" would count as true


@dataclass(frozen=True)
class ChatOptions:
    template: str | None  # None for the tokenizer's
    variables: dict[str, Any]
    date: datetime.date | None
    moment: datetime.datetime  # the template's "now", which stands still for the whole job
    system: str | None
    train_on: str

    @classmethod
    def of(cls, settings: Settings) -> Self:
        check_choice("train_on", settings.train_on, ("all", "last", "each"))
        template = None if settings.chat_template is None else os.fspath(settings.chat_template)
        if template is not None and "{%" not in template and "{{" not in template:
            template = read_tokenizer_file(template)
        date = _date(settings.template_date)
        moment = datetime.datetime.combine(date, datetime.time()) if date else datetime.datetime.now()
        try:
            system = None if settings.system is None else checked_text(settings.system, "system")
        except RecordError as error:
            raise TokenloomError(f"`system`: {error.reason}") from None
        return cls(template, _variables(settings.template_arg), date, moment, system, settings.train_on)

    @property
    def recorded(self) -> dict[str, Any]:
        """Those that are set, as a folder's plan records them."""
        values = {
            "chat_template": self.template and xxhash.xxh3_64_hexdigest(self.template.encode()),
            "template_arg": self.variables or None,
            "template_date": self.date and self.date.isoformat(),
            "system": self.system,
            "train_on": None if self.train_on == Settings.train_on else self.train_on,
        }
        return {name: value for name, value in values.items() if value is not None}


def variables_of_record(value: Any) -> dict[str, Any]:
    """A record's `chat_template_kwargs`. The nulls with which a table fills them in are left out."""
    given = from_json_text(value)
    if given is None:
        return {}
    if not isinstance(given, dict):
        raise RecordError(f"chat_template_kwargs is {kind_of(given)}, not an object.")
    return {name: each for name, each in given.items() if each is not None and name not in _OUR_VARIABLES}


def _date(given: Any) -> datetime.date | None:
    try:
        return None if given is None else datetime.date.fromisoformat(str(given))
    except ValueError:
        raise TokenloomError(f"`template_date`: {given!r} is not a date. Write it like 2025-01-31.") from None


def _variables(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        pairs = list(given.items())
    else:
        pairs = [_variable(str(each)) for each in ([given] if isinstance(given, str) else given or [])]
    variables: dict[str, Any] = {}
    for name, value in pairs:
        if name in (*_OUR_VARIABLES, "tools"):
            raise TokenloomError(f"`template_arg` cannot set {name}, which comes from the record. Leave it out.")
        if name in variables:
            raise TokenloomError(f"`template_arg` sets {name} twice. Give only one.")
        variables[name] = value
    as_json: dict[str, Any] = json.loads(json.dumps(variables, default=str))  # so the plan holds them
    return as_json


def _variable(assignment: str) -> tuple[str, Any]:
    name, equals, text = assignment.partition("=")
    if not equals or not name.strip().isidentifier():
        raise TokenloomError(f"`template_arg`: {assignment!r} is not NAME=VALUE. Write it like enable_thinking=false.")
    if text.strip().lower() in _CONSTANTS:
        return name.strip(), _CONSTANTS[text.strip().lower()]
    return name.strip(), from_json_text(text) if text else text
