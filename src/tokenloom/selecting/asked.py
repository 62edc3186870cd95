"""A selection that `select` is asked to apply to its dataset."""

from typing import NamedTuple

from tokenloom.errors import TokenloomError
from tokenloom.tree.exclusions import why_not_subtractable
from tokenloom.tree.node import Node


class Asked(NamedTuple):
    option: str  # "cut", "replace", "mask" or "without"
    found: Node
    text: str = ""  # that takes the place of each span

    @property
    def name(self) -> str:
        """For a message."""
        return f'`{self.option}` "{self.found.name}"'

    @property
    def flag(self) -> str:
        """For the summary that is stored with the result."""
        return f"--{self.option} {self.found.name}"

    def check_reaches(self, dataset: Node) -> None:
        if fault := why_not_subtractable(self.found, dataset):
            raise TokenloomError(f"`{self.option}`: {fault} Find the documents again in this dataset.")
