"""Files on local disk or behind a URL, through one set of calls. Every failure becomes a TokenloomError."""

from tokenloom.storage.files import (
    NewFile,
    exists,
    file_id,
    is_folder,
    is_partial,
    list_folder,
    open_stream,
    read_bytes,
    read_ends,
    refuse_lfs_pointer,
    remove,
    scan_folder,
    size_of,
    stat,
    write_bytes,
)
from tokenloom.storage.paths import Entry, PathLike, Paths, absolute, cache_folder, is_url, join, name, parent, relative
from tokenloom.storage.stored_json import json_bytes, parse_json, read_json, write_json
from tokenloom.storage.text import read_text
from tokenloom.storage.waiting import overlapped, stop_waiting_when

__all__ = [
    "Entry",
    "NewFile",
    "PathLike",
    "Paths",
    "absolute",
    "cache_folder",
    "exists",
    "file_id",
    "is_folder",
    "is_partial",
    "is_url",
    "join",
    "json_bytes",
    "list_folder",
    "name",
    "open_stream",
    "overlapped",
    "parent",
    "parse_json",
    "read_bytes",
    "read_ends",
    "read_json",
    "read_text",
    "refuse_lfs_pointer",
    "relative",
    "remove",
    "scan_folder",
    "size_of",
    "stat",
    "stop_waiting_when",
    "write_bytes",
    "write_json",
]
