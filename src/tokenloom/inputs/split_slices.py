"""A part of a split, written as `datasets` writes it: `train[:10%]`, `test[100:200]`, `train[-500:]`."""

import re
from typing import NamedTuple

from tokenloom.errors import TokenloomError

_SLICE = re.compile(r"(?P<split>[^\[\]+]*)\[ *(?P<begin>-?\d[\d_]*%?)? *: *(?P<end>-?\d[\d_]*%?)? *\]")


class SplitSlice(NamedTuple):
    begin: int | None
    end: int | None
    in_percent: bool

    @property
    def needs_total(self) -> bool:
        return self.in_percent or min(self.begin or 0, self.end or 0) < 0

    def of(self, name: str, total: int) -> range:
        """A percentage goes to the nearest row."""
        bounds = [round(each * total / 100) if self.in_percent and each else each for each in (self.begin, self.end)]
        if rows := range(total)[slice(*bounds)]:
            return rows
        raise TokenloomError(f"The split's slice holds nothing of {name}. Widen it.")


def parse_split(text: str | None) -> tuple[str | None, SplitSlice | None]:
    """The split's name, if it has one, and its slice."""
    if text is None or "[" not in text:
        return text, None
    found = _SLICE.fullmatch(text.strip())
    bounds = [found["begin"], found["end"]] if found else []
    units = {bound.endswith("%") for bound in bounds if bound and bound.strip("0")}
    numbers = [int(re.sub("[_%]", "", bound)) if bound else None for bound in bounds]
    if not found or len(units) > 1 or (True in units and any(abs(number or 0) > 100 for number in numbers)):
        raise TokenloomError(
            f"The split {text!r} cannot be read. Write one slice, in rows or in whole percentages up to 100: "
            "train[:1000] or train[10%:20%]."
        )
    return found["split"].strip() or None, SplitSlice(numbers[0], numbers[1], True in units)
