"""`prepare` of a dataset: its documents are decoded a block at a time, and take the way of raw text from there."""

import dataclasses
import itertools
from collections.abc import Iterator
from fractions import Fraction

import numpy as np
import pyarrow as pa

from tokenloom import storage
from tokenloom.arrays import Int64s, groups, offsets_of
from tokenloom.arrow_buffers import as_arrow
from tokenloom.conversion.converted import AllDocuments, lost_weights, recorded_split, refuse_own_folder
from tokenloom.conversion.document_input import DOCUMENTS, DocumentInput
from tokenloom.corpus.identity import overrides_of
from tokenloom.corpus.texts import marker_counts_in
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, warn
from tokenloom.hazards import Allowed, Hazard
from tokenloom.inputs.base import RawBlock
from tokenloom.inputs.blocks import BadRecord, Block, TextColumn
from tokenloom.inputs.file_search import FoundInputs
from tokenloom.inputs.options import Field, ReadOptions
from tokenloom.loading.held_out import held_out_of, refuse_all_splits
from tokenloom.loading.load import Loadable, load_node
from tokenloom.preparation.kept_columns import kept_field
from tokenloom.preparation.planning import Preparation
from tokenloom.preparation.prepare import run_preparation
from tokenloom.preparation.summary import Summary
from tokenloom.recipes.base import Tokenized
from tokenloom.recipes.text import TextRecipe
from tokenloom.settings import Settings
from tokenloom.shards.columns import SOURCE_NAME, spelled_as
from tokenloom.shards.folder import read_manifest
from tokenloom.shards.origins import origins_of
from tokenloom.spans import SPANS
from tokenloom.tokenization.base import ByteTokenizer, Tokenizer
from tokenloom.tokenization.decoding import decode_with_exceptions
from tokenloom.tokenization.losses import first_loss, unknown_id
from tokenloom.tree.computed_columns import blend_of
from tokenloom.tree.node import Node

_FROM_RAW_TEXT = "Prepare the raw text instead."


def retokenize(data: Loadable, settings: Settings) -> Summary:
    if settings.keep:
        raise TokenloomError("A dataset keeps all its columns, and has no use for `keep`. Leave it out.")
    nodes, out = _splits_of(data, settings), storage.absolute(settings.out)
    node = next(iter(nodes.values()))
    folders = {storage.parent(shard.stem): None for each in nodes.values() for shard in each.shards}
    manifests = [read_manifest(folder) or {} for folder in folders]
    for each in nodes.values():
        refuse_own_folder(each, out)
        _refuse_all_but_text(each, any(manifest.get("counts", {}).get("conversations") for manifest in manifests))
    recipe = _Retokenizing(settings, node.tokenizer)
    splits = list(nodes.values())
    Allowed(settings.allow).check(
        [*recipe.lost_text(node), *_lost_masks(splits), *_lost_origins(splits), *_lost_sampling(node)]
    )

    found, contents = FoundInputs(), {split: AllDocuments(each) for split, each in nodes.items()}
    if root := manifests[0].get("named_input"):  # `source_name` is relative to it
        found.named = storage.Paths([root])
    for split, content in list(contents.items()):
        if excluded := nodes[split].num_documents - content.num_documents:
            found.left_out[f'{excluded:,} documents of "{split}"'] = "a stage excludes them"
        if not content.num_documents:
            warn(f'The split "{split}" of "{node.name}" has no documents, so the new folder does not have it.')
            del contents[split]
    if not contents:
        raise TokenloomError(f'"{node.name}" has no documents, or excludes them all, so there is nothing to prepare.')

    # These two columns are computed from the blend and the old folders. The new folder has neither, so it stores them.
    fixed = ["member"] * (len(blend_of(node).members) > 1) + [SOURCE_NAME] * (len(folders) > 1)
    names = {name.lower(): name for each in contents.values() for name in [*fixed, *each.kept_columns]}
    if SPANS in names and recipe.may_change_texts(splits):
        del names[SPANS]
        warn(f"The new folder has no column {SPANS}, which would not fit its texts. Find them again there.")
    preparation = Preparation.of(settings, recipe, tuple(map(kept_field, names.values())))
    if not settings.splits:
        preparation = dataclasses.replace(
            preparation, splits=dict.fromkeys(sorted(contents), Fraction(1, len(contents)))
        )
    for split, content in contents.items():
        absent = names.values() - spelled_as(list(names.values()), [*fixed, *content.kept_columns]).keys()
        most_tokens = preparation.shard_size // np.dtype(content.dtype).itemsize
        for first, end in content.ranges(0, content.num_documents, most_tokens):
            kept_split = None if settings.splits else split
            found.inputs.append(_DecodedInput(content, range(first, end), kept_split, recipe, absent))
    return run_preparation(preparation, found, settings)


