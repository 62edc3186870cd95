"""What `duplicates` compares of a document: the words of its turns, less what many documents share.

That is reduced to a signature, so that copies can be found by sorting: a hash of the tokens, and some bands.

A turn is a stretch of tokens with one role. In a prompt, a special token begins a new one, which is how chat templates
part their messages. A document without a mask is one trained turn.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import xxhash

from tokenloom.arrays import Array, Bools, Int64s, distinct, firsts_in, is_among, offsets_of
from tokenloom.corpus.stream import Stream
from tokenloom.deduplication.minhash import NO_BAND, NO_SHINGLE, Shingles, bands_of, gathered, shingles_of
from tokenloom.deduplication.word_hashes import IdsAsWords, WordHasher
from tokenloom.documents import Documents
from tokenloom.scanning.stored_tokens import batches_of
from tokenloom.shards.base import CHOSEN, REJECTED, Shard

TRAINED, PROMPT, REJECTED_ANSWER, _REPEATED_PROMPT = range(4)
ROLES_ON = {"all": (TRAINED, PROMPT, REJECTED_ANSWER), "prompt": (PROMPT,), "trained": (TRAINED, REJECTED_ANSWER)}
MANY = 8  # text is left out if documents with so many different prompts share it
_FEWEST = 3  # or if there are fewer than that, but at least so many, and all share it

_COUNTED_TOKENS = 1 << 22  # shared text is looked for in so many at a time
_SAMPLED_FROM = 1 << 20  # documents

VERSION = 5  # of the rows, and of what makes a copy. Rows and results of another version are never used
_TOKENS_PER_WORD = 16  # a document with more is mostly symbols
_ROUGH_LOSS = 1.25


def has_prompts(shard: Shard) -> bool:
    """Whether it tells the prompt of a document from its answer, by a loss mask or by the spans of a pair."""
    return shard.has_loss_mask or shard.has_rejected_answers


class Turns(NamedTuple):
    """The turns of several documents."""

    content: Documents  # each turn's tokens, or its words
    roles: Array
    bounds: Int64s  # document k is turns `[bounds[k], bounds[k + 1])`
    has_prompt: Bools  # for each document, whether or not its prompt is among these turns

    @property
    def owners(self) -> Int64s:
        """Each turn's document."""
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))

    def only(self, is_kept: Bools) -> "Turns":
        kept = np.flatnonzero(is_kept)
        return Turns(self.content.take(kept), self.roles[kept], kept.searchsorted(self.bounds), self.has_prompt)

    def with_roles(self, *roles: int) -> "Turns":
        return self.only(np.isin(self.roles, roles))

    def joined(self) -> Documents:
        """Each document's turns as one, with their roles mixed in. Ids and hashes of trained turns stay as they are."""
        values = self.content.tokens
        if self.roles.any():
            values = values.astype(np.uint32) ^ np.repeat(self.roles.astype(np.uint32) << 30, self.content.lengths)
        return Documents(values, self.content.offsets[self.bounds])


def hashes_of(documents: Documents) -> Array:
    """128 bits for each, in two columns."""
    tokens = np.ascontiguousarray(documents.tokens)
    data, bounds = tokens.view(np.uint8).data, (documents.offsets * tokens.itemsize).tolist()
    digests = map(xxhash.xxh3_128_digest, map(data.__getitem__, map(slice, bounds, bounds[1:])))
    return np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2)


