"""Find a tokenizer's files, given a hub name, a folder, a file or `bytes`."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.settings.tokens import TokenizerLike as TokenizerLike
from tokenloom.tokenization.base import Background, Tokenizer
from tokenloom.tokenization.definition import added_texts
from tokenloom.tokenization.folder import DEFINITION, Folder, as_setting, files_in
from tokenloom.tokenization.hub import files_on_hub
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer
from tokenloom.tokenization.raw_bytes import ByteTokenizer
from tokenloom.tokenization.vocabulary.stored import IdTable, from_json, is_pickle, is_vocabulary_json, read_vocabulary

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*(/[\w.-]+)?)(@(?P<revision>\w[\w./-]*))?")
_MAX_FILE_BYTES = 512 << 20


_loaded_early: dict[str, Tokenizer] = {}


@contextlib.contextmanager
def loading_early(name: str | None) -> Iterator[None]:
    """Within it, `load_tokenizer(name)` gives a tokenizer that has been building since it was entered.

    A command enters it before it imports Arrow, so that the two take place side by side.
    """
    if name is not None:
        _loaded_early[name] = tokenizer = load_tokenizer(name)
        tokenizer.start_building()
    try:
        yield
    finally:
        _loaded_early.clear()


def load_tokenizer(given: TokenizerLike) -> Tokenizer:
    if isinstance(given, Tokenizer):
        return given
    if not isinstance(given, str | os.PathLike):
        return _from_object(given)
    name = os.fspath(given)
    if name in _loaded_early:
        return _loaded_early[name]
    if name == "bytes":
        return from_definition(name, ByteTokenizer.DEFINITION)
    path = storage.absolute(name)
    entry = storage.stat(path)
    hub_name = _HUB_NAME.fullmatch(name)
    if entry and not entry.is_folder:
        if is_pickle(path):
            return _of_characters(path, read_vocabulary(path))
        beside = files_in(storage.parent(path)) if storage.name(path).lower() == DEFINITION else {}
        return _from_files(path, beside | {DEFINITION: path})
    if entry and (DEFINITION in (files := files_in(path)) or not hub_name):
        return _from_files(path, files)
    if not hub_name or name.lower().endswith(".json"):
        raise TokenloomError(f"{path}: no such tokenizer. Give a hub name, a folder, a tokenizer.json or bytes.")
    return _from_files(name, files_on_hub(hub_name["repo"], hub_name["revision"] or "main"))


def from_definition(name: str, definition: str, config: dict[str, Any] | None = None) -> Tokenizer:
    """The tokenizer of whichever kind wrote this `definition`."""
    if definition == ByteTokenizer.DEFINITION:
        return ByteTokenizer(name, definition, {"eos_token": "<eos>"})
    if is_vocabulary_json(definition):
        return _of_characters(name, from_json(name, definition))
    return HuggingFaceTokenizer(name, definition, config)


def _of_characters(name: str, table: IdTable) -> Tokenizer:
    from tokenloom.tokenization.vocabulary.tokenizer import CharacterTokenizer  # it loads Arrow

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


def read_tokenizer_file(path: storage.PathLike) -> str:
    """The text of a tokenizer.json, of a config beside it, or of a chat template."""
    remedy = "Give a tokenizer.json, the folder that holds it, or a template saved as UTF-8."
    return storage.read_text(storage.absolute(path), _MAX_FILE_BYTES, remedy)


def _from_files(name: str, files: dict[str, str]) -> Tokenizer:
    if DEFINITION not in files:
        raise TokenloomError(
            f"{name}: there is no tokenizer.json. transformers can write one: "
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        )
    tokenizer = from_definition(name, read_tokenizer_file(files[DEFINITION]))
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer
    folder = Folder({file: (path, read_tokenizer_file(path)) for file, path in files.items() if file != DEFINITION})
    definition, background = tokenizer.definition, folder.background()
    present = added_texts(definition)
    if missing := [token for token in background.declared_tokens if token["content"] not in present]:
        added = tokenizer.parsed.numbered(tokenizer.pipeline["added_tokens"] + missing)
        definition = tokenizer.parsed.text_of(tokenizer.pipeline | {"added_tokens": added})
    return HuggingFaceTokenizer(name, definition, folder.config(), background)