def _splits_of(data: Loadable, settings: Settings) -> dict[str, Node]:
    """The splits to prepare, by their names in the new folder. The training split comes first."""
    node = load_node(data, split=settings.split, mmap=False)
    refuse_all_splits(settings.split, node)
    held_out = held_out_of(data, node, settings.split, None, mmap=False)
    if settings.splits and held_out.splits:
        raise TokenloomError(
            f'"{node.name}" has splits, which are kept. Leave out `splits`, or pass `split="train"` to divide that one.'
        )
    for split, reason in held_out.missing.items():
        warn(f'The new folder does not have the split "{split}": {reason}')
    return {recorded_split(node): node, **held_out.splits}


def _refuse_all_but_text(node: Node, has_conversations: bool) -> None:
    """Refuse conversations, pairs, prompts and unknown tokenizers. No `allow` could make sense of them."""
    if has_conversations or any(shard.holds_pairs or shard.holds_prompts for shard in node.shards):
        raise TokenloomError(
            f'"{node.name}" holds conversations, pairs or prompts. Their template and bounds belong to the old '
            "tokenizer, so prepare the raw records instead."
        )
    for shard in node.shards:
        if not (shard.description and shard.description.tokenizer):
            raise TokenloomError(
                f"{shard.path} does not record its tokenizer. Write its text with `tokenloom convert --format jsonl "
                "--tokenizer OLD`, and prepare that."
            )


def _lost_masks(nodes: list[Node]) -> Iterator[Hazard]:
    if masked := [node for node in nodes if node.stream.has_loss_mask]:
        cause = f'"{masked[0].name}" has a loss mask, which is for its old tokens, so masked text would be trained on.'
        yield Hazard("ignored-masks", f"{cause} Prepare the data from before it was masked.")


def _lost_origins(nodes: list[Node]) -> Iterator[Hazard]:
    if joined := [node for node in nodes if node.stream.has_parts]:
        yield Hazard(
            "lost-origins",
            f'"{joined[0].name}" has joined documents, and a folder keeps one file and row for each: those of its '
            "first part. Prepare the data from before `group_by`, and join its documents in the new folder.",
        )


def _lost_sampling(node: Node) -> Iterator[Hazard]:
    remedy = " The new folder has a column member, by which to select each member and blend them again."
    yield from lost_weights(node, remedy if len(blend_of(node).members) > 1 else "")
    if own := [source.name for source in node.mix().sources if set(overrides_of(source)) != {"None"}]:
        yield Hazard("ignored-weights", f'"{own[0]}" has sampling settings of its own, which a folder cannot keep.')


class _Parts(TextColumn):
    """A list of texts for each document: one, unless documents were joined."""


class _Retokenizing(TextRecipe):
    """Each part of a joined document is encoded by itself, and gets its markers, as it did at first."""

    def __init__(self, settings: Settings, old: Tokenizer) -> None:
        super().__init__(settings)
        self.old, self.recorded["old_tokenizer"] = old, old.fingerprint
        self.hazard_of = {
            number: Hazard(
                "control-tokens",
                f"it holds the control token {token} of {old.name}, which would become plain text. "
                + ("Pass `parse_special_tokens=True`." if token in self.tokenizer.special_tokens else _FROM_RAW_TEXT),
            )
            for token, number in ({"<eos>": 256} if isinstance(old, ByteTokenizer) else old.special_tokens).items()
            if not (settings.parse_special_tokens and token in self.tokenizer.special_tokens)
        }
        if (unknown := unknown_id(old)) is not None:
            cause = f"{old.name} did not know some of its text, and stored {old.token_text(unknown)}. {_FROM_RAW_TEXT}"
            self.hazard_of[unknown] = Hazard("lost-text", cause)

    def lost_text(self, node: Node) -> Iterator[Hazard]:
        if loss := first_loss(self.old, self.tokenizer):
            yield Hazard(
                "lost-text",
                f'"{node.name}" was tokenized with {self.old.name}, which turns {loss.text!a} into {loss.decoded!a}. '
                "Tokens do not show whether the raw text had anything like that, so perhaps nothing was lost. If you "
                f"go on, the new ids are those of the text as {self.old.name} changed it, and differ from the raw "
                "text's only round such places. To be sure of exact ids, prepare the raw text instead.",
            )

    def may_change_texts(self, nodes: list[Node]) -> bool:
        """Whether a document may decode to another text than before. That of a joined one has markers in it."""
        return any(node.stream.has_parts for node in nodes) or first_loss(self.tokenizer, self.old) is not None

    def tokenize(self, block: Block) -> Tokenized:
        parts = block.column(DOCUMENTS, _Parts).texts
        owners = np.repeat(np.arange(len(block)), np.diff(np.from_dlpack(parts.offsets)))
        found = super().tokenize(Block.of_texts(parts.flatten(), block.rows[owners]))
        if np.array_equal(owners, np.arange(len(block))):
            return found
        refused = {int(owners[index]): error for index, error in found.refused.items()}
        kept = np.flatnonzero(~np.isin(owners[found.records], list(refused)))
        encoded, records = found.documents.take(kept), owners[found.records[kept]]
        firsts = np.flatnonzero(np.diff(records, prepend=-1))
        found.counts["empty"] = len(block) - len(firsts) - len(refused)

        def contents() -> list[object]:
            every = found.contents()
            return [every[index] for index in kept[firsts].tolist()]

        joined = Documents(encoded.tokens, encoded.offsets[np.append(firsts, len(kept))])
        return Tokenized(joined, records[firsts], refused, found.counts, contents)


