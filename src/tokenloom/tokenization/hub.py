"""A tokenizer's files on the Hugging Face hub, which `huggingface_hub` fetches and caches.

A file counts as absent only if the repository's list of files lacks it. Neither a failed request nor a gap in the cache
says so, and a missed file can mean another EOS or another template.

Importing the hub's client takes longer than tokenizing a small input. So a note in our own cache says where the client
put a whole set of files, and serves until one of them is gone or the client has fetched another commit.
"""

import contextlib
import fnmatch
import os
from collections.abc import Iterable

import xxhash

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.tokenization import derived
from tokenloom.tokenization.folder import DEFINITION, FILES, PATTERNS, files_in

_NOTE_VERSION = 1
HOW_TO_WRITE_ONE = "transformers can write one: AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)."


def files_on_hub(repo: str, revision: str) -> dict[str, str]:
    """The path of each file, by its name. A commit that is in the cache stays in use, so a repeated run is the same."""
    from huggingface_hub import constants

    key = xxhash.xxh3_64_hexdigest(ascii([os.fspath(constants.HF_HUB_CACHE), repo, revision]).encode())
    note = f"{derived.folder()}/{key}.json"
    with contextlib.suppress(TokenloomError, KeyError):
        noted = storage.read_json(note, _NOTE_VERSION)
        if noted["state"] == _state_of(noted["folder"]):
            return files_in(noted["folder"])
    folder, is_whole = _snapshot(repo, revision)
    if is_whole:
        with contextlib.suppress(TokenloomError):  # our cache may be read-only
            storage.write_json(note, {"version": _NOTE_VERSION, "folder": folder, "state": _state_of(folder)})
    return files_in(folder)


def _state_of(folder: str) -> list[list[str]]:
    """Its files, and the other commits beside it."""
    files = [name for name, path in files_in(folder).items() if os.path.exists(path)]
    return [files, list(storage.list_folder(storage.parent(folder)))]


def _snapshot(repo: str, revision: str) -> tuple[str, bool]:
    """The folder in the hub's cache, and whether it is known to hold all that the repository has for us."""
    import huggingface_hub as hub

    try:
        cached = hub.try_to_load_from_cache(repo, DEFINITION, revision=revision)
        folder = os.path.dirname(cached) if isinstance(cached, str) else None
        commit = os.path.basename(folder) if folder else revision
        wanted = _listed_in_cache(repo, commit) if folder else None
        if wanted is None:
            try:
                wanted = _wanted(hub.list_repo_files(repo, revision=commit))
            except Exception as error:  # the client has a type for each way of being offline
                if not folder:
                    raise
                _check_cache_is_whole(repo, folder, error)
                return folder, False
        if not folder or _missing(folder, wanted):
            folder = _download(repo, commit, wanted)
        if missing := _missing(folder, wanted):  # the client falls back on its cache when the hub fails
            raise OSError(f"{missing[0]} did not arrive.")
    except TokenloomError:
        raise
    except Exception as error:
        raise TokenloomError(
            f'Cannot fetch the tokenizer "{repo}": {_first_line(error)} Check the name, the network and '
            "`hf auth login`, try again later, or give a folder."
        ) from error
    return folder, True


def _wanted(names: Iterable[str]) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in PATTERNS)]


def _missing(folder: str, wanted: list[str]) -> list[str]:
    return [name for name in wanted if not os.path.exists(f"{folder}/{name}")]


def _listed_in_cache(repo: str, commit: str) -> list[str] | None:
    import huggingface_hub as hub

    with contextlib.suppress(Exception):  # the list is not cached, or the client is too old to keep lists
        return _wanted(file.path for file in hub.get_cached_repo_tree(repo, revision=commit))
    return None


def _check_cache_is_whole(repo: str, folder: str, error: Exception) -> None:
    """Without the list, the cache must hold each file or a record that the repository has none."""
    import huggingface_hub as hub

    commit = os.path.basename(folder)
    if unknown := [name for name in FILES if hub.try_to_load_from_cache(repo, name, revision=commit) is None]:
        raise TokenloomError(
            f'Cannot fetch the tokenizer "{repo}": {_first_line(error)} The cache does not say whether it also has '
            f"{', '.join(unknown)}, which could change its markers or its template. Run once with the network, try "
            f"again later, or take the cached files as they are by giving {folder} as the tokenizer."
        ) from error


def _first_line(error: Exception) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0]


def _download(repo: str, revision: str, wanted: list[str]) -> str:
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    if DEFINITION not in wanted:
        raise OSError(f"It has no tokenizer.json. {HOW_TO_WRITE_ONE}")
    return str(hub.snapshot_download(repo, revision=revision, allow_patterns=wanted, tqdm_class=Silent))
