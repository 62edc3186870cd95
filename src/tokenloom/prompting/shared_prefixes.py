"""The tree of the prefixes that a trace's requests share."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenloom.prompting.server import Server


@dataclass(eq=False)
class Branch:
    """A stretch in which no request ends and none parts from another, in the tree of the prefixes that they share.

    Requests whose first k `hash_ids` are equal share their first k blocks of tokens. Each branch is one run of real
    text, which goes on from its parent's, and a request's prompt is the text from the root to its own branch.
    """

    end: int  # tokens of text from the root to its end, without those that the server adds
    children: list["Branch"] = field(default_factory=list)
    requests: list[int] = field(default_factory=list)  # the numbers of those that end with it


def prefix_tree(blocks: list[tuple[int, ...]], lengths: list[int], block_tokens: int, server: Server) -> Branch:
    """The root of the tree. In sorted order a request shares most with its neighbours, so one pass builds it."""
    root = Branch(0)
    path, previous = [root], None  # from the root to the previous request
    for number in sorted(range(len(lengths)), key=lambda each: (blocks[each], lengths[each])):
        own, shared = lengths[number] - server.overhead, 0
        if previous is not None:
            in_blocks = _common_length(blocks[previous], blocks[number]) * block_tokens - server.lead
            shared = max(min(in_blocks, path[-1].end, own), 0)
        while path[-1].end > shared:
            left = path.pop()
            if path[-1].end < shared:  # they part inside it
                path[-1].children[-1] = Branch(shared, [left])
                path.append(path[-1].children[-1])
        if own > shared:
            path[-1].children.append(Branch(own))
            path.append(path[-1].children[-1])
        path[-1].requests.append(number)
        previous = number
    return root


def _common_length(one: tuple[int, ...], other: tuple[int, ...]) -> int:
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def levels_of(root: Branch) -> Iterator[list[tuple[Branch, Branch]]]:
    """Each depth's branches with their parents, from the top down."""
    level = [(root, child) for child in root.children]
    while level:
        yield level
        level = [(branch, child) for _, branch in level for child in branch.children]
