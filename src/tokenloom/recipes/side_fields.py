"""Fields that change what a record should train, and that the user did not name. They are counted, and never used."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tokenloom.inputs.blocks import Block
from tokenloom.inputs.columns import ValueColumn
from tokenloom.inputs.options import Field

SYSTEMS = ("system", "system_prompt")
TOOLS = ("tools", "functions")
PROMPTS = ("prompt", "question")
CONTEXTS = ("input", "context")
MASKS = ("assistant_masks", "completion_mask", "loss_mask")
VERDICTS = ("label", "kto_tag")
_UNUSED = "unused "  # starts the role of such a field, and the name of its count


def _is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() not in ("", "[]", "null")
    return value is not None and (not isinstance(value, list | dict) or len(value) > 0)


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _holds_a_zero(value: Any) -> bool:
    return isinstance(value, list) and 0 in value


def _is_false(value: Any) -> bool:
    return isinstance(value, int | str) and value in (False, "false", "False")


class _SideField(NamedTuple):
    notice: str  # follows "N records"; {0} is the field's name
    matters: Callable[[Any], bool] = _is_filled


_SYSTEM = _SideField('have a "{0}" field that was not used. Pass --system-field {0} (with --chat, for plain text).')
_TOOLS = _SideField('have a "{0}" field that was not used. Pass --tools-field {0} (with --chat, for plain text).')
_PROMPT = _SideField('have a "{0}" that was not used. Unless both answers start with it, pass --prompt-field {0}.')
_CONTEXT = _SideField('have a field "{0}" that was not used. Add it to the prompt: --prompt-field NAME,{0}.')
_IMAGES = _SideField('have an "{0}" field, and only their text is stored. Leave out those that need their images.')
_MASK = _SideField('have a "{0}" that was not used, so every id takes loss. Pass --mask-field {0}.', _holds_a_zero)
_VERDICT = _SideField(
    'have a false "{0}", which in KTO data marks a bad answer, and are trained on like the others. '
    'Pass --keep {0}, and then run tokenloom select with --where "{0}".',
    _is_false,
)
_KNOWN = {
    **dict.fromkeys(SYSTEMS, _SYSTEM),
    **dict.fromkeys(TOOLS, _TOOLS),
    **dict.fromkeys(MASKS, _MASK),
    **dict.fromkeys(("images", "image"), _IMAGES),
    **dict.fromkeys(VERDICTS, _VERDICT),
    **dict.fromkeys(PROMPTS, _PROMPT),
    **dict.fromkeys(CONTEXTS, _CONTEXT),
    "reasoning": _SideField(
        'have a "reasoning" field that was not used. Write the answer as a message, with it as reasoning_content.'
    ),
    "history": _SideField('have a "history" that was not used. Write it as messages, and pass --messages-field.'),
    "labels": _SideField(
        'have "labels" that were not used, so every token takes loss. Pass --ids-field and --labels-field labels.',
        _is_list,
    ),
    "attention_mask": _SideField("hold padding, which takes loss. Pass --mask-field attention_mask.", _holds_a_zero),
}


def watched(names: Iterable[str], used: Iterable[Field]) -> tuple[Field, ...]:
    """Fields for those of these names that are not used."""
    taken = {field.name for field in used}
    return tuple(
        Field(_UNUSED + name, name, is_optional=True, is_extra=True, is_only_watched=True)
        for name in names
        if name not in taken
    )


def split_off_unused(block: Block) -> tuple[Block, Counter[str]]:
    """The block without its watched fields, and in how many records each of those matters."""
    counts: Counter[str] = Counter()
    roles = [role for role in block.columns if role.startswith(_UNUSED)]
    for role in roles:
        matters = _KNOWN[role.removeprefix(_UNUSED)].matters
        counts[role] = sum(matters(value) for value in block.column(role, ValueColumn).values if value is not None)
    return Block({role: each for role, each in block.columns.items() if role not in roles}, block.rows), +counts


def not_counting(names: Iterable[str], counts: Counter[str]) -> Counter[str]:
    """The counts, without those of these side fields."""
    return counts - Counter({_UNUSED + name: counts[_UNUSED + name] for name in names})


def unused_field_notices(counts: Counter[str]) -> Iterator[str]:
    has_mask = any(counts[_UNUSED + name] for name in ("labels", *MASKS))
    for name, side_field in _KNOWN.items():
        is_mended_by_another = name == "attention_mask" and has_mask
        if counts[_UNUSED + name] and not is_mended_by_another:
            yield f"{counts[_UNUSED + name]:,} records {side_field.notice.format(name)}"
