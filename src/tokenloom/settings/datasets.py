"""Settings that say how tokens are opened, cached and sampled, and what a training run is like."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any, Protocol

from tokenloom.errors import TokenloomError
from tokenloom.settings.declare import Switch, about, declared, setting
from tokenloom.storage import PathLike


class LoadedDataset(Protocol):
    """A `tl.Dataset`, which cannot be imported without NumPy."""

    @property
    def token_bytes(self) -> Any: ...


Loadable = PathLike | Mapping[str, Any] | Sequence[Any] | LoadedDataset
StateLike = PathLike | Mapping[str, Any]
BatchSize = int | Mapping[Any, int]  # one size, or sizes by the tokens consumed: {0: 64, "10B": 512}
TokenCount = int | float | str

DATASET = about(
    "A prepared folder, a stored selection, a config file or a shard.",
    "PATH",
    in_python="Or a `Dataset`, Megatron's `weight prefix ...` list, or a config as a dict, in which `Dataset` objects "
    "may stand for entries.",
)
DECODER = about("The tokenizer of shards that do not record theirs.", "NAME")
SHUFFLE_DOCUMENTS = Switch("shuffle_documents", "documents", "Also join the documents in a fresh order in each epoch.")


def _batch_size(typed: str) -> BatchSize:
    try:
        if ":" not in typed:
            return int(typed)
        return {tokens: int(size) for tokens, size in (change.split(":") for change in typed.split(","))}
    except ValueError:
        raise TokenloomError(
            f"`global_batch_size`: cannot read {typed!r}. Write it like 512 or 0:64,10B:512."
        ) from None


@declared
class OpenSettings:
    """How the tokens are opened."""

    split: str | None = setting(
        None, 'Which split of a folder or a selection. A search also takes "all".  [default: train]', "NAME"
    )
    dtype: str | None = setting(None, "The token width of files that do not record it, such as uint16.", "TYPE")

    @property
    def opening(self) -> dict[str, Any]:
        """As `load` takes them."""
        return {name: getattr(self, name) for name in OpenSettings.__dataclass_fields__}


@declared
class LoadSettings(OpenSettings):
    """Of `tl.load`."""

    path: Loadable = field(kw_only=False, metadata=DATASET)
    mmap: bool = setting(True, "False reads with plain calls, which suits network file systems.")
    cache_dir: PathLike | None = setting(None, "Keep what is read from object storage in this local folder.")
    cache_size: int | str = setting("10GB", "The most that `cache_dir` holds.")


@declared
class Sampling:
    """How documents become samples."""

    seed: int = setting(0, "Picks the order of the samples.", "N")
    shuffle: bool | str = setting(
        True,
        "Shuffle the rows of each epoch.",
        in_python='"documents" also joins the documents in a fresh order; packed ones trade places with those of their '
        'length. "equal_lengths" allows that where few can.',
        switches=[SHUFFLE_DOCUMENTS],
    )
    packing: str | None = setting(
        None,
        '"concat" cuts the joined documents into windows; "best_fit" packs whole documents and pads; "in_order" does '
        "so without reordering them.  [default: best_fit for a source with loss masks or pairs, else concat]",
        choices=("concat", "best_fit", "in_order"),
    )
    overlong: str | None = setting(
        None,
        "What becomes of a packed document longer than a row.  [default: split, but an error if it has a loss mask]",
        choices=("split", "truncate", "drop"),
    )
    max_seq_len: int | None = setting(
        None, "A multiple of `seq_len`. A run can go on at any length that divides it.", "N"
    )
    pad_documents_to: int | None = setting(
        None, "Pad each packed document to a multiple of this, as context parallelism needs.", "N"
    )
    keep_untrained: bool = setting(False, "Keep a document that truncating leaves with no target, and do not drop it.")
    pack_in_groups: bool = setting(
        True, "Let best_fit pack a source of over 2^24 documents a group at a time. Version 0.2 packed it at once."
    )
    allow: str | Sequence[str] | None = setting(
        None, 'Go on despite a hazard: "bad-answers" trains on answers whose label is false.', "NAME", repeatable=True
    )


@declared
class SamplesSettings(Sampling):
    """Of `Dataset.samples`."""

    seq_len: int = field(kw_only=False, metadata=about("The input tokens of a sample."))
    num_samples: int | None = setting(None, "How many, over as many epochs as that takes.  [default: one pass]")


@declared
class TrainingSettings(Sampling):
    """The training run. A state describes it, or else its sizes and its sampling do."""

    state: StateLike | None = setting(
        None,
        "A loader's state in a JSON file. It holds the run's sizes and sampling.",
        "FILE",
        in_python="Or what `Loader.state_dict` returned.",
    )
    seq_len: int | None = setting(None, "The input tokens of a sample, if there is no `state`.", "N")
    global_batch_size: BatchSize | None = setting(
        None,
        "Rows per step over all ranks, or sizes by tokens, as in 0:64,10B:512. Beside a `state`, that of the steps to "
        "come.  [default: 1]",
        "N",
        in_python='Sizes by tokens are a dict: `{0: 64, "10B": 512}`.',
        parse=_batch_size,
    )


@declared
class CacheSettings:
    """Of `cache`."""

    clear: bool = setting(False, "Delete the entries, except for those being written, and what is kept of tokenizers.")
