"""The files beside a tokenizer.json, read in the order of rank that transformers gives them."""

import itertools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.tokenization.definition import PLAIN_TOKEN, Json

DEFINITION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
_MODEL = "config.json"
_TOKEN_MAP = "special_tokens_map.json"
_ADDED_TOKENS = "added_tokens.json"
_TEMPLATE = "chat_template.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"
_MORE_TEMPLATES = "additional_chat_templates"
FILES = (DEFINITION, SETTINGS, _MODEL, _TOKEN_MAP, _ADDED_TOKENS, _TEMPLATE, _PROCESSOR_TEMPLATE)
PATTERNS = (*FILES, f"{_MORE_TEMPLATES}/*.jinja")

_KEPT_SETTINGS = ("chat_template", "tokenizer_class", "add_prefix_space", "legacy")  # the last three: what servers run
_NAMED = tuple(f"{kind}_token" for kind in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))


@dataclass(frozen=True)
class Background:
    """What a tokenizer's files say beside its config. None of it decides an id, so it does not enter the digest."""

    model_eos_ids: tuple[int, ...] = ()  # from the model's config.json
    declared_tokens: tuple[dict[str, Any], ...] = ()  # added tokens with their rules, as transformers would add them
    named_tokens: tuple[dict[str, Any], ...] = ()  # special tokens that it would add if they were missing
    former_configs: tuple[dict[str, Any], ...] = ()  # what version 0.1 may have made of the same files


def files_in(folder: str) -> dict[str, str]:
    """The path of each file that says something about the tokenizer, by its name within the folder."""
    present = storage.list_folder(folder)
    names = [name for name in FILES if name in present]
    if present.get(_MORE_TEMPLATES):
        inner = storage.list_folder(f"{folder}/{_MORE_TEMPLATES}")
        names += [f"{_MORE_TEMPLATES}/{name}" for name in inner if name.endswith(".jinja") and name[0] != "."]
    return {name: f"{folder}/{name}" for name in names}


def as_setting(templates: dict[str, str]) -> str | list[Json]:
    """Chat templates as tokenizer_config.json lists them."""
    if list(templates) == ["default"]:
        return templates["default"]
    return [{"name": name, "template": source} for name, source in templates.items()]


