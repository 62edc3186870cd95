"""How datasets and their splits are named and picked: `en` while there is one, `web/en` and `code/en` for two."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tokenloom.errors import TokenloomError, suggest
from tokenloom.shards.base import Shard

FAST_LLM_CONFIG = re.compile(r"fast_llm_config(?:_(?P<split>\w+))?\.yaml")
_SPELLINGS = {"training": "train", "valid": "validation", "val": "validation"}


class Name(NamedTuple):
    short: str
    full: str  # its path, or the path of its config followed by the names round it; the short name is its end
    split: str = ""  # unless it is the training split

    def with_suffix(self, suffix: str) -> "Name":
        return Name(self.short + suffix, self.full + suffix, self.split)


def unique_names(names: Sequence[Name]) -> list[str]:
    """A different name for each. Those that clash take in more of their paths, then their split, and then a number."""
    clashing: dict[str, set[Name]] = defaultdict(set)
    for name in names:
        clashing[name.short].add(name)
    chosen: dict[Name, str] = {}
    for short, group in clashing.items():
        fulls, length = Counter(name.full for name in group), short.count("/") + 1
        while len({_ending(full, length) for full in fulls}) < len(fulls):
            length += 1
        for name in group:
            start = _ending(name.full, length) if len(fulls) > 1 else short
            chosen[name] = f"{start} ({name.split})" if name.split and fulls[name.full] > 1 else start
    return _numbered([chosen[name] for name in names])


def _ending(full: str, length: int) -> str:
    return "/".join(full.split("/")[-length:])


def longer_names(names: Iterable[Name]) -> dict[Name, str]:
    """The new name of each that clashes with another. A name that is listed twice does not clash with itself."""
    distinct = list(dict.fromkeys(names))
    return {name: new for name, new in zip(distinct, unique_names(distinct), strict=True) if new != name.short}


def _numbered(names: list[str]) -> list[str]:
    taken, numbered = set(names), []
    latest: dict[str, int] = {}
    for name in names:
        if name not in latest:
            latest[name] = 1
            numbered.append(name)
            continue
        while (candidate := f"{name} ({latest[name] + 1})") in taken:
            latest[name] += 1
        taken.add(candidate)
        numbered.append(candidate)
    return numbered


def weights_in_order(
    given: dict[str, list[float] | dict[str, float]], count: int, member_names: Callable[[], list[Name]]
) -> list[list[float]]:
    """Each of a blend's sets of weights, given by its key in the config, as a list for all `count` members.

    A member that a set leaves out has weight 0 there. One that all sets leave out was more likely forgotten.
    """
    sets = [
        dict(enumerate(weights)) if isinstance(weights, list) else _by_place(key, weights, member_names())
        for key, weights in given.items()
    ]
    if sets and (unmentioned := set(range(count)).difference(*sets)):
        name = unique_names(member_names())[min(unmentioned)]
        raise TokenloomError(f'no weights name the member "{name}". Give it one, even if it is 0.')
    return [[weights.get(place, 0) for place in range(count)] for weights in sets]


def _by_place(key: str, weights: dict[str, float], members: list[Name]) -> dict[int, float]:
    names = unique_names(members)
    places = {name: place for place, name in enumerate(names)}
    by_place = {}
    for name, weight in weights.items():
        place = places[name] if name in places else _place_by_ending(key, name, members, names)
        if place in by_place:
            raise TokenloomError(f'{key} names the member "{names[place]}" twice. Keep one.')
        by_place[place] = weight
    return by_place


def _place_by_ending(key: str, name: str, members: list[Name], names: list[str]) -> int:
    fitting = [place for place, member in enumerate(members) if f"/{member.full}".endswith(f"/{name}")]
    if len(fitting) > 1:
        choices = " or ".join(f'"{names[place]}"' for place in fitting)
        raise TokenloomError(f'{key}: "{name}" fits several members. Write {choices}.')
    if not fitting:
        raise TokenloomError(f'{key}: no member is named "{name}".{suggest(name, names)} Members: {", ".join(names)}.')
    return fitting[0]


def canonical_split(name: str) -> str:
    return _SPELLINGS.get(name.lower(), name.lower())


def is_training(split: str | None) -> bool:
    return split is None or canonical_split(split) == "train"


def is_all_splits(split: str | None) -> bool:
    return split is not None and canonical_split(str(split)) == "all"


def splits_in(shards: Iterable[Shard]) -> set[str]:
    """The splits that these shards say they belong to."""
    return {canonical_split(shard.description.split) for shard in shards if shard.description}


def pick_split(splits: list[str], wanted: str | None) -> str:
    wanted = wanted or "train"
    for split in [*filter(wanted.__eq__, splits), *splits]:
        if canonical_split(split) == canonical_split(wanted):
            return split
    raise TokenloomError(f'there is no split "{wanted}". Pick one of: {", ".join(splits)}.{suggest(wanted, splits)}')


def refuse_split(name: str, split: str | None, shards: Sequence[Shard] = ()) -> None:
    """Refuse a held-out split of data that has none, unless all its `shards` say that they are that split."""
    if split is None or is_training(split) or is_all_splits(split):
        return
    recorded = {shard.description and canonical_split(shard.description.split) for shard in shards}
    if recorded != {canonical_split(split)}:
        raise TokenloomError(f'{name} has no splits, so "{split}" cannot be picked from it. Name a prepared folder.')


def narrowed_split(own: str | None, wanted: str | None) -> str | None:
    """The split to open for an entry that may name its `own`. Any may be trained on, but none passes for another."""
    if own and wanted and not is_training(wanted) and canonical_split(wanted) not in (canonical_split(own), "all"):
        raise TokenloomError(
            f'this entry is fixed to the split "{own}", so "{wanted}" cannot be picked from it. '
            'Remove its "split" key, and it follows the one that is asked for.'
        )
    return own or wanted
