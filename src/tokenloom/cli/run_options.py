"""Options that describe a training run, for the commands that say what is in its steps."""

from typing import Annotated

from tokenloom.cli.declare import Option
from tokenloom.errors import TokenloomError

State = Annotated[
    str | None, Option(help="A loader's state as JSON, which holds the run's seed and sizes.", metavar="FILE")
]
GlobalBatchSize = Annotated[
    str | None, Option(help="Rows per step over all ranks, or sizes by tokens, as in 0:64,10B:512.", metavar="N")
]
Seed = Annotated[int, Option(help="Of the run.", metavar="N")]
Shuffle = Annotated[bool, Option(help="As in the run.")]
ShuffleDocuments = Annotated[bool, Option(help='If the run has shuffle="documents".')]
Packing = Annotated[
    str | None, Option(help="By default best_fit for masked data, else concat.", metavar="concat|best_fit|in_order")
]
PadDocumentsTo = Annotated[int | None, Option(help="As in the run.", metavar="N")]
MaxSeqLen = Annotated[int | None, Option(help="As in the run.", metavar="N")]


def batch_size_of(text: str | int | None) -> int | dict[str, int] | None:
    """`--global-batch-size` as `Loader` takes it."""
    if not isinstance(text, str):
        return text
    try:
        if ":" not in text:
            return int(text)
        changes = [change.split(":") for change in text.split(",")]
        return {tokens: int(size) for tokens, size in changes}
    except ValueError:
        raise TokenloomError(f"--global-batch-size: cannot read {text!r}. Write it like 512 or 0:64,10B:512.") from None


def shuffle_of(shuffle: bool, shuffle_documents: bool) -> bool | str:
    """The two flags as `Dataset.samples` takes them."""
    if shuffle_documents and not shuffle:
        raise TokenloomError("--shuffle-documents and --no-shuffle contradict each other. Pass one of them.")
    return "documents" if shuffle_documents else shuffle
