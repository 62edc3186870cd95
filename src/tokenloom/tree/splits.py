"""How splits are named and picked."""

import re
from collections.abc import Sequence

from tokenloom.errors import TokenloomError, suggest
from tokenloom.shards.base import Shard

FAST_LLM_CONFIG = re.compile(r"fast_llm_config(?:_(?P<split>\w+))?\.yaml")
_SPELLINGS = {"training": "train", "valid": "validation", "val": "validation"}


def canonical_split(name: str) -> str:
    return _SPELLINGS.get(name.lower(), name.lower())


def is_training(split: str | None) -> bool:
    return split is None or canonical_split(split) == "train"


def pick_split(splits: list[str], wanted: str | None) -> str:
    wanted = wanted or "train"
    for split in [*filter(wanted.__eq__, splits), *splits]:
        if canonical_split(split) == canonical_split(wanted):
            return split
    raise TokenloomError(f'there is no split "{wanted}". Pick one of: {", ".join(splits)}.{suggest(wanted, splits)}')


def refuse_split(name: str, split: str | None, shards: Sequence[Shard] = ()) -> None:
    """Serving it anyway would pass training data off as held out. `shards` may all record that they are that split."""
    if split is None or is_training(split):
        return
    recorded = {shard.description and canonical_split(shard.description.split) for shard in shards}
    if recorded != {canonical_split(split)}:
        raise TokenloomError(f'{name} has no splits, so "{split}" cannot be picked from it. Name a prepared folder.')


def narrowed_split(own: str | None, wanted: str | None) -> str | None:
    """The split to open for an entry that may name its `own`. Any may be trained on, but none passes for another."""
    if own and wanted and not is_training(wanted) and canonical_split(own) != canonical_split(wanted):
        raise TokenloomError(
            f'this entry is fixed to the split "{own}", so "{wanted}" cannot be picked from it. '
            'Remove its "split" key, and it follows the one that is asked for.'
        )
    return own or wanted
