"""A tokenizer from whatever a user may give for one."""

import os
from typing import Any

from tokenloom.errors import TokenloomError
from tokenloom.settings.tokens import TokenizerLike as TokenizerLike
from tokenloom.tokenization.base import ByteTokenizer, Tokenizer
from tokenloom.tokenization.folder import Background, as_setting
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer
from tokenloom.tokenization.sources import read_source
from tokenloom.tokenization.sources import read_tokenizer_file as read_tokenizer_file
from tokenloom.tokenization.vocabulary.stored import IdTable, from_json, is_vocabulary_json, read_vocabulary


def load_tokenizer(given: TokenizerLike) -> Tokenizer:
    if isinstance(given, Tokenizer):
        return given
    if not isinstance(given, str | os.PathLike):
        return _from_object(given)
    source = read_source(os.fspath(given))
    if source.definition is None:
        return _of_characters(source.name, read_vocabulary(source.name))
    if source.background is None:
        return from_definition(source.name, source.definition)
    return HuggingFaceTokenizer(source.name, source.definition, source.config, source.background)


def from_definition(name: str, definition: str, config: dict[str, Any] | None = None) -> Tokenizer:
    """The tokenizer of whichever kind wrote this `definition`."""
    if definition == ByteTokenizer.DEFINITION:
        return ByteTokenizer(name, definition, {"eos_token": "<eos>"})
    if is_vocabulary_json(definition):
        return _of_characters(name, from_json(name, definition))
    return HuggingFaceTokenizer(name, definition, config)


def _of_characters(name: str, table: IdTable) -> Tokenizer:
    from tokenloom.tokenization.vocabulary.vocabulary import CharacterTokenizer  # it loads Arrow

    return CharacterTokenizer.of(name, table)


def _from_object(given: Any) -> Tokenizer:
    """A live tokenizer of `transformers` or `tokenizers`, a `Vocabulary`, or a flair `Dictionary`."""
    from tokenloom.tokenization.vocabulary.vocabulary import is_vocabulary, table_of  # it loads Arrow

    if is_vocabulary(given):
        return _of_characters("<vocabulary>", table_of(given))
    backend = getattr(given, "backend_tokenizer", given)
    if not hasattr(backend, "to_str"):
        raise TokenloomError(f"`tokenizer` must be a hub name, a path or a fast tokenizer; got {type(given).__name__}.")
    config = {key: value for key, value in getattr(given, "special_tokens_map", {}).items() if key.endswith("_token")}
    background = Background()
    if template := getattr(given, "chat_template", None):
        templates = template if isinstance(template, dict) else {"default": template}
        background = Background(former_configs=(config | {"chat_template": templates.get("default")},))
        config["chat_template"] = as_setting(templates)
    name = getattr(given, "name_or_path", "") or "<tokenizer>"
    return HuggingFaceTokenizer(name, backend.to_str(), config, background)
