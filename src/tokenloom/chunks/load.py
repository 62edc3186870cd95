"""`tl.load_chunks`, and `tl.ChunkConfig` for its arguments."""

import math
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, ValidationError, model_validator

from tokenloom import storage
from tokenloom.chunks.result import Chunks
from tokenloom.config import reading
from tokenloom.config.models import Count, TextSettings, Whole
from tokenloom.config.reading import explain
from tokenloom.datasets.dataset import Dataset, node_of
from tokenloom.errors import TokenloomError
from tokenloom.hazards import Allowed, Hazard
from tokenloom.inputs.portion import Portion, parse_split
from tokenloom.loading.load import load
from tokenloom.loading.recognize import is_tokenized
from tokenloom.preparation.cache import prepare_cached
from tokenloom.sampling.checks import holds_answers
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tree.exclusions import without_excluded
from tokenloom.tree.recorded_tokenizers import fitting_tokenizer, tokenizers_of

Positive = Annotated[Count, Field(gt=0)]

# The settings of `TextSettings` that still mean something once the text is tokenized.
_FOR_TOKENS_TOO = ("tokenizer", "split", "n_documents", "fraction", "portion", "portion_seed", "allow")


class _InvalidSettings(TokenloomError):
    """Keeps pydantic's findings, so that they can be told again as those of a file."""

    def __init__(self, faults: ValidationError) -> None:
        super().__init__(str(explain(faults, "load_chunks", ChunkConfig)))
        self.faults = faults

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenloomError, self.args


