"""The bad records that a run left out. They go to a file as they come, so that their number costs no memory."""

import json
from collections.abc import Iterator
from typing import Any

from tokenloom import storage
from tokenloom.errors import TokenloomError
from tokenloom.inputs.base import Input
from tokenloom.inputs.blocks import BadRecord
from tokenloom.jobs.ledger import MAKE_IT_ANEW
from tokenloom.preparation.receipts import ShardReceipt


class SkipLog:
    """Those of one commit."""

    def __init__(self, path: str) -> None:
        self._path, self._count = path, 0
        self._file: storage.NewFile | None = None

    def add(self, input: Input, bad: BadRecord, rows_before: int, after_unit: int | None) -> None:
        self._file = self._file or storage.NewFile(self._path)
        place = {"source": input.name, "row_word": input.row_word, "row": rows_before + bad.row}
        entry = place | {"after_unit": after_unit, "reason": bad.stored_message}
        self._file.write(storage.json_bytes(entry, indent=None))
        self._count += 1

    def commit(self) -> dict[str, int] | None:
        """What the receipt says of the file, if there is one."""
        if self._file is None:
            return None
        self._file.commit()
        return {"records": self._count, "size": self._file.size}

    def discard(self) -> None:
        if self._file:
            self._file.discard()


def skipped_records(out: str, receipts: list[ShardReceipt], rows_before: dict[str, int]) -> Iterator[dict[str, Any]]:
    """Each as `skipped.jsonl` lists it, with its row counted from the top of its file."""
    for receipt in receipts:
        for bad in _logged(out, receipt):
            row = bad["row"] + rows_before.get(str(bad["after_unit"]), 0)
            yield {"file": bad["source"], bad["row_word"]: row, "reason": bad["reason"]}


def _logged(out: str, receipt: ShardReceipt) -> Iterator[dict[str, Any]]:
    yield from receipt.bad
    if receipt.skip_log:
        with storage.open_stream(path := f"{out}/{receipt.skip_log_name}") as file:
            try:
                yield from map(json.loads, file)
            except ValueError as error:
                raise TokenloomError(f"{path}: damaged ({error}). {MAKE_IT_ANEW}") from error
