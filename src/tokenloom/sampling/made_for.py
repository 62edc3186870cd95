"""What the rows of `to_dataset` need of their trainer, kept where `datasets` carries it along."""

import json
from typing import NamedTuple

from tokenloom.errors import check_version

_PREFIX, _VERSION = "tokenloom rows: ", 1


class MadeFor(NamedTuple):
    """It is a line of the dataset's description, which survives `map`, `select`, concatenation and `save_to_disk`."""

    kind: str
    longest: int  # in tokens, as the trainer's `max_length` counts them
    is_packed: bool = False
    is_in_order: bool = False

    @property
    def description(self) -> str:
        return _PREFIX + json.dumps({"version": _VERSION, **self._asdict()})


def recorded_in(description: str) -> list[MadeFor]:
    """A concatenation has one for each part."""
    records = [json.loads(line.removeprefix(_PREFIX)) for line in description.splitlines() if line.startswith(_PREFIX)]
    for record in records:
        check_version("The description of these rows", record.pop("version", None), _VERSION)
    return [MadeFor(**record) for record in records]
