"""Find a tokenizer's files, given a hub name, a folder, a file or `bytes`."""

import json
import os
import re
from collections.abc import Callable
from typing import Any

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.huggingface import HuggingFaceTokenizer
from tokenloom.tokenization.raw_bytes import ByteTokenizer
from tokenloom.tokenization.vocabulary.stored import IdTable, from_json, is_pickle, is_vocabulary_json, read_vocabulary

_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json", "chat_template.jinja")
_SETTINGS = ("chat_template", "tokenizer_class", "add_prefix_space", "legacy")  # the last three: what servers run
_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*(/[\w.-]+)?)(@(?P<revision>\w[\w./-]*))?")
_MAX_FILE_BYTES = 512 << 20


TokenizerLike = storage.PathLike | Any


def load_tokenizer(given: TokenizerLike) -> Tokenizer:
    if isinstance(given, Tokenizer):
        return given
    if not isinstance(given, str | os.PathLike):
        return _from_object(given)
    name = os.fspath(given)
    if name == "bytes":
        return from_definition(name, ByteTokenizer.DEFINITION)
    path = storage.absolute(name)
    entry = storage.stat(path)
    hub_name = _HUB_NAME.fullmatch(name)
    if entry and not entry.is_folder:
        if is_pickle(path):
            return _of_characters(path, read_vocabulary(path))
        beside = _in_folder(storage.parent(path)) if storage.name(path).lower() == _FILES[0] else {}
        return _from_files(path, beside | {_FILES[0]: path})
    if entry and (_FILES[0] in (files := _in_folder(path)) or not hub_name):
        return _from_files(path, files)
    if not hub_name or name.lower().endswith(".json"):
        raise TokenloomError(f"{path}: no such tokenizer. Give a hub name, a folder, a tokenizer.json or bytes.")
    return _from_hub(name, hub_name["repo"], hub_name["revision"] or "main")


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
        raise TokenloomError(f"tokenizer must be a hub name, a path or a fast tokenizer; got {type(given).__name__}.")
    config = {key: value for key, value in getattr(given, "special_tokens_map", {}).items() if key.endswith("_token")}
    if template := getattr(given, "chat_template", None):
        config["chat_template"] = template.get("default") if isinstance(template, dict) else template
    return HuggingFaceTokenizer(getattr(given, "name_or_path", "") or "<tokenizer>", backend.to_str(), config)


def read_tokenizer_file(path: storage.PathLike) -> str:
    """The text of a tokenizer.json, of a config beside it, or of a chat template."""
    remedy = "Give a tokenizer.json, the folder that holds it, or a template saved as UTF-8."
    return storage.read_text(storage.absolute(path), _MAX_FILE_BYTES, remedy)


def _in_folder(folder: str) -> dict[str, str]:
    present = storage.list_folder(folder)
    return {name: f"{folder}/{name}" for name in _FILES if name in present}


def _from_files(name: str, files: dict[str, str]) -> Tokenizer:
    if _FILES[0] not in files:
        raise TokenloomError(
            f"{name}: there is no tokenizer.json. transformers can write one: "
            "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."
        )
    return from_definition(name, read_tokenizer_file(files[_FILES[0]]), _config(files))


def _config(files: dict[str, str]) -> dict[str, Any]:
    """The few settings that matter here, from the files that hold them; the tokenizer's own outrank the model's."""
    config: dict[str, Any] = {}

    def take(file: str, wanted: Callable[[str], bool]) -> None:
        try:
            items = json.loads(read_tokenizer_file(files[file])).items() if file in files else ()
        except (ValueError, AttributeError) as error:
            raise TokenloomError(f"{files[file]}: not a JSON object ({error}). Mend or remove it.") from error
        for key, value in items:
            if wanted(key) and value is not None:
                config[key] = value.get("content") if isinstance(value, dict) else value

    take("config.json", lambda key: key in ("bos_token_id", "eos_token_id", "model_type"))
    take("special_tokens_map.json", lambda key: key.endswith("_token"))
    take("tokenizer_config.json", lambda key: key.endswith("_token") or key in _SETTINGS)
    if "chat_template.jinja" in files:
        config["chat_template"] = read_tokenizer_file(files["chat_template.jinja"])
    for kind in ("bos", "eos"):
        if f"{kind}_token" in config:
            config.pop(f"{kind}_token_id", None)
    return config


def _from_hub(name: str, repo: str, revision: str) -> Tokenizer:
    """The hub's cache answers if it can, so that a repeated run neither waits for the network nor changes."""
    from huggingface_hub import constants

    root = f"{constants.HF_HUB_CACHE}/models--{repo.replace('/', '--')}"
    reference = f"{root}/refs/{revision}"
    commit = read_tokenizer_file(reference).strip() if os.path.isfile(reference) else revision
    files = _in_folder(f"{root}/snapshots/{commit}")
    if not (set(_FILES[:2]) <= set(files) and {"eos_token", "eos_token_id"} & set(_config(files))):
        files = _download(name, repo, revision)
    return _from_files(name, files)


def _download(name: str, repo: str, revision: str) -> dict[str, str]:
    from huggingface_hub import errors, hf_hub_download

    files = {}
    for file in _FILES:
        try:
            files[file] = hf_hub_download(repo, file, revision=revision)
        except Exception as error:  # the hub's client has a type for each way of being offline
            absent = isinstance(error, errors.EntryNotFoundError)
            if not absent or (not files and isinstance(error, errors.LocalEntryNotFoundError)):
                raise TokenloomError(
                    f'Cannot fetch {file} of the tokenizer "{name}": {str(error).strip().splitlines()[0]} '
                    "Check the name, the network and `hf auth login`, or give a folder."
                ) from error
    return files
