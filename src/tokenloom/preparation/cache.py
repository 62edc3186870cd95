"""Prepared folders under the cache folder, each named by a hash of all that decides its content."""

import dataclasses
import os
import re
import shutil
from typing import Any

from tokenloom import storage
from tokenloom.config.models import TextSettings
from tokenloom.errors import TokenloomError, warn
from tokenloom.inputs.blocks import ReadOptions
from tokenloom.inputs.hub import HubChoice
from tokenloom.inputs.portion import Portion, Selection
from tokenloom.inputs.resolve import InputLike, resolve_inputs
from tokenloom.preparation import output_folder
from tokenloom.preparation.job import Job
from tokenloom.preparation.run import run_job
from tokenloom.recipes.base import IdsRecipe, Markers, TextRecipe
from tokenloom.shards import folder
from tokenloom.tokenization.tokenizer_files import load_tokenizer

_ENTRY = re.compile("[0-9a-f]{16}")


def prepare_cached(source: InputLike, settings: TextSettings) -> str:
    """The folder that holds the source's tokens. If several processes ask at once, one works and the others wait."""
    options = ReadOptions(
        record_fields=((settings.ids_field, "--ids-field"),) if settings.ids_field else (),
        **settings.model_dump(include={"text_field", "input_format", "encoding", "document_per", "separator"}),
    )
    wanted = Portion(settings.n_documents, settings.fraction, settings.portion, settings.portion_seed)
    found = resolve_inputs(source, options, HubChoice(settings.config, settings.split, settings.revision), lenient=True)
    limited = dataclasses.replace(options, enough_records=wanted.prefix_length)
    found.sources = [each.pinned(limited) for each in found.sources]
    if wanted.n_documents or wanted.fraction:
        found.sources = [Selection(found.sources, wanted)]
    tokenizer = None if settings.tokenizer is None else load_tokenizer(settings.tokenizer)
    markers = Markers(settings.bos, settings.eos, settings.eos_token)
    recipe = (IdsRecipe if settings.ids_field else TextRecipe)(tokenizer, markers, settings.parse_special_tokens)
    job = Job.of(storage.cache_folder(), recipe, options, None, 0, settings.on_error, "256MB", "megatron")
    job = dataclasses.replace(job, out=f"{job.out}/{output_folder.plan_key(job.plan(found.sources))}")
    summary = run_job(job, found, wait=True)
    if summary.bad:
        warn(f"{summary.bad:,} bad records were left out. They are listed in {job.out}/{folder.SKIPPED}.")
    if unknown := [path for path, why in summary.left_out.items() if why.startswith("unknown")]:
        warn(f"{len(unknown):,} files of unknown format were left out, such as {unknown[0]}. See input_format.")
    return job.out


def cache(*, clear: bool = False) -> list[dict[str, Any]]:
    """The entries of the cache, as plain data. With `clear`, they are deleted, except for those being written."""
    root, entries = storage.cache_folder(), []
    for name in filter(_ENTRY.fullmatch, storage.list_folder(root)):
        path = f"{root}/{name}"
        if not storage.exists(f"{path}/{folder.WORK}"):
            continue
        counts = (folder.read_manifest(path) or {}).get("splits", {}).get("train", {})
        size = sum(os.path.getsize(f"{place}/{file}") for place, _, files in os.walk(path) for file in files)
        entry = {
            "path": path,
            "sources": list(output_folder.recorded_inputs(path)),
            "finished": bool(counts),
            "bytes": size,
        }
        if clear:
            try:
                with output_folder.locked(path):
                    shutil.rmtree(path)
            except TokenloomError:
                warn(f"{path} is being written, and was left.")
                continue
        entries.append(entry | {key: counts.get(key, 0) for key in ("documents", "tokens")})
    return entries