class _DecodedInput(DocumentInput):
    """A range of documents, decoded to text. `absent` are the columns that only other splits have."""

    def __init__(
        self, content: AllDocuments, documents: range, split: str | None, recipe: _Retokenizing, absent: set[str]
    ) -> None:
        name = f"{content.name} ({split or 'all'}, documents {documents.start} to {documents.stop})"
        super().__init__(content, name, content.version, documents, documents.start, np.dtype(content.dtype).itemsize)
        self._stream, self._split, self._absent = content.node.stream, split, absent
        self._old, self._hazard_of = recipe.old, recipe.hazard_of

    def read(self, options: ReadOptions, start: int = 0, stop: int | None = None) -> Iterator[RawBlock]:
        return (raw._replace(split=self._split) for raw in super().read(options))

    def origins(self, rows: Int64s) -> Iterator[tuple[str, str, Int64s]]:
        places, numbers = self._stream.locate(rows)
        files: dict[tuple[str, str], int] = {}  # by name and the word for its rows
        file_of, row_of = np.empty((2, len(rows)), np.int64)
        for place, at in groups(places):
            shard = self._stream.shards[place]
            if origins := origins_of(shard):
                names, inputs, row_of[at] = origins.take(numbers[at])
                used, among_used = np.unique(inputs, return_inverse=True)
                known = [files.setdefault((names[n], origins.row_words[n]), len(files)) for n in used.tolist()]
                file_of[at] = np.array(known)[among_used]
            else:
                file_of[at], row_of[at] = files.setdefault((shard.path, "document"), len(files)), numbers[at] + 1
        listed, starts = list(files), np.flatnonzero(np.diff(file_of, prepend=-1)).tolist()
        for begin, end in itertools.pairwise([*starts, len(rows)]):
            name, row_word = listed[int(file_of[begin])]
            yield name, row_word, row_of[begin:end]

    def error(self, bad: BadRecord, rows_before: int = 0, remedy: str = "") -> TokenloomError:
        name, row_word, (row,) = next(self.origins(np.array([bad.row])))
        place = f'"{self._content.name}", the document from {name}, {row_word} {row}'
        return TokenloomError(f"{place}: {bad.message} {remedy}".rstrip())

    def _stored_fields(self, options: ReadOptions) -> list[Field]:
        return [field for field in super()._stored_fields(options) if field.name not in self._absent]

    def _bare_block(self, first: int, end: int, rows: Int64s, options: ReadOptions) -> Block:
        parts = self._stream.parts_of(rows)
        framed = Documents(self._stream.take(rows).tokens, offsets_of(parts.length))
        bare = framed.trimmed(*marker_counts_in(self._stream.shards, parts.place, framed, self._old))
        texts, is_doubtful = decode_with_exceptions(self._old, bare)
        bounds = offsets_of(np.bincount(parts.owner, minlength=len(rows)))
        block = Block({DOCUMENTS: _Parts(pa.LargeListArray.from_arrays(as_arrow(bounds), texts))}, rows)
        allowed = Allowed(options.allow)
        for part, hazard in [*self._marked_tokens(bare), *self._broken_texts(bare, np.flatnonzero(is_doubtful))]:
            try:
                allowed.check_record(hazard, block.counts)
            except Hazard:
                block.bad.append(BadRecord.of(int(rows[parts.owner[part]]), hazard))
        return block

    def _marked_tokens(self, documents: Documents) -> Iterator[tuple[int, Hazard]]:
        """The documents that hold an id which stands for no text of its own."""
        ids, tokens = list(self._hazard_of), documents.tokens
        # Such ids lie close together, and to compare with the two ends is far quicker than to look each token up.
        near = np.flatnonzero((tokens >= min(ids)) & (tokens <= max(ids))) if ids else np.zeros(0, np.int64)
        found = near[np.isin(tokens[near], ids)]
        owners = documents.offsets.searchsorted(found, "right") - 1
        for owner, token in dict.fromkeys(zip(owners.tolist(), tokens[found].tolist(), strict=True)):
            yield owner, self._hazard_of[token]

    def _broken_texts(self, documents: Documents, doubtful: Int64s) -> Iterator[tuple[int, Hazard]]:
        """Ready ids, or samples that were stored as documents, may begin or end within a character."""
        spelled = self._old.token_bytes.spell(documents.take(doubtful)).to_pylist() if len(doubtful) else []
        for index, data in zip(doubtful.tolist(), spelled, strict=True):
            if len(data.decode(errors="ignore").encode()) < len(data):
                yield index, Hazard("lost-text", f"its tokens are not valid UTF-8. {_FROM_RAW_TEXT}")
