"""Keep two jobs out of one folder.

On disk that is a lock, which the system drops when its process dies. A bucket has none. There each writer first leaves
a note with its plan, and then looks for notes of other plans: of two that start together, at least one sees the other.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import BinaryIO

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.jobs.ledger import WORK
from tokenloom.storage.files import naming_failures

LOCK = "lock"


class FolderInUse(TokenloomError):
    pass


@contextlib.contextmanager
def locked(out: str, name: str = LOCK, *, shared: bool = False, wait: bool = False) -> Iterator[bool]:
    """Gives False where there are no locks."""
    file = None if storage.is_url(out) else _lock(out, f"{out}/{WORK}/{name}", shared, wait)
    with file or contextlib.nullcontext():
        yield file is not None


def _lock(out: str, path: str, shared: bool, wait: bool) -> BinaryIO | None:
    import fcntl

    while True:
        with naming_failures(out):
            os.makedirs(storage.parent(path), exist_ok=True)
            file = open(path, "a+b")  # noqa: SIM115
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:
            file.close()
            if isinstance(error, BlockingIOError):
                raise FolderInUse(f"Another run is writing to {out}. Wait for it, or pick another `out`.") from None
            return None  # a file system without locks
        with contextlib.suppress(FileNotFoundError):  # whoever held it may have deleted it on the way out
            if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                return file
        file.close()


@contextlib.contextmanager
def announced(out: str, notes: str, plan_key: str, overwrite: bool) -> Iterator[None]:
    """`notes` is the folder that holds them. A killed writer leaves its note, which only `overwrite` passes over."""
    own = f"{notes}/{plan_key}-{os.urandom(8).hex()}"
    earlier = storage.list_folder(notes) if overwrite else {}
    for name in earlier:
        storage.remove(f"{notes}/{name}")
    storage.write_bytes(own, b"")
    try:
        if any(not name.startswith((plan_key, ".")) for name in storage.list_folder(notes)):
            raise FolderInUse(
                f"Another run is writing to {out}. Wait for it, or pick another `out`. If it was killed, run its "
                f"command again, or delete {notes}."
            )
        yield
    finally:
        with contextlib.suppress(TokenloomError):  # an error that led here is the one to report
            storage.remove(own)
