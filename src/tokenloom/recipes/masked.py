"""What the recipes with a loss mask share, and the simplest of them: character spans.

Each renders a record as one text, and says which of it is to be trained on. The text is tokenized whole and on the fast
path, so its ids are the reference's.
"""

import itertools
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tokenloom.arrays import Bools, Int64s, groups, offsets_of
from tokenloom.arrow_buffers import strings_of
from tokenloom.documents import Documents
from tokenloom.errors import RecordError
from tokenloom.inputs.blocks import Block
from tokenloom.inputs.options import Field
from tokenloom.lazy import collector_paused
from tokenloom.recipes.base import Tokenized, TokenizerRecipe
from tokenloom.recipes.values import Values, checked_text, from_json_text
from tokenloom.settings import Settings
from tokenloom.tokenization.as_transformers import Departures, rebuilt_by_transformers
from tokenloom.tokenization.base import Encoder
from tokenloom.tokenization.placing import Edges, common_length, tokens_within

_COMPARED_CHARACTERS = 1 << 16  # of each text


class Rendered(NamedTuple):
    text: str
    edges: Edges  # of the spans of characters that are trained on
    is_chat: bool = False  # if so, a template wrote its special tokens and its markers
    prompt: str = ""  # no loss is taken for as long as the ids are those of this text alone
    notes: Collection[str] = ()  # the counts of the summary that its record adds to
    quoting: tuple[str, Encoder] | None = None  # for a chat that quotes a special token: what to encode, and with what
    columns: tuple[str | None, ...] = ()  # its record's value for each of the recipe's own columns


class MaskedRecipe(TokenizerRecipe):
    texts_per_document = 1

    @property
    def description(self) -> str:
        started = [each for each in list(self._built.values()) if isinstance(each, Encoder)]
        return (started[0] if started else self._encoder(self._parse_special or not self.adds_markers)).description

    @abstractmethod
    def _render(self, values: Values) -> Sequence[Rendered]:
        """The record's texts: `texts_per_document` for each of its documents."""

    def _assemble(self, texts: Documents) -> Documents:
        """The records' documents, from their encoded texts."""
        return texts

    def tokenize(self, block: Block) -> Tokenized:
        return self._tokenize(block, compares=False)

    def tokenize_first(self, block: Block) -> Tokenized:
        if self._is_as_transformers or rebuilt_by_transformers(self.tokenizer) is None:
            return self.tokenize(block)
        return self._tokenize(block, compares=True)

    def _tokenize(self, block: Block, compares: bool) -> Tokenized:
        counts: Counter[str] = Counter()
        with collector_paused():
            by_record, records, refused = self._each_record(block, self._render, counts)
        rendered = list(itertools.chain.from_iterable(by_record))
        if compares:
            counts.update(self._compare_with_transformers(rendered))
        counts.update(note for each in rendered for note in each.notes)
        texts, faults = self._encode_all(rendered, counts)
        sizes = np.array(list(map(len, by_record)), np.int64)
        owners = np.repeat(np.arange(len(by_record)), sizes)  # of each text, as a place in `by_record`
        refused_here = {int(records[owners[index]]): fault for index, fault in faults.items()}
        is_whole = np.bincount(owners[~texts.is_filled()], minlength=len(by_record)) == 0
        counts["empty"] += int(np.count_nonzero(~is_whole)) - len(refused_here)
        kept = np.flatnonzero(is_whole[owners])
        size, documents = self.texts_per_document, self._assemble(texts.take(kept))
        owners = owners[kept[::size]]
        # Each further document of a record counts as a record, so that records are still documents plus skips.
        counts["records"] = counts["further_turns"] = len(documents) - int(np.count_nonzero(is_whole))

        def contents() -> list[bytes]:
            """For each document, the text of its record's last one, so that a record's documents stay in one split."""
            lasts = ["".join(each.text for each in own[-size:]).encode() for own in by_record]
            return [lasts[owner] for owner in owners.tolist()]

        columns: dict[Field, list[str | None]] = {field: [None] * len(block) for field in self.columns}
        for record, own in zip(records.tolist(), by_record, strict=True) if columns else ():
            for column, value in zip(columns.values(), own[0].columns, strict=True):
                column[record] = value
        return Tokenized(documents, records[owners], refused | refused_here, counts, contents, columns)

    def notices(self, counts: Counter[str]) -> Iterator[str]:
        yield from super().notices(counts)
        if differing := counts["unlike_transformers"]:
            yield (
                f"AutoTokenizer gives other ids than this tokenizer.json for {differing:,} of "
                f"{counts['compared_with_transformers']:,} texts that were compared. If the model will be served "
                "through transformers, pass `as_transformers=True`."
            )

    def _compare_with_transformers(self, rendered: list[Rendered]) -> Counter[str]:
        if not rendered:
            return Counter()
        parses = rendered[0].is_chat or self._parse_special
        departures = self._build_once((Departures, parses), lambda: Departures(self.tokenizer, parses))
        texts = strings_of([each.text[:_COMPARED_CHARACTERS] for each in rendered])
        differing = departures.count(texts, self._encoder(parses).encode(texts).documents)
        return +Counter(compared_with_transformers=len(texts), unlike_transformers=differing)

    def _encode_all(self, rendered: list[Rendered], counts: Counter[str]) -> tuple[Documents, dict[int, RecordError]]:
        """A document with its markers and its mask for each text. That of a refused text is empty."""
        plain, chat, quoting_chat = range(3)
        kinds = [quoting_chat if each.quoting else chat if each.is_chat else plain for each in rendered]
        parts, places = [], []
        faults: dict[int, RecordError] = {}
        for _, indices in groups(np.array(kinds, np.int64)):
            documents, refused = self._encode_alike([rendered[index] for index in indices.tolist()], counts)
            faults |= {int(indices[index]): fault for index, fault in refused.items()}
            parts.append(documents)
            places.append(indices)
        if not parts:
            return Documents(np.zeros(0, self.facts.dtype), offsets_of([]), np.zeros(0, np.bool_)), faults
        joined = parts[0] if len(parts) == 1 else Documents.join(parts)
        return joined.take(np.argsort(np.concatenate(places))), faults

    def _encode_alike(self, rendered: list[Rendered], counts: Counter[str]) -> tuple[Documents, dict[int, RecordError]]:
        """The same, for texts that one encoder serves."""
        first = rendered[0]
        encoder = first.quoting[1] if first.quoting else self._encoder(first.is_chat or self._parse_special)
        texts = [each.quoting[0] if each.quoting else each.text for each in rendered]
        strings = strings_of(texts)
        encoded = encoder.encode(strings)
        counts.update(encoded.counts)
        if encoded.refused:
            blank = Rendered("", (), first.is_chat)
            others = [blank if index in encoded.refused else each for index, each in enumerate(rendered)]
            return self._encode_alike(others, Counter())[0], encoded.refused
        documents = encoded.documents
        edges = [each.edges for each in rendered]
        mask = tokens_within(edges, texts, strings, documents, encoder, self.tokenizer)
        prompts = [_prompt_to_encode(each) for each in rendered]
        if any(prompts):
            mask &= _after_shared_start(documents, encoder.encode(strings_of(prompts)).documents)
        return self._with_markers(Documents(documents.tokens, documents.offsets, mask), first.is_chat), {}

    def _with_markers(self, documents: Documents, is_chat: bool) -> Documents:
        """With BOS and EOS. A marker that the text itself has is not doubled, and an empty document stays empty."""
        bos, eos = self.facts.markers["bos"], self.facts.markers["eos"]
        if is_chat:
            bos, eos = bos if self._asked.bos else [], eos if self._asked.eos else []
        if not bos and not eos:
            return Documents(
                documents.tokens.astype(self.facts.dtype, copy=False), documents.offsets, documents.loss_mask
            )
        is_filled = documents.is_filled()
        framed = _without_markers(documents, bos, eos).framed(bos, eos, self.facts.dtype)
        return (
            framed
            if is_filled.all()
            else _without_tokens(framed, np.flatnonzero(~np.repeat(is_filled, framed.lengths)))
        )


