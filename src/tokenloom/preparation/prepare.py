"""`tl.prepare`: check the arguments, and put a job together from them."""

import functools
import os
import re
from collections.abc import Mapping

from tokenloom import storage
from tokenloom.errors import TokenloomError, check_choice, check_integer
from tokenloom.inputs.blocks import ReadOptions
from tokenloom.inputs.hub import HubChoice
from tokenloom.inputs.in_memory import InMemorySource
from tokenloom.inputs.resolve import InputLike, resolve_inputs
from tokenloom.preparation.engines.ray import run_on_ray
from tokenloom.preparation.engines.threads import run_locally
from tokenloom.preparation.job import Job, Summary
from tokenloom.preparation.run import Engine, run_job
from tokenloom.recipes.base import IdsRecipe, Markers, Recipe, TextRecipe
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.tokenizer_files import TokenizerLike, load_tokenizer, read_text

_FIELD_SETS = [(), ("ids",), ("messages",), ("messages", "tools"), ("prompt", "completion"), ("spans",)]


def prepare(
    inputs: InputLike,
    out: storage.PathLike,
    *,
    tokenizer: TokenizerLike | None = None,
    text_field: str = "text",
    ids_field: str | None = None,
    messages_field: str | None = None,
    tools_field: str | None = None,
    chat_template: storage.PathLike | None = None,
    prompt_field: str | None = None,
    completion_field: str | None = None,
    spans_field: str | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    document_per: str = "file",
    separator: str | None = None,
    config: str | None = None,
    split: str | None = None,
    revision: str | None = None,
    bos: bool | None = None,
    eos: bool | None = None,
    eos_token: str | None = None,
    parse_special_tokens: bool = False,
    splits: str | Mapping[str, float] | None = None,
    seed: int = 0,
    on_error: str = "fail",
    shard_size: int | str = "256MB",
    format: str = "megatron",
    overwrite: bool = False,
    workers: int | None = None,
    engine: str = "local",
    ray_address: str | None = None,
    part: str | None = None,
    progress: bool = False,
) -> Summary:
    """Tokenize `inputs` into shards in the folder `out`, going on from where an earlier run of the same call stopped.

    `inputs` is files, folders, globs or `hf://` names; or a `datasets` dataset; or texts or records in memory.
    Each other argument is the flag of the same name in `tokenloom prepare --help`.
    """
    named = {"ids": ids_field, "messages": messages_field, "tools": tools_field, "prompt": prompt_field}
    named |= {"completion": completion_field, "spans": spans_field}
    given = {kind: name for kind, name in named.items() if name is not None}
    if tuple(given) not in _FIELD_SETS or (chat_template is not None and not messages_field):
        raise TokenloomError(
            "Use one of: --text-field (alone or with --spans-field), --ids-field, --prompt-field with "
            "--completion-field, or --messages-field (alone or with --tools-field and --chat-template)."
        )
    fields = ({"text": text_field} if spans_field else {}) | given
    options = ReadOptions(
        text_field=text_field,
        record_fields=tuple((name, f"--{kind}-field") for kind, name in fields.items()),
        input_format=input_format,
        encoding=encoding,
        document_per=document_per,
        separator=separator,
    )
    run_units, share = _engine(engine, workers, ray_address), _part(part)
    found = resolve_inputs(inputs, options, HubChoice(config, split, revision), output=storage.absolute(out))
    loaded = None if tokenizer is None else load_tokenizer(tokenizer)
    recipe = _recipe(
        next(iter(given), "text"), loaded, Markers(bos, eos, eos_token), parse_special_tokens, chat_template
    )
    job = Job.of(out, recipe, options, splits, seed, on_error, shard_size, format)
    # Hashing what is in memory lets a second call tell whether it is the same.
    found.sources = [
        source.pinned(job.options) if isinstance(source, InMemorySource) and source.is_sized else source
        for source in found.sources
    ]
    return run_job(job, found, engine=run_units, part=share, overwrite=overwrite, progress=progress)


def _recipe(
    kind: str, tokenizer: Tokenizer | None, markers: Markers, parse_special: bool, template: storage.PathLike | None
) -> Recipe:
    if kind in ("text", "ids"):
        return (TextRecipe if kind == "text" else IdsRecipe)(tokenizer, markers, parse_special)
    from tokenloom.recipes import masked  # it loads Jinja

    if kind != "messages":
        return (masked.PairRecipe if kind == "prompt" else masked.SpanRecipe)(tokenizer, markers, parse_special)
    source = None if template is None else os.fspath(template)
    if source is not None and "{%" not in source and "{{" not in source:
        source = read_text(storage.absolute(source))
    return masked.ChatRecipe(tokenizer, markers, parse_special, source)


def _engine(name: str, workers: int | None, ray_address: str | None) -> Engine:
    check_choice("engine", name, ("local", "ray"))
    if workers is not None:
        check_integer("workers", workers, 1)
    if name == "ray":
        return functools.partial(run_on_ray, workers=workers, address=ray_address)
    if ray_address:
        raise TokenloomError("--ray-address needs --engine ray.")
    return functools.partial(run_locally, workers=workers)


def _part(part: str | None) -> tuple[int, int] | None:
    if part is None:
        return None
    text = _part_from_environment() if part == "auto" else str(part)
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise TokenloomError(f'--part must be "auto" or I/N, with I from 0 to N - 1; got "{text}".')
    return int(match[1]), int(match[2])


def _part_from_environment() -> str:
    """A job array, and the tasks or ranks within each of its jobs."""
    numbers = {name: int(value) for name, value in os.environ.items() if value.isdecimal()}
    levels = []
    if "SLURM_ARRAY_TASK_ID" in numbers and "SLURM_ARRAY_TASK_COUNT" in numbers:
        first, step = numbers.get("SLURM_ARRAY_TASK_MIN", 0), numbers.get("SLURM_ARRAY_TASK_STEP") or 1
        ids = range(first, first + step * numbers["SLURM_ARRAY_TASK_COUNT"], step)
        if numbers["SLURM_ARRAY_TASK_ID"] not in ids or numbers.get("SLURM_ARRAY_TASK_MAX", ids[-1]) != ids[-1]:
            raise TokenloomError("--part auto needs a job array without gaps, such as --array=0-99. Pass --part I/N.")
        levels.append((ids.index(numbers["SLURM_ARRAY_TASK_ID"]), len(ids)))
    for index, count in (("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS")):
        if index in numbers and count in numbers:
            levels.append((numbers[index], numbers[count]))
            break
    if not levels:
        raise TokenloomError("--part auto found neither Slurm's nor torchrun's variables. Pass --part I/N.")
    (outer, outer_count), (inner, inner_count) = [(0, 1), *levels][-2:]
    return f"{outer * inner_count + inner}/{outer_count * inner_count}"
