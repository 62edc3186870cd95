"""The file formats that records are read from. A new one is a module with an `InputFormat`, and a line in the table."""

import os

# Each format's name, its class, and its suffixes.
INPUT_FORMATS = {
    "json": ("json_files:JsonFormat", (".json", ".jsonl", ".ndjson", ".jsonlines")),
    "parquet": ("parquet:ParquetFormat", (".parquet", ".pq")),
    "arrow": ("arrow:ArrowFormat", (".arrow", ".feather", ".ipc")),
    "csv": ("delimited:CsvFormat", (".csv",)),
    "tsv": ("delimited:TsvFormat", (".tsv", ".tab")),
    "text": ("plain_text:PlainTextFormat", (".txt", ".text", ".md", ".rst")),
}
COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")

_BY_SUFFIX = {suffix: name for name, (_, suffixes) in INPUT_FORMATS.items() for suffix in suffixes}


def format_of(path: str) -> str | None:
    """The format that a file's suffix stands for, behind any suffix of compression."""
    return _BY_SUFFIX.get(os.path.splitext(without_compression(path))[1].lower())


def without_compression(path: str) -> str:
    stem, suffix = os.path.splitext(path)
    return stem if suffix.lower() in COMPRESSION_SUFFIXES else path
