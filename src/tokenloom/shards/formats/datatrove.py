"""datatrove's `.ds`, with its `.index`, `.metadata` and `.loss` beside it."""

from tokenloom import storage
from tokenloom.shards.base import INT64, OpenOptions, byte_mask, damaged
from tokenloom.shards.formats.bare import BareShard
from tokenloom.storage.random_access import StoredArray, StoredFile


class DatatroveShard(BareShard):
    format = "datatrove"

    def __init__(self, path: str, options: OpenOptions) -> None:
        file = StoredFile.open(path, options.access)
        counts, width, documents = [], None, None
        if storage.exists(path + ".metadata"):
            try:
                first, count = storage.read_text(path + ".metadata", 1 << 16, "Copy it again.").splitlines()[:2]
                counts.append(int(count))
                name, bar, last_field = first.rpartition("|")
                width = int(last_field) if bar else None
                self.tokenizer_name = storage.name((name or first).removesuffix("/tokenizer.json").rstrip("/"))
            except ValueError as error:
                raise damaged(path + ".metadata", str(error)) from error
        if storage.exists(path + ".index"):
            index = StoredFile.open(path + ".index", options.access)
            if index.size % 8:
                raise damaged(path + ".index", "its size is not a multiple of 8")
            documents = index.size // 8
            self._ends = StoredArray(index, 0, INT64, documents)
            counts.append(int.from_bytes(index.fetch(index.size - 8, 8), "little") if documents else 0)
        if counts:
            width = width or (file.size // counts[0] if counts[0] else 2)
            if width not in (2, 4) or any(count * width != file.size for count in counts):
                raise damaged(path, f"its {file.size:,} bytes are not the {counts[-1]:,} tokens recorded beside it")
        self.needs_dtype = not width
        self._lay_out(file, 0, f"<u{width}" if width else options.dtype)
        if documents is not None:
            self.num_documents = documents
        if storage.exists(path + ".loss"):
            self.mask_bytes = byte_mask(path + ".loss", self)