class CompanionFiles:
    """The configs and templates that come with a tokenizer.json."""

    def __init__(self, files: dict[str, tuple[str, str]]) -> None:
        """`files` holds each one's path and text, by its name."""
        self._paths = {name: path for name, (path, _) in files.items()}
        self._texts = {name: text for name, (_, text) in files.items()}
        self._objects = {name: self._parse(name) for name in files if name.endswith(".json")}
        self._settings = self._objects.get(SETTINGS, {})
        # A config that lists its added tokens is newer than special_tokens_map.json. Any other is outranked by it.
        self._lists_tokens = "added_tokens_decoder" in self._settings
        token_map = self._objects.get(_TOKEN_MAP, {})
        self._tokens = token_map | self._settings if self._lists_tokens else self._settings | token_map

    def config(self) -> Json:
        """The few settings that matter here."""
        config = _config_of(self._objects.get(_MODEL, {}), self._tokens, self._settings)
        if templates := self._templates(config.pop("chat_template", None)):
            config["chat_template"] = as_setting(templates)
        return config

    def background(self) -> Background:
        eos = self._objects.get(_MODEL, {}).get("eos_token_id")
        eos_ids = tuple(each for each in (eos if isinstance(eos, list) else [eos]) if isinstance(each, int))
        try:
            named = self._named_tokens()
            declared = self._declared_tokens({token["content"] for token in named})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            suspects = (SETTINGS,) if self._lists_tokens else (_ADDED_TOKENS, _TOKEN_MAP, SETTINGS)
            path = " or ".join(self._paths[name] for name in suspects if name in self._paths)
            raise TokenloomError(f"{path}: its tokens cannot be read ({error!r}). Mend or remove it.") from error
        return Background(eos_ids, declared, named, self._former_configs())

    def _parse(self, name: str) -> Json:
        try:
            content = json.loads(self._texts[name])
        except (ValueError, RecursionError) as error:
            raise TokenloomError(f"{self._paths[name]}: not a JSON object ({error}). Mend or remove it.") from error
        if not isinstance(content, dict):
            raise TokenloomError(f"{self._paths[name]}: not a JSON object. Mend or remove it.")
        return content

    def _templates(self, configured: Any) -> dict[str, str]:
        """Files outrank the config. chat_template.json is for a model's processor, so it serves only as the last."""
        in_files = {"default": self._texts[_TEMPLATE]} if _TEMPLATE in self._texts else {}
        for name, text in self._texts.items():
            if name.startswith(f"{_MORE_TEMPLATES}/"):
                in_files[name.removeprefix(f"{_MORE_TEMPLATES}/").removesuffix(".jinja")] = text
        if "default" in in_files:
            return in_files
        listed = configured or self._objects.get(_PROCESSOR_TEMPLATE, {}).get("chat_template") or []
        if isinstance(listed, str):
            return {"default": listed} | in_files
        try:
            return {each["name"]: each["template"] for each in listed} | in_files
        except (KeyError, TypeError) as error:
            path = self._paths[SETTINGS if configured else _PROCESSOR_TEMPLATE]
            raise TokenloomError(f"{path}: chat_template must be a text, or a list of named ones. Mend it.") from error

    def _named_tokens(self) -> tuple[Json, ...]:
        keys = dict.fromkeys([*_NAMED, *(key for key in self._tokens if key.endswith("_token"))])
        extra = self._tokens.get("extra_special_tokens") or self._tokens.get("additional_special_tokens") or []
        named = [*map(self._tokens.get, keys), *(extra.values() if isinstance(extra, dict) else extra)]
        tokens = [{"content": each} if isinstance(each, str) else each for each in named]
        return tuple(
            _added(each | {"special": True}) for each in tokens if isinstance(each, dict) and "content" in each
        )

    def _declared_tokens(self, special: set[str]) -> tuple[Json, ...]:
        if self._lists_tokens:
            by_id = {int(number): token for number, token in (self._settings["added_tokens_decoder"] or {}).items()}
        else:
            listed = self._objects.get(_ADDED_TOKENS, {}).items()
            by_id = {number: {"content": text, "special": text in special} for text, number in listed}
        return tuple(_added(by_id[number]) for number in sorted(by_id))

    def _former_configs(self) -> tuple[Json, ...]:
        """Version 0.1 let tokenizer_config.json outrank all others, and could miss any file of a hub repository."""
        names = [name for name in (_MODEL, _TOKEN_MAP, SETTINGS, _TEMPLATE) if name in self._texts]
        configs = []
        for seen in (each for size in range(len(names) + 1) for each in itertools.combinations(names, size)):
            model, token_map, settings = (
                self._objects[name] if name in seen else {} for name in (_MODEL, _TOKEN_MAP, SETTINGS)
            )
            config = _config_of(model, token_map | _taken(settings, settings), settings)
            configs.append(config | {"chat_template": self._texts[_TEMPLATE]} if _TEMPLATE in seen else config)
        return tuple(configs)


def _config_of(model: Json, tokens: Json, settings: Json) -> Json:
    """A marker that the tokenizer's files name outranks the id in the model's config."""
    config = _taken(tokens, [key for key in tokens if key.endswith("_token")]) | _taken(settings, _KEPT_SETTINGS)
    unnamed = [f"{kind}_token_id" for kind in ("bos", "eos") if f"{kind}_token" not in config]
    return config | _taken(model, [*unnamed, "model_type"])


def _taken(content: Json, keys: Iterable[str]) -> Json:
    """Those of the keys that are set. A token may be written as an object, with its rules."""
    values = {key: content[key] for key in keys if content.get(key) is not None}
    return {key: value.get("content") if isinstance(value, dict) else value for key, value in values.items()}


def _added(token: Json) -> Json:
    """An entry for the added tokens of a tokenizer.json, still without its id."""
    defaults = PLAIN_TOKEN | {"normalized": not token.get("special")}
    return {"content": str(token["content"])} | {rule: bool(token.get(rule, each)) for rule, each in defaults.items()}
