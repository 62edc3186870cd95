"""What a document is reduced to, so that its copies can be found by sorting: a hash of its tokens, and some bands."""

from dataclasses import dataclass

import numpy as np

from tokenloom.arrays import Array
from tokenloom.deduplication.minhash import NO_BAND, bands_of, shingles_of
from tokenloom.deduplication.turns import Compared, Turns, hashes_of
from tokenloom.documents import Documents

VERSION = 3  # of the rows, and of what makes a copy. Rows and results of another version are never used
_TOKENS_PER_WORD = 16  # a document with more is mostly symbols
_ROUGH_LOSS = 1.25


@dataclass(frozen=True)
class Signer:
    """Gives a row for each document: its number in the batch, the two halves of its hash, and its bands.

    A document gets none if it lacks the part that is compared.
    """

    compared: Compared
    id_type: str  # shards may store the same ids in different widths, so all are hashed in this one
    threshold: float | None  # None for no bands
    is_masked: bool  # whether any of the data is

    def __call__(self, documents: Documents) -> Array:
        turns = self.compared.tokens(documents)
        bands = np.zeros((len(documents), 0)) if self.threshold is None else self._bands(turns, self.threshold)
        tokens = turns.joined()
        hashes = hashes_of(Documents(tokens.tokens.astype(self.id_type, copy=False), tokens.offsets))
        rows = np.empty(len(documents), [("document", "<i8"), ("hash", "<u8", (2,)), ("bands", "<u8", bands.shape[1:])])
        rows["document"], rows["hash"], rows["bands"] = np.arange(len(documents)), hashes, bands
        return rows if self.compared.on == "all" else rows[tokens.lengths > 0]

    def _bands(self, tokens: Turns, threshold: float) -> Array:
        """Those of the MinHash, and one of all the words, by which documents meet that have little of their own."""
        if self.is_masked:
            words = self.compared.words(tokens)
            owners, of_all = words.owners, _band_of_all(words.joined())
            shingles = (each._replace(documents=owners[each.documents]) for each in self.compared.shingles(words))
            return np.column_stack([bands_of(shingles, len(of_all), threshold), of_all])
        rough = self.compared.words_of.roughly(tokens.content)
        of_all, symbols = _band_of_all(rough), np.flatnonzero(tokens.content.lengths > _TOKENS_PER_WORD * rough.lengths)
        if len(symbols):
            of_all[symbols] = _band_of_all(self.compared.words_of(tokens.content.take(symbols)))
        # Symbols are no rough words, so an edit changes a larger share of a document's rough shingles.
        return np.column_stack([bands_of(shingles_of(rough), len(rough), threshold**_ROUGH_LOSS), of_all])


def _band_of_all(words: Documents) -> Array:
    return np.where(words.lengths > 0, hashes_of(words)[:, 0], np.uint64(NO_BAND))
