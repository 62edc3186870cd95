"""A path is a plain string: an absolute local path, or a URL such as `s3://bucket/key`."""

import errno
import os
import posixpath
import re
from typing import NamedTuple

from tokenloom.errors import TokenloomError

PathLike = str | os.PathLike[str]
_UNKNOWN = "unknown "
# A user with a password, or a token in a user's place; and the query of a web address, where a signature stands.
_USER = re.compile(r"(?<=://)[^/\s]*:[^/\s]*@|(?:(?<=http://)|(?<=https://))[^/\s]*@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?\S*")


class Paths(list[str]):
    """Names that are known to be paths or URLs, as those on the command line or in a config are: never texts."""


class Entry(NamedTuple):
    """What a store knows of a file or folder."""

    path: str
    is_folder: bool
    size: int = 0
    version: str = ""  # changes whenever the content does: a modification time or an ETag

    def has_changed_since(self, size: int, version: str) -> bool:
        """Whether it is known to have. Where the store tells no version, only the size can show that."""
        return self.size != size or (self.version != version and not self.version.startswith(_UNKNOWN))


def unknown_version() -> str:
    """For a file whose store tells none. No two are equal, so nothing that was made from the file counts as fresh."""
    return _UNKNOWN + os.urandom(8).hex()


class Edition(NamedTuple):
    """A file as it was when it was opened. Unlike `Entry.version`, it outlasts a `chmod` or a new hard link."""

    size: int
    tag: str  # a modification time or an ETag


class Replaced(OSError):
    """A file is not the edition that was opened."""

    def __init__(self) -> None:
        super().__init__(errno.ESTALE, "it was replaced or changed after it was opened")


def cache_folder() -> str:
    import platformdirs

    return absolute(os.environ.get("TOKENLOOM_CACHE") or platformdirs.user_cache_dir("tokenloom"))


def is_url(path: str) -> bool:
    return "://" in path


def without_credentials(text: str) -> str:
    """A path, or a name that may hold one, as it can be written down."""
    return _QUERY.sub(r"\1", _USER.sub("", text))


def absolute(path: PathLike) -> str:
    text = os.fspath(path).removeprefix("file://")
    if "\0" in text:
        raise TokenloomError(f"{text!r} is not a path, as it holds a NUL. Remove that.")
    if not is_url(text):
        return os.path.abspath(os.path.expanduser(text))
    scheme, _, rest = text.partition("://")
    return f"{scheme}://{posixpath.normpath(rest)}"


def join(folder: str, path: str) -> str:
    """`path` as seen from `folder`; an absolute path or a URL stands for itself."""
    if is_url(path) or os.path.isabs(path):
        return absolute(path)
    if ".." in path and not is_url(folder):
        folder = os.path.realpath(folder)  # the parent of a linked folder is not the link's parent
    return absolute(f"{folder.rstrip('/')}/{path}")


def parent(path: str) -> str:
    return os.path.dirname(path)


def name(path: str) -> str:
    return path.rpartition("/")[2]


def relative(path: str, folder: str) -> str:
    """The inverse of `join`. The path stays whole where the two lie in different stores."""
    if path.startswith(folder + "/"):
        path = path[len(folder) + 1 :]
    elif not is_url(path) and not is_url(folder):
        path = os.path.relpath(path, os.path.realpath(folder))
    elif path.split("/")[:3] == folder.split("/")[:3]:
        path = posixpath.relpath("/" + path, "/" + folder)
    return f"./{path}" if path.startswith("~") else path  # or else a config would mean a home folder by it
