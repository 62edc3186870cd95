"""Prepared folders under the cache folder, each named by a hash of all that decides its content."""

import dataclasses
import os
import re
import shutil
from collections import Counter
from typing import Any

from tokenloom import storage
from tokenloom.config.models import TextSettings
from tokenloom.errors import warn
from tokenloom.inputs.portion import Portion, PortionInput
from tokenloom.inputs.resolve import resolve_inputs
from tokenloom.jobs.ledger import WORK, Ledger
from tokenloom.jobs.locks import FolderInUse, locked
from tokenloom.preparation.planning import Preparation
from tokenloom.preparation.prepare import PrepareJob, run_preparation
from tokenloom.preparation.receipts import ShardReceipt
from tokenloom.preparation.recorded_inputs import recorded_inputs
from tokenloom.preparation.summary import tell_of_records
from tokenloom.recipes import recipe_for
from tokenloom.settings import InputLike, Settings
from tokenloom.settings.datasets import CacheSettings
from tokenloom.settings.declare import takes_arguments_of
from tokenloom.shards import folder
from tokenloom.tokenization import derived

_ENTRY = re.compile("[0-9a-f]{16}")


def prepare_cached(given: InputLike, asked: TextSettings) -> str:
    """The folder that holds the input's tokens. If several processes ask at once, one works and the others wait."""
    shared = {name: getattr(asked, name) for name in type(asked).model_fields if hasattr(Settings, name)}
    settings = Settings(given, storage.cache_folder(), **shared)
    found = resolve_inputs(given, settings, settings, lenient=True)
    preparation = Preparation.of(settings, recipe_for(settings))
    wanted = Portion(asked.n_documents, asked.fraction, asked.portion, asked.portion_seed)
    limited = dataclasses.replace(preparation.options, enough_records=wanted.prefix_length)
    found.inputs = [input.pinned(limited) for input in found.inputs]
    if wanted.n_documents or wanted.fraction:
        found.inputs = [PortionInput(found.inputs, wanted)]
    run = PrepareJob(preparation, found, overwrite=False)
    preparation = dataclasses.replace(preparation, out=f"{preparation.out}/{run.plan.key}")
    run.ledger = Ledger(preparation.out, ShardReceipt)
    if manifest := run.result(run.units):  # a whole summary would take longer than all the rest
        tell_of_records(preparation, counts := Counter(manifest["counts"]))
        bad = counts["bad"]
    else:
        bad = run_preparation(preparation, found, settings, wait=True).bad
    if bad:
        warn(f"{bad:,} bad records were left out. They are listed in {preparation.out}/{folder.SKIPPED}.")
    if unknown := found.of_unknown_format:
        warn(
            f"{len(unknown):,} files of unknown format were left out, such as {unknown[0]}. "
            "See `unknown_as_text` and `input_format`."
        )
    return preparation.out


@takes_arguments_of(CacheSettings)
def cache(settings: CacheSettings) -> list[dict[str, Any]]:
    """The entries of the cache, as plain data."""
    root, entries = storage.cache_folder(), []
    if settings.clear:
        shutil.rmtree(derived.folder(), ignore_errors=True)
    for name in filter(_ENTRY.fullmatch, storage.list_folder(root)):
        path = f"{root}/{name}"
        if not storage.exists(f"{path}/{WORK}"):
            continue
        counts = (folder.read_manifest(path) or {}).get("splits", {}).get("train", {})
        size = sum(os.path.getsize(f"{place}/{file}") for place, _, files in os.walk(path) for file in files)
        entry = {
            "path": path,
            "sources": list(recorded_inputs(path)),
            "finished": bool(counts),
            "bytes": size,
        }
        if settings.clear:
            try:
                with locked(path):
                    shutil.rmtree(path)
            except FolderInUse:
                warn(f"{path} is being written, and was left.")
                continue
        entries.append(entry | {key: counts.get(key, 0) for key in ("documents", "tokens")})
    return entries
