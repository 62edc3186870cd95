"""`tl.Dataset`: the public face of a node of the tree."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import numpy.typing as npt

from tokenloom.arrays import Array, Bools, Int64s
from tokenloom.sampling.sample_order import Order
from tokenloom.sampling.samples import Samples, checked_indices
from tokenloom.settings.datasets import SamplesSettings
from tokenloom.settings.declare import method_takes_arguments_of
from tokenloom.settings.tokens import TokenizerLike
from tokenloom.tree.node import Node
from tokenloom.tree.recorded_tokenizers import fitting_tokenizer
from tokenloom.tree.selected import selected_in_memory

if TYPE_CHECKING:  # training does not need Arrow
    import pyarrow as pa


class Dataset:
    """Tokenized documents, and the way to sample them. Made by `tl.load`.

    Attributes:
        name: what its config calls it, or else the name of its folder or file.
    """

    def __init__(self, node: Node) -> None:
        self.name = node.name
        self._node = node

    @property
    def num_documents(self) -> int:
        """How many documents it has. One that is listed twice counts twice."""
        return self._node.stream.num_documents

    @property
    def num_tokens(self) -> int:
        """The tokens of all its documents, markers included."""
        return self._node.stream.num_tokens

    def document(self, index: int) -> Int64s:
        """A document's token ids, markers included.

        Args:
            index: its number, from 0. A blend's documents follow the config's order.
        """
        return self._node.stream.tokens_of(self._checked(index))

    def loss_mask(self, index: int) -> Bools:
        """For each token of a document: True where loss is taken.

        Args:
            index: the document's number, from 0.
        """
        return self._node.stream.loss_mask_of(self._checked(index))

    def spans(self, index: int) -> dict[str, list[tuple[int, int]]]:
        """A document's stored `[begin, end)` token ranges: loss_masking_spans, chosen_spans, rejected_spans.

        Args:
            index: the document's number, from 0.
        """
        spans = self._node.stream.spans_of(self._checked(index))
        return {name: list(map(tuple, pairs.tolist())) for name, pairs in spans.items()}

    def decode(self, ids: Sequence[int] | Array) -> str:
        """Text, by the tokenizer that the data was prepared with.

        Args:
            ids: a row of token ids. Negative ones, such as masked targets, are left out.
        """
        array = np.asarray(ids, np.int64)
        return self._node.tokenizer.decode(array[array >= 0])

    def texts(self, indices: npt.ArrayLike, *, tokenizer: TokenizerLike | None = None) -> list[str]:
        """The text of each of these documents, without the markers round it. Much faster than `decode` on each.

        Args:
            indices: document numbers, in any order and as often as wanted.
            tokenizer: for shards that do not record theirs.
        """
        from tokenloom.corpus.texts import texts_of  # it loads Arrow

        numbers = checked_indices(indices, self.num_documents, "documents")
        decoder = self._node.tokenizer if tokenizer is None else fitting_tokenizer(tokenizer, self._node.shards)
        return [text for block in texts_of(self._node.stream, numbers, decoder) for text in block.to_pylist()]

    @property
    def token_bytes(self) -> Int64s:
        """For each id, the bytes of text that it stands for; 0 for special tokens. Bits per byte needs it."""
        return self._node.token_bytes

    def table(self, columns: Sequence[str] | None = None) -> "pa.Table":
        """A row per document: document, num_tokens, source_file, source_row, and the columns that `keep` stored.

        A selection's rows also have parent_document, and its evidence.

        Args:
            columns: the ones to read; all by default.
        """
        from tokenloom.tree.table import DocumentTable  # it loads Arrow

        return DocumentTable(self._node).rows(np.arange(self.num_documents), columns)

    def select(self, indices: npt.ArrayLike) -> "Dataset":
        """A selection in memory. It copies no tokens. Of a weighted blend, it keeps the weights and stages.

        Args:
            indices: document numbers, in any order and as often as wanted; or a boolean for each document.
        """
        array = np.asarray(indices)
        if array.dtype == np.bool_ and array.shape == (self.num_documents,):
            array = np.flatnonzero(array)
        return Dataset(selected_in_memory(self._node, checked_indices(array, self.num_documents, "documents")))

    @method_takes_arguments_of(SamplesSettings)
    def samples(self, settings: SamplesSettings) -> Samples:
        """Training samples of `seq_len + 1` tokens."""
        return Samples(Order(self._node.mix(), settings.seq_len, settings), settings.num_samples)

    def to_dataset(
        self,
        kind: Literal["sft", "dpo", "reward", "kto", "prompts"] | None = None,
        *,
        columns: Sequence[str] = (),
        max_length: int | Literal["default"] | None = "default",
        overlong: Literal["drop", "truncate"] | None = None,
        num_rows: int | None = None,
        seed: int = 0,
        tokenizer: TokenizerLike | None = None,
        drop_inexact: bool = False,
        allow: str | Sequence[str] | None = None,
    ) -> Any:
        """A plain `datasets.Dataset` with a row per document, as one of TRL's trainers reads it. Exclusions hold.

        Args:
            kind: the method. By default "dpo" for preference pairs, "prompts" for prompts, and otherwise "sft".
            columns: those of `table` to add, such as the answers for a reward function.
            max_length: that of the trainer's config; None for no limit. TRL's default is 1,024, and none for prompts.
            overlong: "drop" leaves longer rows out, and for "sft", "truncate" cuts them. Otherwise they are an error.
                A config entry's own holds for that entry. A row that is cut before its first target is left out.
            num_rows: draw so many documents, by a blend's weights and over as many epochs as that takes.
            seed: picks the documents for `num_rows`.
            tokenizer: the trainer's, where it tokenizes the rows again; by default the one that the data records.
            drop_inexact: leave out the rows of which the trainer would make other ids. Otherwise they are an error.
            allow: "bad-answers" lets "sft" have the answers whose label is false, and "scored-turns" lets "dpo"
                have answers with a user's or a tool's turn in them.
        """
        from tokenloom.datasets.trainer_rows import documents_as_dataset  # it loads `datasets`

        return documents_as_dataset(
            self._node,
            kind,
            columns=columns,
            max_length=max_length,
            overlong=overlong,
            num_rows=num_rows,
            seed=seed,
            tokenizer=tokenizer,
            drop_inexact=drop_inexact,
            allow=allow,
        )

    def __repr__(self) -> str:
        return f"<Dataset {self.name!r}: {self.num_documents:,} documents, {self.num_tokens:,} tokens>"

    def _checked(self, index: int) -> int:
        return int(checked_indices([index], self.num_documents, "documents")[0])


def node_of(dataset: Dataset) -> Node:
    """How the rest of the package looks inside a dataset."""
    return dataset._node
