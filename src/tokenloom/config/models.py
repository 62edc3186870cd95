"""The entries of a dataset config. The docstrings here become the JSON Schema's descriptions."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, TypeAdapter, model_validator

from tokenloom.config.base import Count, Model, Share, Weight, Whole
from tokenloom.config.text_settings import TextSettings

Dtype = Literal["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"]


class Named(Model):
    name: str | None = None


class Memmap(Named):
    """One shard, in any format."""

    type: Literal["memmap"]
    path: str
    num_documents: Count | None = None
    num_tokens: Count | None = None
    dtype: Dtype | None = Field(default=None, description="The token width, for files that do not record it.")
    loss_mask_path: str | None = Field(default=None, description="A file of one byte per token: 1 where loss is taken.")


class File(Named):
    """Another config file, or a prepared folder."""

    type: Literal["file"]
    path: str
    split: str | None = None


class Concatenated(Named):
    """The members' documents in order, as one source."""

    type: Literal["concatenated"]
    datasets: list["Config"] = Field(min_length=1)


class Slice(Named):
    """Of n documents, those from round(begin * n) to round(end * n)."""

    type: Literal["slice"]
    dataset: "Config"
    begin: Share = 0
    end: Share = 1


class Stage(Model):
    """New weights from a point of the run on."""

    from_tokens: Count
    weights: list[Weight]


class Blended(Named):
    """Samples drawn from the members by weight. Weights in proportion to tokens join the members into one source."""

    type: Literal["blended"]
    datasets: list["Config"] = Field(min_length=1)
    weights: list[Weight] | None = Field(default=None, description="In proportion to tokens if left out.")
    join: bool = True
    stages: list[Stage] = []
    legacy: bool = Field(default=False, description="Accepted for old files. It has no effect.")

    @model_validator(mode="after")
    def _weights_fit(self) -> Self:
        lists = {"weights": self.weights} | {f"stages[{n}].weights": each.weights for n, each in enumerate(self.stages)}
        for number, (key, weights) in enumerate(lists.items(), start=1):
            # Lists before the last stage may stop short: a source added with a stage had no weight before it.
            shortest = len(self.datasets) if number == len(lists) else 1
            if weights is not None and not shortest <= len(weights) <= len(self.datasets):
                raise ValueError(f"{key} has {len(weights)} entries for {len(self.datasets)} datasets; give one each")
            if weights is not None and not any(weights):
                raise ValueError(f"{key} are all 0; at least one must be above it")
        if self.stages and self.weights is None:
            raise ValueError('stages need "weights" for the time before the first')
        starts = [0, *(stage.from_tokens for stage in self.stages)]
        if starts != sorted(set(starts)):
            raise ValueError('from_tokens must be above 0 and rise from stage to stage; "weights" is the first stage')
        return self


class Sampling(Model):
    seed: Whole | None = None
    shuffle: Literal["epoch", "skip_first_epoch", "full", "disabled", "legacy"] | None = None
    gpu: bool | None = Field(default=None, description="Accepted for old files. It has no effect.")
    use_loss_masking_spans: bool | None = Field(default=None, description="Accepted for old files. Masks always apply.")


class Sampled(Named):
    """Overrides the seed or the shuffling of all that is inside."""

    type: Literal["sampled"]
    dataset: "Config"
    sampling: Sampling = Sampling()


class Random(Named):
    """Uniform random ids."""

    type: Literal["random"]
    vocab_size: Annotated[Count, Field(gt=0, le=1 << 31)] | None = None
    num_tokens: Annotated[Count, Field(gt=0, le=1 << 60)] = 10**9


class Text(TextSettings, Named):
    """Raw text or a hub dataset, tokenized into the cache when first loaded."""

    type: Literal["text"]
    source: str | list[str]


class ConcatenatedMemmap(Named):
    """Deprecated: the shards that a folder's index.txt lists, or else all that are in it."""

    type: Literal["concatenated_memmap"]
    path: str


class Legacy(Named):
    """Deprecated: shards that are each sliced by `split`, then blended."""

    type: Literal["legacy"]
    format: Literal["list", "file", "random"] = "list"
    path: list[str] | str = []
    split: list[Weight] = Field(default=[969, 30, 1], min_length=1, max_length=3)
    fim: dict[str, Any] = {}


Config = Annotated[
    Memmap | File | Concatenated | Slice | Blended | Sampled | Random | Text | ConcatenatedMemmap | Legacy,
    Field(discriminator="type"),
]


class WithMetadata(Model):
    config: Config
    metadata: dict[str, Any] | None = None


def json_schema() -> dict[str, Any]:
    schema = TypeAdapter(Config | WithMetadata).json_schema()
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "tokenloom dataset", **schema}
