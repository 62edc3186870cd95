"""The data layer for language models.

    import tokenloom as tl

    tl.prepare(["web/*.jsonl.zst"], "data/web", tokenizer="openai-community/gpt2")
    samples = tl.load("data/web").samples(seq_len=2048, seed=0)
    for batch in tl.Loader(samples, global_batch_size=512):
        batch.input_ids, batch.targets

The names in `__all__` and the modules of `tokenloom.integrations` are public. All else may change.
"""

import importlib
from typing import TYPE_CHECKING

from tokenloom._version import __version__
from tokenloom.errors import TokenloomError, TokenloomWarning

if TYPE_CHECKING:
    from tokenloom.blending.discover import discover
    from tokenloom.blending.plan import plan
    from tokenloom.characters.text_dataset import TextDataset
    from tokenloom.characters.vocab import vocab
    from tokenloom.chunks import ChunkConfig, Chunks, load_chunks
    from tokenloom.conversion.convert import convert
    from tokenloom.conversion.prepare import prepare
    from tokenloom.datasets.dataset import Dataset
    from tokenloom.deduplication.duplicates import duplicates
    from tokenloom.finding.find import find
    from tokenloom.inspection.info import info
    from tokenloom.inspection.report import report
    from tokenloom.inspection.show import show
    from tokenloom.inspection.verify import verify
    from tokenloom.leakage.leaks import leaks
    from tokenloom.loading.load import load
    from tokenloom.preparation.cache import cache
    from tokenloom.preparation.summary import Summary
    from tokenloom.prompting.prompts import Prompts, prompts
    from tokenloom.rebuilding.rebuild import rebuild
    from tokenloom.sampling.provenance import Piece
    from tokenloom.sampling.samples import Samples
    from tokenloom.scanning.findings import Findings
    from tokenloom.scoring.score import score
    from tokenloom.selecting.select import select
    from tokenloom.tokenization.vocabulary.vocabulary import Vocabulary
    from tokenloom.training.batch import Batch
    from tokenloom.training.loader import Loader

# Loaded on first use, so that `import tokenloom` costs nothing.
_HOMES = {
    "Batch": "training.batch",
    "ChunkConfig": "chunks",
    "Chunks": "chunks",
    "Dataset": "datasets.dataset",
    "Findings": "scanning.findings",
    "Loader": "training.loader",
    "Piece": "sampling.provenance",
    "Prompts": "prompting.prompts",
    "Samples": "sampling.samples",
    "Summary": "preparation.summary",
    "TextDataset": "characters.text_dataset",
    "Vocabulary": "tokenization.vocabulary.vocabulary",
    "cache": "preparation.cache",
    "convert": "conversion.convert",
    "discover": "blending.discover",
    "duplicates": "deduplication.duplicates",
    "find": "finding.find",
    "info": "inspection.info",
    "leaks": "leakage.leaks",
    "load": "loading.load",
    "load_chunks": "chunks",
    "plan": "blending.plan",
    "prepare": "conversion.prepare",
    "prompts": "prompting.prompts",
    "rebuild": "rebuilding.rebuild",
    "report": "inspection.report",
    "score": "scoring.score",
    "select": "selecting.select",
    "show": "inspection.show",
    "verify": "inspection.verify",
    "vocab": "characters.vocab",
}

__all__ = [
    "Batch",
    "ChunkConfig",
    "Chunks",
    "Dataset",
    "Findings",
    "Loader",
    "Piece",
    "Prompts",
    "Samples",
    "Summary",
    "TextDataset",
    "TokenloomError",
    "TokenloomWarning",
    "Vocabulary",
    "__version__",
    "cache",
    "convert",
    "discover",
    "duplicates",
    "find",
    "info",
    "leaks",
    "load",
    "load_chunks",
    "plan",
    "prepare",
    "prompts",
    "rebuild",
    "report",
    "score",
    "select",
    "show",
    "verify",
    "vocab",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenloom' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"tokenloom.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
