"""Where a dataset's `spans` lie in the text that `show` prints, which has markers, and may be a part of a document."""

import numpy as np

from tokenloom.arrays import Array, Int64s, offsets_of
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError
from tokenloom.scanning.text_batches import TextBatch
from tokenloom.spans import SPANS, Spans
from tokenloom.tokenization.base import Tokenizer
from tokenloom.tokenization.text_map import TextMap
from tokenloom.tree.node import Node
from tokenloom.tree.table import DocumentTable


class Marks:
    """Maps `spans` into shown text. An edge is held as a token and the bytes to its end, which no context changes."""

    def __init__(self, node: Node, tokenizer: Tokenizer) -> None:
        self._stream, self._table, self._tokenizer = node.stream, DocumentTable(node), tokenizer
        self._places: dict[int, tuple[Int64s, Int64s]] = {}

    def in_text(self, document: int, first: int, ids: Array, context: int, length: int) -> dict[str, list[list[int]]]:
        """The spans in `ids`, which are a document's tokens from `first` on. Nothing if there are none.

        The first `context` ids are left out, and the others are the last `length` characters of what all decode to.
        """
        if SPANS not in self._table.names:
            return {}
        if document not in self._places:
            self._places[document] = self._places_in(document)
        tokens, bytes_after = self._places[document]
        tokens = tokens - first
        is_inside = (tokens[1] >= context) & (tokens[0] < len(ids))
        if not is_inside.any():
            return {}
        tokens, bytes_after = tokens[:, is_inside], bytes_after[:, is_inside]
        text = TextMap(self._tokenizer, Documents(ids, offsets_of([len(ids)])))
        places = text.token_starts.take(tokens + 1, mode="clip") - bytes_after * (tokens < len(ids))
        begins, ends = places.clip(min=0)
        found = text.bytes_to_characters(Spans(begins, ends, offsets_of([len(begins)])))
        characters = np.stack([found.begins, found.ends]) - (text.lengths[0] - length)
        own_tokens = (tokens + np.array([[0], [1]])).clip(context, len(ids)) - context
        return {SPANS: _merged(characters.clip(0, length)), "token_spans": _merged(own_tokens)}

    def _places_in(self, document: int) -> tuple[Int64s, Int64s]:
        """The token of each edge, and its bytes after the edge. Row 0 is for the spans' begins, and row 1 for ends."""
        number = np.array([document])
        try:
            spans = Spans.from_arrow(self._table.rows(number, [SPANS])[SPANS], str)
            spans = spans.where(spans.begins >= 0).merged()
        except TokenloomError:  # a column that `keep` stored may have the name, and hold anything
            spans = Spans.none(1)
        tokens, bytes_after = np.full((2, 2, len(spans.begins)), -1)
        for excerpt in TextBatch.read(self._stream, number).excerpts(self._tokenizer) if len(spans.begins) else ():
            text, edges = excerpt.text, np.stack([spans.begins, spans.ends - 1]) - excerpt.first_character
            own = range(int(text.lengths[0])) if excerpt.own is None else excerpt.own_characters()
            for side, characters in enumerate(edges):
                chosen = np.flatnonzero((characters >= own.start) & (characters < own.stop))
                held = text.characters_to_bytes(
                    Spans(characters[chosen], characters[chosen] + 1, offsets_of([len(chosen)]))
                )
                among = text.bytes_to_tokens(held)
                token, place = (among.ends - 1, held.ends) if side else (among.begins, held.begins)
                tokens[side, chosen] = token + excerpt.first_tokens[0]
                bytes_after[side, chosen] = text.token_starts[token + 1] - place
        return tokens, bytes_after


def _merged(edges: Int64s) -> list[list[int]]:
    return list(map(list, Spans(edges[0], edges[1], offsets_of([edges.shape[1]])).merged()[0]))
