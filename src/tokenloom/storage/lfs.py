"""A repository that was cloned without Git LFS has a short note in the place of each large file."""

import re

from tokenloom.errors import TokenloomError

POINTER_BYTES = 1024  # every pointer is shorter

_POINTER = re.compile(
    rb"(?:\xef\xbb\xbf)?version https://(?:git-lfs|hawser)\.github\.com/spec/v1\r?\n"
    rb"(?:ext-\S+ \S+\r?\n)*oid \w+:\w+\r?\nsize (?P<size>\d+)\s*"
)


def refuse_lfs_pointer(path: str, head: bytes) -> None:
    """Raise if this file is such a note. `head` is its first `POINTER_BYTES` bytes or more, as they are stored."""
    if pointer := _POINTER.fullmatch(head[:POINTER_BYTES]):
        raise TokenloomError(
            f"{path} is a Git LFS pointer: the {int(pointer['size']):,} bytes that it stands for were never "
            "downloaded. Run `git lfs pull` in its repository."
        )
