"""`tl.Chunks`, and where one of their tokens stands in the text of its document."""

import dataclasses
from dataclasses import dataclass
from typing import Any, overload

import numpy as np

from tokenloom.arrays import Int64s
from tokenloom.datasets.dataset import Dataset, node_of
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, check_integer, import_extra
from tokenloom.sampling.provenance import Piece
from tokenloom.sampling.samples import OutOfRange, Samples, checked_indices, order_of
from tokenloom.spans import Spans
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.text_map import TextMap


@dataclass(frozen=True)
class TokenPlace:
    """What `Chunks.locate` says of one token. The BOS of `bos="row"` is in no document, so it has only the first two.

    Attributes:
        id: the token.
        text: the characters that it covers; for a marker such as EOS, its name.
        document: its document's number in `chunks.dataset`.
        token: its place among that document's tokens.
        characters: `[begin, end)` in the document's text; empty for a marker.
        before, after: the text on either side.
        source, row: the input file, and the line or row in it, from 1.
    """

    id: int
    text: str
    document: int | None = None
    token: int | None = None
    characters: tuple[int, int] | None = None
    before: str = ""
    after: str = ""
    source: str | None = None
    row: int | None = None

    @property
    def context(self) -> str:
        """The token with the text round it."""
        return self.before + self.text + self.after


class Chunks:
    """What `load_chunks` returns. Item i is the pair `input_ids[i], targets[i]`.

    Attributes:
        input_ids: an int64 array of shape (samples, n_ctx).
        targets: the same, shifted by one token.
        dataset: the documents that they were cut from.
    """

    def __init__(
        self, dataset: Dataset, samples: Samples, row_bos: int | None = None, tokenizer: Tokenizer | None = None
    ) -> None:
        self.dataset, self._samples, self._given_tokenizer = dataset, samples, tokenizer
        self._lead = 0 if row_bos is None else 1  # ids of a chunk that stand before its sample
        tokens = order_of(samples).rows(np.arange(len(samples))).tokens
        if row_bos is not None:
            tokens = np.insert(tokens.astype(np.int64), 0, row_bos, axis=1)
        self.input_ids: Int64s = tokens[:, :-1].astype(np.int64)
        self.targets: Int64s = tokens[:, 1:].astype(np.int64)

    def __len__(self) -> int:
        return len(self.input_ids)

    def __getitem__(self, index: Any) -> tuple[Int64s, Int64s]:
        return self.input_ids[index], self.targets[index]

    @property
    def _tokenizer(self) -> Tokenizer:
        return self._given_tokenizer or node_of(self.dataset).tokenizer

    def decode(self, index: Any) -> str:
        """The text of a chunk, or of any ids.

        Args:
            index: a chunk's number; or ids, as a list, an array or a tensor.
        """
        given = self.input_ids[index] if isinstance(index, slice) else np.asarray(_listed(index))
        if given.size and given.dtype.kind not in "iu":
            raise TokenloomError(f"decode takes a chunk's number, or a list of ids; got {index!r:.60}.")
        if not given.ndim:
            if not -len(self) <= given < len(self):
                raise OutOfRange(f"There is no chunk {given}, of {len(self):,}. If that is an id, pass [{given}].")
            given = self.input_ids[given]
        ids = given[given >= 0].astype(np.int64)  # negative ones are masked targets
        if ids.size and ids.max() >= self._tokenizer.vocab_size:
            raise OutOfRange(f"{ids.max()} is not an id of {self._tokenizer.name}. Pass ids that it made.")
        return self._tokenizer.decode(ids)

    @overload
    def locate(self, index: int) -> list[Piece]: ...

    @overload
    def locate(self, index: int, position: int, *, context: int = 80) -> TokenPlace: ...

    def locate(self, index: int, position: int | None = None, *, context: int = 80) -> list[Piece] | TokenPlace:
        """The documents that a chunk holds, with their source files and rows; or where one of its tokens came from.

        Args:
            index: the chunk's number.
            position: a place in `input_ids[index]`. The result is then that token's document, characters and context.
            context: how many characters to give on either side of the token.
        """
        index = int(checked_indices([_listed(index)], len(self), "chunks")[0])
        pieces = [
            dataclasses.replace(each, position=each.position + self._lead) for each in self._samples.locate(index)
        ]
        if position is None:
            return pieces
        position = int(checked_indices([_listed(position)], self.input_ids.shape[1], "positions in a chunk")[0])
        context = check_integer("context", context, 0)
        if position < self._lead:
            return TokenPlace(int(self.input_ids[index, 0]), self.decode(self.input_ids[index, :1]))
        piece = next(each for each in reversed(pieces) if each.position <= position)
        return self._place_in(piece, piece.begin + position - piece.position, context)

    def _place_in(self, piece: Piece, token: int, context: int) -> TokenPlace:
        ids = self.dataset.document(piece.index)
        description = node_of(self.dataset).stream.find(piece.index)[0].description
        markers = description.markers if description else {}
        first, end = len(markers.get("bos", ())), len(ids) - len(markers.get("eos", ()))
        text = self.decode(ids[first:end])
        if first <= token < end:
            mapped = TextMap(self._tokenizer, Documents.from_lists([ids[first:end]]))
            one_token = Spans.within(mapped.documents.offsets, np.array([token - first]), 1)
            ((begin, stop),) = mapped.tokens_to_characters(one_token)[0]
            own = text[begin:stop]
        else:
            begin = stop = 0 if token < first else len(text)
            own = self.decode(ids[token : token + 1])
        before, after = text[max(begin - context, 0) : begin], text[stop : stop + context]
        return TokenPlace(
            int(ids[token]), own, piece.index, token, (begin, stop), before, after, piece.source, piece.row
        )

    def to_dataset(self) -> Any:
        """A `datasets.Dataset` with the columns `input_ids` and `targets`."""
        columns = {"input_ids": self.input_ids, "targets": self.targets}
        return import_extra("datasets", "datasets").Dataset.from_dict(columns)

    def __repr__(self) -> str:
        return f"<Chunks: {len(self):,} of {self.input_ids.shape[1]:,} tokens>"


def _listed(value: Any) -> Any:
    """A tensor, on any device, as plain numbers."""
    return value.tolist() if hasattr(value, "tolist") else value
