"""What the formats share that are little more than tokens.

Without an index, the whole file is one document. Bounds are never guessed by scanning for a token.
"""

import numpy as np

from tokenloom.arrays import Int64s
from tokenloom.errors import TokenloomError
from tokenloom.shards.base import Shard, damaged
from tokenloom.storage.random_access import StoredArray, StoredFile


class BareShard(Shard):
    _ends: StoredArray | Int64s | None = None  # of each document, in tokens

    def _lay_out(self, file: StoredFile, offset: int, dtype: str | None) -> None:
        if dtype is None:
            raise TokenloomError(
                f"{file.path}: the file does not record its token width. Say which it is: "
                '`dtype="uint16"` or `dtype="uint32"`.'
            )
        count, rest = divmod(file.size - offset, np.dtype(dtype).itemsize)
        if rest:
            raise damaged(file.path, f"its size is not a whole number of {dtype} tokens")
        self.path, self.tokens = file.path, StoredArray(file, offset, np.dtype(dtype), count)
        self.num_documents = int(count > 0)

    def _read_offsets(self, documents: Int64s) -> Int64s:
        assert self._ends is not None  # or else there is one document, with no inner bound
        return self._ends.take(documents - 1)
