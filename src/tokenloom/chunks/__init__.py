"""Seeded samples of a text dataset for research: `prepare` into the cache, then the ordinary sampler."""

from tokenloom.chunks.load import ChunkConfig, load_chunks
from tokenloom.chunks.result import Chunks

__all__ = ["ChunkConfig", "Chunks", "load_chunks"]