def _prompt_to_encode(rendered: Rendered) -> str:
    if rendered.quoting:
        return rendered.quoting[0][: common_length(rendered.prompt, rendered.text)]
    return rendered.prompt


def _after_shared_start(documents: Documents, prompts: Documents) -> Bools:
    """Which tokens follow those that each document shares with its prompt's own ids. So TRL finds a completion."""
    wide, prompt_ids = (Documents(each.tokens.astype(np.uint32), each.offsets) for each in (documents, prompts))
    shared_bytes = [common_length(prompt_ids[k].tobytes(), wide[k].tobytes()) for k in range(len(prompts))]
    shared = np.array(shared_bytes) // wide.tokens.itemsize
    return from_place_on(shared, documents.lengths)


def from_place_on(places: Int64s, lengths: Int64s) -> Bools:
    """For documents of these lengths, a flag per token that is set from each one's place to its end."""
    return np.repeat(np.tile([False, True], len(lengths)), np.column_stack([places, lengths - places]).ravel())


def _without_markers(documents: Documents, bos: list[int], eos: list[int]) -> Documents:
    long = np.flatnonzero(documents.lengths > 1)
    firsts, lasts = documents.offsets[long], documents.offsets[long + 1] - 1
    doubled = [firsts[np.isin(documents.tokens[firsts], bos[-1:])], lasts[np.isin(documents.tokens[lasts], eos)]]
    return _without_tokens(documents, np.sort(np.concatenate(doubled)))


def _without_tokens(documents: Documents, places: Int64s) -> Documents:
    if not len(places):
        return documents
    offsets = documents.offsets - np.searchsorted(places, documents.offsets)
    return Documents(np.delete(documents.tokens, places), offsets, np.delete(documents.trained, places))


class SpanRecipe(MaskedRecipe):
    """Fast-LLM's spans: `[first, last]` characters, both included, that are left out of the loss."""

    needs = ("spans_field",)

    def _fields(self, settings: Settings) -> tuple[Field, ...]:
        return Field.named_in(settings, "text"), Field.named_in(settings, "spans")

    def _render(self, values: Values) -> Sequence[Rendered]:
        text, spans = checked_text(values["text"], "text"), from_json_text(values["spans"]) or []
        for span in spans if isinstance(spans, list) else [spans]:
            is_pair = isinstance(span, list | tuple) and len(span) == 2 and all(type(each) is int for each in span)
            if not is_pair or not 0 <= span[0] <= span[1] < len(text):
                raise RecordError(f"{span!r:.60} is not a [first, last] pair within the {len(text)} characters.")
        edges = [0]  # what lies between the spans is trained on
        for first, last in sorted(map(tuple, spans)):
            edges += [max(first, edges[-1]), max(last + 1, edges[-1])]
        return [Rendered(text, [*edges, len(text)])]
