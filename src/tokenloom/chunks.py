"""Seeded samples of a text dataset for research: `prepare` into the cache, then the ordinary sampler."""

import math
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, ValidationError, model_validator

from tokenloom import storage
from tokenloom.arrays import Int64s
from tokenloom.config import syntax
from tokenloom.config.base import Count, Whole
from tokenloom.config.text_settings import TextSettings
from tokenloom.config.validation import explain
from tokenloom.datasets.dataset import Dataset
from tokenloom.datasets.load import load
from tokenloom.errors import TokenloomError, import_extra
from tokenloom.preparation.cache import prepare_cached
from tokenloom.sampling.provenance import Piece
from tokenloom.sampling.samples import Samples, order_of

Positive = Annotated[Count, Field(gt=0)]


class _InvalidSettings(TokenloomError):
    """Keeps pydantic's findings, so that they can be told again as those of a file."""

    def __init__(self, faults: ValidationError) -> None:
        super().__init__(str(explain(faults, "load_chunks", ChunkConfig)))
        self.faults = faults

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenloomError, self.args


class ChunkConfig(TextSettings):
    """The arguments of `load_chunks`, checked. `docs/research-samples.md` describes each."""

    source: Any
    n_ctx: Positive
    n_samples: Positive | None = None
    seed: Whole = 0
    max_n_ctx: Positive | None = None
    bos: bool | None = False

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise _InvalidSettings(error) from None

    @model_validator(mode="after")
    def _fits_the_model(self) -> Self:
        if self.max_n_ctx and self.n_ctx > self.max_n_ctx:
            raise ValueError(f"n_ctx {self.n_ctx:,} is beyond the model's limit of {self.max_n_ctx:,}; lower it")
        return self

    @classmethod
    def from_yaml(cls, path: storage.PathLike) -> Self:
        """Paths in the file are relative to it."""
        file = storage.absolute(path)
        settings = syntax.parse(syntax.read_text(file), file)
        if not isinstance(settings, dict):
            raise TokenloomError(f"{file}: expected a mapping with source, tokenizer and n_ctx.")
        settings = {str(key): value for key, value in settings.items()}
        for key in {"source", "tokenizer"} & set(settings):
            settings[key] = syntax.beside(settings[key], storage.parent(file))
        try:
            return cls(**settings)
        except _InvalidSettings as error:
            raise explain(error.faults, file, ChunkConfig) from None


class Chunks:
    """`input_ids` and `targets` are int64 arrays of shape (samples, n_ctx). Made by `load_chunks`."""

    def __init__(self, dataset: Dataset, samples: Samples) -> None:
        self._dataset, self._samples = dataset, samples
        tokens = order_of(samples).rows(np.arange(len(samples))).tokens
        self.input_ids: Int64s = tokens[:, :-1].astype(np.int64)
        self.targets: Int64s = tokens[:, 1:].astype(np.int64)

    def __len__(self) -> int:
        return len(self.input_ids)

    def __getitem__(self, index: Any) -> tuple[Int64s, Int64s]:
        return self.input_ids[index], self.targets[index]

    def decode(self, index: int) -> str:
        return self._dataset.decode(self.input_ids[index])

    def locate(self, index: int) -> list[Piece]:
        """The documents that a chunk holds, with their source files and rows."""
        return self._samples.locate(index)

    def to_dataset(self) -> Any:
        """A `datasets.Dataset` with the columns `input_ids` and `targets`."""
        columns = {"input_ids": self.input_ids, "targets": self.targets}
        return import_extra("datasets", "datasets").Dataset.from_dict(columns)

    def __repr__(self) -> str:
        return f"<Chunks: {len(self):,} of {self._samples.seq_len:,} tokens>"


def load_chunks(source: Any, **settings: Any) -> Chunks:
    """Join documents with an EOS after each, cut them into chunks of `n_ctx` tokens, and draw `n_samples` by `seed`.

        load_chunks("org/dataset", tokenizer="openai-community/gpt2", n_ctx=256, n_documents=10_000, n_samples=5_000)

    `source` is a hub name, files, a `datasets` dataset or a list of texts; or a `ChunkConfig`, whose fields the
    settings then override. The tokens are cached, so only the first call for a source waits.
    """
    config = ChunkConfig(**(dict(source) if isinstance(source, ChunkConfig) else {"source": source}) | settings)
    dataset = load(prepare_cached(config.source, config))
    available, wanted = (dataset.num_tokens - 1) // config.n_ctx, config.n_samples or 1
    if wanted > available:
        enough = math.ceil((wanted * config.n_ctx + 1) * dataset.num_documents / dataset.num_tokens)
        raise TokenloomError(
            f"{dataset.num_documents:,} documents ({dataset.num_tokens:,} tokens) make {available:,} chunks of "
            f"{config.n_ctx:,} tokens, too few for {wanted:,}. About {enough:,} documents would be enough."
        )
    shuffle = config.n_samples is not None
    return Chunks(
        dataset, dataset.samples(config.n_ctx, seed=config.seed, shuffle=shuffle, num_samples=config.n_samples)
    )
