"""Find and read a tokenizer's files, given a hub name, a folder, a file or `bytes`."""

import contextlib
import re
from collections.abc import Iterator
from typing import NamedTuple

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.tokenization import hub, library
from tokenloom.tokenization.definition import BYTES_DEFINITION, Definition, Json, added_texts
from tokenloom.tokenization.folder import DEFINITION, Background, CompanionFiles, files_in
from tokenloom.tokenization.vocabulary.stored import is_pickle, is_vocabulary_json

_HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*(/[\w.-]+)?)(@(?P<revision>\w[\w./-]*))?")
_MAX_FILE_BYTES = 512 << 20


class Source(NamedTuple):
    """What a tokenizer's files hold. Only those of Hugging Face have a config and a background."""

    name: str
    definition: str | None  # None for flair's pickle, which is at `name`
    config: Json | None = None
    background: Background | None = None


_read_early: dict[str, Source] = {}


@contextlib.contextmanager
def loading_early(name: str | None) -> Iterator[None]:
    """Read this tokenizer's files now, and have another thread compile it for whoever loads it within the block.

    A command enters it before it imports NumPy and Arrow, which take as long, so nothing here may import them.
    """
    try:
        if name is not None:
            _read_early[name] = source = read_source(name)
            if source.definition and source.background and library.is_version_1():
                parsed = Definition(source.name, source.definition)
                library.compile_early(parsed.text_of(parsed.repeatable))
        yield
    finally:
        _read_early.clear()


def read_source(name: str) -> Source:
    if name in _read_early:
        return _read_early[name]
    if name == "bytes":
        return Source(name, BYTES_DEFINITION)
    path = storage.absolute(name)
    entry = storage.stat(path)
    hub_name = _HUB_NAME.fullmatch(name)
    if entry and not entry.is_folder:
        if is_pickle(path):
            return Source(path, None)
        beside = files_in(storage.parent(path)) if storage.name(path).lower() == DEFINITION else {}
        return _from_files(path, beside | {DEFINITION: path})
    if entry and (DEFINITION in (files := files_in(path)) or not hub_name):
        return _from_files(path, files)
    if not hub_name or name.lower().endswith(".json"):
        raise TokenloomError(f"{path}: no such tokenizer. Give a hub name, a folder, a tokenizer.json or bytes.")
    return _from_files(name, hub.files_on_hub(hub_name["repo"], hub_name["revision"] or "main"))


def read_tokenizer_file(path: storage.PathLike) -> str:
    """The text of a tokenizer.json, of a config beside it, or of a chat template."""
    remedy = "Give a tokenizer.json, the folder that holds it, or a template saved as UTF-8."
    return storage.read_text(storage.absolute(path), _MAX_FILE_BYTES, remedy)


def _from_files(name: str, files: dict[str, str]) -> Source:
    if DEFINITION not in files:
        raise TokenloomError(f"{name}: there is no tokenizer.json. {hub.HOW_TO_WRITE_ONE}")
    definition = read_tokenizer_file(files[DEFINITION])
    if definition == BYTES_DEFINITION or is_vocabulary_json(definition):
        return Source(name, definition)
    beside = {file: (path, read_tokenizer_file(path)) for file, path in files.items() if file != DEFINITION}
    folder = CompanionFiles(beside)
    background, present = folder.background(), added_texts(definition)
    if missing := [token for token in background.declared_tokens if token["content"] not in present]:
        parsed = Definition(name, definition)
        added = parsed.numbered(parsed.pipeline["added_tokens"] + missing)
        definition = parsed.text_of(parsed.pipeline | {"added_tokens": added})
    return Source(name, definition, folder.config(), background)
