"""The file formats that tokens are stored in. A new one is a module with a `Shard`, and a line in the table."""

from typing import NamedTuple


class ShardFormat(NamedTuple):
    reader: str  # its `Shard` class
    suffixes: tuple[str, ...]  # of the file that a user may name
    writer: str | None = None  # its `ShardLayout` class, if tokenloom writes it


# Where several share a suffix, the first whose reader recognises the file has it.
SHARD_FORMATS = {
    "megatron": ShardFormat("megatron:MegatronShard", (".idx",), "megatron:MegatronLayout"),
    "fast-llm": ShardFormat("fast_llm:FastLlmShard", (".fast_llm_dataset",), "fast_llm:FastLlmLayout"),
    "datatrove": ShardFormat("datatrove:DatatroveShard", (".ds",)),
    "raw": ShardFormat("raw:RawShard", (".npy", ".bin")),
    "llm.c": ShardFormat("llmc:LlmcShard", (".bin",)),
}
WRITTEN_FORMATS = {name: each.writer for name, each in SHARD_FORMATS.items() if each.writer}
