"""`tl.prepare`."""

import dataclasses

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.inputs.in_memory import InMemoryInput
from tokenloom.inputs.resolve import resolve_inputs
from tokenloom.jobs.ledger import Ledger
from tokenloom.preparation.advice import command_for_shape, command_line
from tokenloom.preparation.job import Job
from tokenloom.preparation.receipts import ShardReceipt
from tokenloom.preparation.run import run_preparation
from tokenloom.preparation.summary import Summary
from tokenloom.preparation.worker import NeedsOtherFlags
from tokenloom.recipes import recipe_for
from tokenloom.settings import Settings
from tokenloom.settings.declare import takes_arguments_of


@takes_arguments_of(Settings)
def prepare(settings: Settings) -> Summary:
    """Tokenize `inputs` into shards in the folder `out`, going on from where an earlier run of the same call stopped.

    `inputs` is files, folders, globs or `hf://` names; or a `datasets` dataset; or texts or records in memory.
    """
    found = resolve_inputs(settings.inputs, settings, settings, output=storage.absolute(settings.out))
    recipe = recipe_for(settings, lambda: command_for_shape(settings, found.inputs[0]))
    job = dataclasses.replace(Job.of(settings, recipe), command=command_line(settings))
    # Hashing what is in memory lets a second call tell whether it is the same.
    found.inputs = [
        input.pinned(job.options) if isinstance(input, InMemoryInput) and input.is_sized else input
        for input in found.inputs
    ]
    try:
        return run_preparation(job, found, settings)
    except NeedsOtherFlags as error:
        if settings.overwrite or not Ledger(job.out, ShardReceipt).names():
            raise
        raise TokenloomError(
            f"{error}\nSome work is done already, so a change in how records are read needs `overwrite=True` too."
        ) from None