class ChunkConfig(TextSettings):  # type: ignore[misc]
    """The arguments of `load_chunks`, checked. Chunks have no loss mask: every token is a target.

    Args:
        settings: the attributes below.

    Attributes:
        source: a hub name, files, texts in memory, a prepared folder, a selection or a `Dataset`.
        n_ctx: tokens in a chunk.
        n_samples: how many chunks to draw, without replacement; all of them, in order, by default.
        seed: picks them. A smaller `n_samples` gives the first chunks of a larger.
        max_n_ctx: the model's limit; a larger `n_ctx` is an error.
        bos: True starts each document with BOS, and "row" each chunk.
        split: of a Hugging Face dataset or a prepared folder; or a slice of one, such as "train[:10%]".
    """

    source: Any
    n_ctx: Positive
    n_samples: Positive | None = None
    seed: Whole = 0
    max_n_ctx: Positive | None = None
    bos: bool | Literal["row"] | None = False  # type: ignore[assignment]

    def __init__(self, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise _InvalidSettings(error) from None

    @model_validator(mode="after")
    def _fits_the_model(self) -> Self:
        if self.max_n_ctx and self.n_ctx > self.max_n_ctx:
            raise ValueError(f"`n_ctx` {self.n_ctx:,} is beyond the model's limit of {self.max_n_ctx:,}; lower it")
        if self.bos == "row" and self.n_ctx < 2:
            raise ValueError('with `bos="row"`, `n_ctx` must be at least 2')
        return self

    @classmethod
    def from_yaml(cls, path: storage.PathLike) -> Self:
        """Read the settings from a file.

        Args:
            path: a YAML file. The paths in it are relative to it.
        """
        file = storage.absolute(path)
        settings = reading.parse(reading.read_text(file), file)
        if not isinstance(settings, dict):
            raise TokenloomError(f"{file}: expected a mapping with source, tokenizer and n_ctx.")
        settings = {str(key): value for key, value in settings.items()}
        for key in {"source", "tokenizer", "chat_template"} & set(settings):
            settings[key] = reading.beside(settings[key], storage.parent(file))
        try:
            return cls(**settings)
        except _InvalidSettings as error:
            raise explain(error.faults, file, ChunkConfig) from None


def load_chunks(source: Any, **settings: Any) -> Chunks:
    """Join documents with an EOS after each, cut them into chunks of `n_ctx` tokens, and draw `n_samples` by `seed`.

        load_chunks("org/dataset", tokenizer="openai-community/gpt2", n_ctx=256, n_documents=10_000, n_samples=5_000)

    Args:
        source: raw text, as a hub name, files, a `datasets` dataset or a list of texts. Its tokens are cached, so only
            the first call waits. Or a prepared folder, a selection or a `Dataset`. Or a `ChunkConfig`.
        settings: the fields of `ChunkConfig`, of which `n_ctx` is required. They override those of `source`.
    """
    config = ChunkConfig(**(dict(source) if isinstance(source, ChunkConfig) else {"source": source}) | settings)
    starts_rows = config.bos == "row"
    if starts_rows:
        config = config.model_copy(update={"bos": False})
    if config.input_format is None and is_tokenized(config.source, config.text_field):
        dataset = _part_of_tokenized(config)
        tokenizer = None if config.tokenizer is None else _matching_tokenizer(config.tokenizer, dataset)
    else:
        dataset, tokenizer = load(prepare_cached(config.source, config)), None
    if apart := next((each for each in node_of(dataset).shards if each.holds_pairs or each.holds_prompts), None):
        raise TokenloomError(
            f'"{dataset.name}" holds {apart.kind}, which chunks would cut. Use tl.load and to_dataset.'
        )
    if holds_answers(node_of(dataset).stream):
        cause = (
            f'"{dataset.name}" has loss masks and chunks have none, so prompts would be targets, and would be cut from '
            "their answers. To train on the answers, use tl.load(folder).samples(seq_len), after tl.prepare if the "
            "records are raw."
        )
        Allowed(config.allow).check([Hazard("ignored-masks", cause)])
    if any(edits.has_masks for edits in node_of(dataset).stream.edits):
        cause = (
            f'"{dataset.name}" has masked text and chunks have no mask, so that text would be a target. '
            "Use tl.load(folder).samples(seq_len), or select with `cut` in the place of `mask`."
        )
        Allowed(config.allow).check([Hazard("ignored-masks", cause)])
    row_bos = _row_bos(config.tokenizer, dataset) if starts_rows else None
    seq_len = config.n_ctx - 1 if starts_rows else config.n_ctx
    available, wanted = max(dataset.num_tokens - 1, 0) // seq_len, config.n_samples or 1
    if wanted > available:
        enough = math.ceil((wanted * seq_len + 1) * dataset.num_documents / max(dataset.num_tokens, 1))
        raise TokenloomError(
            f"{dataset.num_documents:,} documents ({dataset.num_tokens:,} tokens) make {available:,} chunks of "
            f"{config.n_ctx:,} tokens, too few for {wanted:,}. About {max(enough, 1):,} documents would be enough."
        )
    samples = dataset.samples(
        seq_len,
        packing="concat",
        seed=config.seed,
        shuffle=bool(config.n_samples),
        num_samples=config.n_samples,
        allow=config.allow,
    )
    return Chunks(dataset, samples, row_bos, tokenizer)


def _part_of_tokenized(config: ChunkConfig) -> Dataset:
    for name in TextSettings.model_fields:
        if name not in _FOR_TOKENS_TOO and getattr(config, name) != ChunkConfig.model_fields[name].default:
            raise TokenloomError(
                f"`{name}` says how text is read or tokenized, and the source is tokens. Leave it out."
            )
    split, part = parse_split(config.split)
    dataset = load(config.source, split=split)
    if part:
        documents = part.of(dataset.name, dataset.num_documents)
        dataset = dataset.select(np.arange(documents.start, documents.stop))
    if config.n_documents or config.fraction:
        wanted = Portion(config.n_documents, config.fraction, config.portion, config.portion_seed)
        dataset = dataset.select(wanted.documents(dataset.name, dataset.num_documents))
    return Dataset(without_excluded(node_of(dataset)))


def _matching_tokenizer(given: Any, dataset: Dataset) -> Tokenizer:
    return fitting_tokenizer(given, node_of(dataset).shards, "Leave `tokenizer` out, or name the raw text.")


def _row_bos(given: Any, dataset: Dataset) -> int:
    """As in TransformerLens, a tokenizer that has no BOS lends its EOS."""
    if given is None:  # the copy beside the shards does not say which token is the BOS, so ask the original
        names = [facts["name"] for _, facts in tokenizers_of(node_of(dataset).shards) if facts["name"][:1] != "<"]
        if not names:
            raise TokenloomError('`bos="row"` needs to know the BOS token. Pass `tokenizer`.')
        given = names[0]
    tokenizer = _matching_tokenizer(given, dataset)
    for marker in (tokenizer.marker("bos"), *tokenizer.frame[0], tokenizer.marker("eos")):
        if marker is not None:
            return marker
    raise TokenloomError(f'{tokenizer.name} has neither a BOS nor an EOS token. Leave out `bos="row"`.')
