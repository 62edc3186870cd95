"""Tasks in worker processes, for work that is mostly Python and so would keep threads waiting for the GIL.

loky starts them. Unlike `multiprocessing`, it neither forks a process that has threads nor runs the caller's script.
"""

import contextlib
import functools
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor
from pathlib import Path
from typing import Any

import xxhash

from tokenloom.errors import TokenloomError
from tokenloom.jobs.work import Submit
from tokenloom.own_process import reuse_large_buffers, start_and_end_quickly

_IDLE_SECONDS = 30  # after which a worker ends, so that none outlives a run that was killed


@contextlib.contextmanager
def process_pool(workers: int) -> Iterator[Callable[[Callable[[Any], Any]], Submit]]:
    """Gives `submitter`, which takes a function and returns a way to submit tasks for it.

    The function reaches each process once, through a file, since it may hold a tokenizer that is slow to load.
    """
    import cloudpickle
    import loky

    with (
        tempfile.TemporaryDirectory(prefix="tokenloom-") as folder,
        loky.ProcessPoolExecutor(workers, timeout=_IDLE_SECONDS, initializer=start_worker) as pool,
    ):
        lock = threading.Lock()

        @functools.lru_cache(maxsize=1)  # each unit may bring the same one
        def stored(function: Callable[[Any], Any]) -> Path:
            pickled = cloudpickle.dumps(function)
            path = Path(folder, xxhash.xxh3_64_hexdigest(pickled))
            if not path.exists():
                path.write_bytes(pickled)
            return path

        def submitter(function: Callable[[Any], Any]) -> Submit:
            with lock:
                return functools.partial(pool.submit, _call, stored(function))

        try:
            yield submitter
        except BrokenExecutor as error:
            raise worker_died() from error
        except KeyboardInterrupt:
            pool.shutdown(kill_workers=True)  # a task of the user's function may take minutes
            raise


def worker_died() -> TokenloomError:
    return TokenloomError(
        "A worker process died, perhaps for want of memory. Run the same command again, with fewer `workers`."
    )


def start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to answer
    start_and_end_quickly()
    reuse_large_buffers()


@functools.lru_cache(maxsize=2)
def _function(path: Path) -> Any:
    import cloudpickle

    return cloudpickle.loads(path.read_bytes())  # written by the parent, in a folder that only this user can reach


def _call(path: Path, task: Any) -> Any:
    return _function(path)(task)
