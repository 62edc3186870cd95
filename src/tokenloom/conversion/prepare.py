"""`tl.prepare`, which takes raw text, or a dataset that is to have another tokenizer."""

import os
from collections.abc import Mapping
from typing import Any

from tokenloom import storage
from tokenloom.inputs.formats import format_of
from tokenloom.inputs.resolve import as_paths_or_records
from tokenloom.preparation.prepare import prepare_text
from tokenloom.preparation.summary import Summary
from tokenloom.settings import HubSettings, ReadSettings, RecordSettings, Settings
from tokenloom.settings.declare import changed_values, takes_arguments_of


@takes_arguments_of(Settings)
def prepare(settings: Settings) -> Summary:
    """Tokenize `inputs` into shards in the folder `out`, going on from where an earlier run of the same call stopped.

    `inputs` is files, folders, globs or `hf://` names; or a `datasets` dataset; or texts or records in memory. Or it is
    one prepared folder, selection, config or `Dataset`, whose text is tokenized again.
    """
    if (dataset := _dataset_in(settings)) is None:
        return prepare_text(settings)
    from tokenloom.conversion.retokenize import retokenize  # raw text need not wait for it

    return retokenize(dataset, settings)


def _dataset_in(settings: Settings) -> Any:
    """The dataset that `inputs` names, or None for raw text. Any option on how to read records means raw text."""
    given: Any = settings.inputs
    if isinstance(given, list | tuple) and len(given) == 1 and isinstance(as_paths_or_records(given), storage.Paths):
        given = given[0]
    if isinstance(given, str | os.PathLike):
        could_be_one = format_of(os.fspath(given)) is None or os.fspath(given).endswith(".json")
    else:
        could_be_one = isinstance(given, Mapping) or hasattr(type(given), "token_bytes")  # a `Dataset`, not imported
    reading = {
        name for group in (ReadSettings, RecordSettings, HubSettings) for name in changed_values(group, settings)
    }
    if not could_be_one or reading - {"allow", "split"} or settings.text_field != Settings.text_field:
        return None
    from tokenloom.loading.recognize import is_tokenized

    return given if is_tokenized(given, settings.text_field) else None