@dataclass(frozen=True)
class Compared:
    """How documents become what is compared."""

    on: str
    is_masked: bool  # whether any shard of the data `has_prompts`
    words_of: WordHasher | IdsAsWords
    special_ids: Int64s
    shared: Array  # the shingles that are left out, ascending

    def tokens(self, documents: Documents) -> Turns:
        return self._turns(documents).with_roles(*ROLES_ON[self.on])

    def words(self, tokens: Turns) -> Turns:
        """Turns without a word are dropped."""
        words = self.words_of(tokens.content)
        return tokens._replace(content=words).only(words.lengths > 0)

    def shingles(self, words: Turns) -> Iterator[Shingles]:
        """The shingles of each turn. Shared ones are left out only of documents with a prompt, never of plain text."""
        loses = words.has_prompt[words.owners]
        for each in shingles_of(Documents(words.joined().tokens, words.content.offsets)):
            if len(self.shared) and loses[each.documents].any():
                each.hashes[is_among(each.hashes, self.shared) & loses[each.documents].repeat(each.counts)] = NO_SHINGLE
            yield each

    def without_common(self, stream: Stream) -> Self:
        """Also leaves out what many documents have in common, as an even sample of those with prompts shows it."""
        if not self.is_masked:
            return self
        is_masked = np.array([has_prompts(shard) for shard in stream.shards])
        documents = np.arange(0, stream.num_documents, stream.num_documents // _SAMPLED_FROM + 1)
        documents = documents[is_masked[stream.locate(documents)[0]]]
        return self.without_shared(stream, documents[:: stream.lengths_of(documents).sum() // _COUNTED_TOKENS + 1])

    def without_shared(self, stream: Stream, documents: Int64s) -> Self:
        """Also leaves out what many of these documents have in common, where they are listed near one another."""
        found = [self.shared]
        for batch in batches_of(stream.lengths_of(documents), _COUNTED_TOKENS):
            tokens = self._turns(stream.whole(documents[batch])).with_roles(*ROLES_ON["all"])
            found.append(_shared_by(self.words(tokens.only(tokens.has_prompt[tokens.owners]))))
        return replace(self, shared=distinct(np.concatenate(found)))

    def _turns(self, documents: Documents) -> Turns:
        if documents.loss_mask is None and REJECTED not in documents.spans:
            roles = np.full(len(documents), TRAINED, np.uint8)
            return Turns(documents, roles, np.arange(len(roles) + 1), roles == PROMPT)
        roles, offsets = _roles_of(documents), documents.offsets
        is_special = np.isin(documents.tokens, self.special_ids) & (roles == PROMPT)
        is_first = np.append(firsts_in(roles), True)
        is_first[1:-1] |= is_special[1:] & ~is_special[:-1]
        is_first[offsets] = True
        firsts = np.flatnonzero(is_first)
        roles, bounds = roles[firsts[:-1]], firsts.searchsorted(offsets)
        has_prompt = np.diff(offsets_of(roles == PROMPT)[bounds]) > 0
        return Turns(Documents(documents.tokens, firsts), roles, bounds, has_prompt)


def _roles_of(documents: Documents) -> Array:
    """The role of each token. A pair holds its prompt once more between its two answers."""
    roles = np.where(documents.trained, np.uint8(TRAINED), np.uint8(PROMPT))
    pairs = zip(
        documents.offsets.tolist(), *(documents.spans.get(name, []) for name in (CHOSEN, REJECTED)), strict=False
    )
    for first, chosen, rejected in pairs:
        if len(chosen) and len(rejected):
            (begin, end), (rejected_begin, rejected_end) = first + chosen[0], first + rejected[0]
            roles[first:begin], roles[begin:end] = PROMPT, TRAINED
            roles[end:rejected_begin] = _REPEATED_PROMPT
            roles[rejected_begin:rejected_end] = REJECTED_ANSWER
    return roles


def _shared_by(words: Turns) -> Array:
    """The shingles that many documents have. Copies must not make their own text common.

    So of documents with the same prompt only the first counts, and an answer counts only the first time too.
    """
    is_new_prompt = _is_first(words.with_roles(PROMPT).joined())
    is_new_answer = is_new_prompt & _is_first(words.with_roles(*ROLES_ON["trained"]).joined())
    many = int(np.clip(np.count_nonzero(is_new_prompt & words.has_prompt), _FEWEST, MANY))
    words = words.only(np.where(words.roles == PROMPT, is_new_prompt[words.owners], is_new_answer[words.owners]))
    hashes = gathered(shingles_of(Documents(words.joined().tokens, words.content.offsets)), len(words.content.tokens))
    bounds = distinct(words.content.offsets[words.bounds]).tolist()
    of_each = [distinct(hashes[first:end]) for first, end in itertools.pairwise(bounds)]
    hashes = np.sort(np.concatenate([hashes[:0], *of_each]))
    later = hashes[many - 1 :]
    return distinct(later[(later == hashes[: len(later)]) & (later != NO_SHINGLE)])


def _is_first(documents: Documents) -> Bools:
    is_first = np.zeros(len(documents), np.bool_)
    is_first[np.unique(hashes_of(documents)[:, 0], return_index=True)[1]] = True
    return is_first


@dataclass(frozen=True)
class Signer:
    """Gives a row for each document: its number in the batch, the two halves of its hash, and its bands.

    A document gets none if it lacks the part that is compared.
    """

    compared: Compared
    id_type: str  # shards may store the same ids in different widths, so all are hashed in this one
    threshold: float | None  # None for no bands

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
        if self.compared.is_masked:
            words = self.compared.words(tokens)
            owners, of_all = words.owners, _band_of_all(words.joined())
            shingles = (each._replace(documents=owners[each.documents]) for each in self.compared.shingles(words))
            return np.column_stack([bands_of(shingles, len(of_all), threshold), of_all])
        rough = self.compared.words_of.roughly(tokens.content)
        of_all = rough.lengths.astype(np.uint64)  # so it is not `NO_BAND` for an empty word, whose shingle is 0
        # Symbols are no rough words, so an edit changes a larger share of a document's rough shingles.
        bands = bands_of(_added_to(of_all, shingles_of(rough)), len(rough), threshold**_ROUGH_LOSS)
        if len(symbols := np.flatnonzero(tokens.content.lengths > _TOKENS_PER_WORD * rough.lengths)):
            of_all[symbols] = _band_of_all(self.compared.words_of(tokens.content.take(symbols)))
        return np.column_stack([bands, of_all])


def _added_to(sums: Array, shingles: Iterator[Shingles]) -> Iterator[Shingles]:
    """Passes them on, and adds each to its document's sum. That costs far less than a call for each document."""
    for each in shingles:
        has_any = each.counts > 0
        sums[each.documents[has_any]] += np.add.reduceat(each.hashes, offsets_of(each.counts[has_any])[:-1])
        yield each


def _band_of_all(words: Documents) -> Array:
    return np.where(words.lengths > 0, hashes_of(words)[:, 0], np.uint64(NO_BAND))
