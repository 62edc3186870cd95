"""Hugging Face datasets: on the hub, in a local repository, or written by `save_to_disk`."""

import contextlib
import errno
import json
import os
import re
from collections.abc import Iterator
from urllib.parse import unquote

from tokenloom import storage
from tokenloom.arrays import digest
from tokenloom.errors import TokenloomError, import_extra, suggest
from tokenloom.inputs.base import Input, RawBlock
from tokenloom.inputs.formats import format_of
from tokenloom.inputs.in_memory import read_streamed
from tokenloom.inputs.options import ReadOptions
from tokenloom.settings import HubSettings
from tokenloom.settings.declare import values_of

SCHEME = "hf://"
_FILES = re.compile(
    r"hf://(datasets/|(?!datasets/))(?P<repository>\w[\w.-]*/[\w.-]+)"
    r"(@(?P<revision>refs/(convert|pr)/\w+|[^/]+))?/(?P<path>.+)"
)


def pinned_files(name: str, choice: HubSettings) -> str | None:
    """For files of a dataset on the hub, their URL at one commit. None if the name is anything else."""
    found = _FILES.fullmatch(name)
    if not found or os.path.isdir(name.removeprefix(SCHEME)):
        return None
    if found["revision"] and not (format_of(name) or "*" in name or name.endswith("/")):
        return None  # a branch with a slash in its name
    if choice.config or choice.split:
        raise TokenloomError(f"{name} names the files themselves. Leave out `config` and `split`.")
    revision = choice.revision or unquote(found["revision"] or "main")
    return f"{SCHEME}datasets/{found['repository']}@{_resolve(found['repository'], revision)}/{found['path']}"


def is_one_saved_split(folder: str) -> bool:
    """Whether `save_to_disk` wrote it from a dataset whose split has no name."""
    with contextlib.suppress(TokenloomError, ValueError, KeyError, TypeError):
        return json.loads(storage.read_bytes(f"{folder}/state.json"))["_split"] is None
    return False


def saved_files(folder: str, choice: HubSettings) -> list[str] | None:
    """The Arrow files of a `save_to_disk` folder, in order. None for any other folder."""
    marks = ("dataset_dict.json", "state.json", "dataset_info.json")
    names = [name for name in marks if storage.exists(f"{folder}/{name}")]  # a listing could take minutes
    if ("dataset_dict.json" in names or len(names) > 1) and (choice.config or choice.revision):
        raise TokenloomError(f"{folder} was written by `save_to_disk`, and has no configs or revisions.")
    try:
        if "dataset_dict.json" in names:
            splits, split = json.loads(storage.read_bytes(f"{folder}/dataset_dict.json"))["splits"], choice.split
            if (split or "train") not in splits:
                hint = suggest(split, splits)
                raise TokenloomError(
                    f"{folder}: no split {split or 'train'!r}. Pass `split`: {', '.join(splits)}.{hint}"
                )
            return saved_files(f"{folder}/{split or 'train'}", HubSettings())
        if "state.json" not in names or "dataset_info.json" not in names:
            return None
        state = json.loads(storage.read_bytes(f"{folder}/state.json"))
        if choice.split not in (None, state.get("_split")):
            raise TokenloomError(f"{folder} holds one split, and it is not {choice.split!r}. Leave `split` out.")
        return [f"{folder}/{file['filename']}" for file in state["_data_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise TokenloomError(f"{folder}: not as `save_to_disk` writes it ({error!r}). Save it again.") from error


class HubInput(Input):
    """Streamed through `datasets`, which is not imported until then."""

    row_word = "row"

    def __init__(self, repository: str, choice: HubSettings, output: str | None) -> None:
        self._choice = HubSettings(**values_of(HubSettings, choice))  # only these travel to workers
        self.size = 0
        if os.path.isdir(repository):
            self._repository, self._commit = storage.absolute(repository), None
            self.version = _local_version(self._repository, output)
        else:
            self._repository, _, revision = repository.removeprefix("datasets/").partition("@")
            self.version = self._commit = _resolve(self._repository, choice.revision or revision or "main")
        part = "/".join(filter(None, [choice.config, choice.split or "train"]))
        self.name = f"{SCHEME}{self._repository} ({part})"

    def read(self, options: ReadOptions, start: int = 0, stop: int | None = None) -> Iterator[RawBlock]:
        datasets, choice = import_extra("datasets", "datasets"), self._choice
        split = choice.split or "train"
        try:
            dataset = datasets.load_dataset(
                self._repository, choice.config, split=split, revision=self._commit, streaming=True
            )
            yield from read_streamed(dataset, options)
        except Exception as error:  # whatever its loaders and the network raise
            raise TokenloomError(f"{self.name}: {error} (check the name, `config`, `split` and `revision`)") from error


def _local_version(folder: str, output: str | None) -> str:
    card = f"{folder}/README.md"
    if storage.exists(card) and re.search(rb"""(path|data_files|-):? *["']?(\.\./|/)""", storage.read_bytes(card)):
        return os.urandom(8).hex()  # its data lies elsewhere, so nothing here would show a change
    files = (entry for entry in _files_in(folder) if not entry.path.startswith(f"{output}/"))
    return digest([[entry.path, entry.size, entry.version] for entry in files])


def _files_in(folder: str) -> Iterator[storage.Entry]:
    for name, is_folder in storage.list_folder(folder).items():
        if is_folder and not name.startswith("."):
            yield from _files_in(f"{folder}/{name}")
        elif not is_folder and (entry := storage.stat(f"{folder}/{name}")):
            yield entry


def _resolve(repository: str, revision: str) -> str:
    """The commit that a revision stands for. The last answer is kept, and serves under HF_HUB_OFFLINE."""
    if re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    note = f"{storage.cache_folder()}/revisions/{digest([repository, revision])}"
    last_known = storage.read_bytes(note).decode() if storage.exists(note) else None
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        if last_known:
            return last_known
        raise _not_on_hub(repository, "HF_HUB_OFFLINE is set")
    try:
        commit = _ask_for_commit(repository, revision)
    except OSError as error:
        is_missing = isinstance(error, FileNotFoundError)
        fault = "it has no such dataset or revision" if is_missing else str(error.strerror)
        if not last_known and error.errno != errno.EIO:
            raise _not_on_hub(repository, fault) from error
        remedy = "Check the network, or try again later."
        if last_known:
            remedy = f'To go on with the last known one, pass `revision="{last_known}"`, or set HF_HUB_OFFLINE=1.'
        raise TokenloomError(
            f'"{repository}" is no file or folder, and the hub does not say at which commit its "{revision}" is '
            f"({fault}). {remedy}"
        ) from error
    if commit != last_known:
        storage.write_bytes(note, commit.encode())
    return commit


def _ask_for_commit(repository: str, revision: str) -> str:
    from huggingface_hub import HfApi

    from tokenloom.storage.retries import TIMEOUT, Connection

    hub = Connection("the hub", HfApi)
    return str(hub.send(lambda api: api.dataset_info(repository, revision=revision, timeout=TIMEOUT)).sha)


def _not_on_hub(repository: str, fault: str) -> TokenloomError:
    return TokenloomError(
        f'"{repository}" is no file or folder, and cannot be fetched as a dataset from the hub ({fault}). '
        "Check the name, the network and `hf auth login`."
    )
