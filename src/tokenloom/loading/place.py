"""Where an entry stands in a config: for its relative paths, its errors and its name."""

import contextlib
import dataclasses
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.spelling import in_config_entry, with_config_keys


class PlacedError(TokenloomError):
    """An error that already says where in a config it arose."""


@contextlib.contextmanager
def already_placed() -> Iterator[None]:
    try:
        yield
    except TokenloomError as error:
        raise PlacedError(str(error)) from None


@contextlib.contextmanager
def placing_errors(place: "Place", keys: Collection[str]) -> Iterator[None]:
    """Errors say where the entry stands, and they and warnings name its options as the `keys` that they are."""
    with in_config_entry(keys):
        try:
            yield
        except PlacedError:
            raise
        except TokenloomError as error:
            raise PlacedError(f"{place}: {with_config_keys(str(error))}") from error


@dataclass(frozen=True)
class Place:
    folder: str
    file: str = "the config"
    key: str = ""
    split: str | None = None
    including: tuple[str, ...] = ()  # the files that led here
    level: int = 0
    within: str = ""  # the full name of the file or the named entry round it
    ignores_exclusions: bool = False  # set where only the documents matter, and not how they are drawn

    def at(self, key: str) -> "Place":
        return dataclasses.replace(self, key=f"{self.key}.{key}".lstrip("."), level=self.level + 1)

    def with_split(self, split: str | None) -> "Place":
        return dataclasses.replace(self, split=split)

    def for_exclusion(self) -> "Place":
        """What a config excludes was often found in that very config, which is no cycle."""
        return dataclasses.replace(self, split=None, including=(), ignores_exclusions=True)

    def inside(self, path: str) -> "Place":
        """The top of a file that is named here."""
        if path in self.including:
            raise TokenloomError(f"it includes itself: {' -> '.join([*self.including, path])}. Break the cycle.")
        return dataclasses.replace(
            self, folder=storage.parent(path), file=path, key="", including=(*self.including, path)
        )

    def path(self, path: str) -> str:
        return storage.join(self.folder, os.path.expanduser(path))

    def __str__(self) -> str:
        return f"{self.file}, {self.key}" if self.key else self.file
