"""A vocabulary that does not fit the text gives mostly `<unk>`, and a model learns that without complaint."""

from collections import Counter
from collections.abc import Collection

from tokenloom.errors import warn
from tokenloom.hazards import Allowed, Hazard

# A vocabulary that fits lacks a few rare characters, but may lack many rare words.
_USUAL_SHARE = {"characters": 0.05, "words": 0.3}
_TOO_FEW_TO_TELL = 5


def check_unknowns(
    name: str,
    unknowns: Counter[str],
    total: int,
    items: Collection[str],
    split_on_char: bool,
    allowed: Allowed | None = None,
) -> None:
    """`unknowns` are among the `total` characters or words of the text `name`. `items` are the vocabulary's.

    With `allowed`, the ids are for training, and a vocabulary that cannot be the right one stops it.
    """
    units, count = "characters" if split_on_char else "words", unknowns.total()
    if count < _TOO_FEW_TO_TELL or count <= _USUAL_SHARE[units] * total:
        return
    lengths = [len(item) for item in items if not (item.startswith("<") and item.endswith(">"))]
    holds_words = 2 * sum(length > 1 for length in lengths) >= len(lengths) > 0
    if is_other_kind := bool(holds_words == split_on_char and lengths):
        kind = "words" if holds_words else "characters"
        remedy = f"The vocabulary holds {kind}: pass `split_on_char={not split_on_char}`, or build one of {units}."
    else:
        remedy = "Build the vocabulary from this text with `tokenloom vocab`, and check the text's encoding."
    examples = ", ".join(f"{item!r:.30}" for item, _ in unknowns.most_common(3))
    cause = f"{name}: {count / total:.0%} of the {units} became <unk>, such as {examples}. {remedy}"
    # An item that is known in another case may come from a random flip, which must not end a run.
    foreign = sum(each for item, each in unknowns.items() if item.lower() not in items and item.upper() not in items)
    if allowed and (is_other_kind or 2 * foreign > total):
        allowed.check([Hazard("wrong-vocabulary", cause)])
    else:
        warn(cause)
