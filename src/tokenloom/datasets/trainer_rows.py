"""`Dataset.to_dataset`: which documents become a trainer's rows. Nothing is left for the trainer to cut or drop."""

import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tokenloom.arrays import Bools, Int64s, groups, offsets_of
from tokenloom.corpus.mix import Source
from tokenloom.datasets.row_forms import RowForm
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, and_more, check_choice, check_integer
from tokenloom.hazards import Allowed
from tokenloom.order.draws import Drawing
from tokenloom.order.interleaving import Schedule
from tokenloom.order.permutation import key_of
from tokenloom.sampling import hf_datasets
from tokenloom.sampling.checks import check_no_bad_answers
from tokenloom.sampling.made_for import MadeFor
from tokenloom.shards.base import Shard
from tokenloom.spelling import option
from tokenloom.tokenization.tokenizer_files import TokenizerLike
from tokenloom.tree.exclusions import excluded_documents
from tokenloom.tree.node import Node

# What each sort of data can become. The first is its default.
_KINDS = {"documents": ("sft", "kto"), "preference pairs": ("dpo", "reward", "kto"), "prompts": ("prompts",)}
_PREPARED_WITH = {
    "sft": "`completion_field` or `messages_field`",
    "dpo": "`chosen_field` and `rejected_field`",
    "reward": "`chosen_field` and `rejected_field`",
    "kto": '`completion_field` and `keep="label"`',
    "prompts": "`prompts_only=True`",
}
_NAMED_DOCUMENTS = 5


def documents_as_dataset(
    node: Node,
    kind: str | None,
    *,
    columns: Sequence[str],
    max_length: int | str | None,
    overlong: str | None,
    num_rows: int | None,
    seed: int,
    tokenizer: TokenizerLike | None,
    drop_inexact: bool,
    allow: str | Sequence[str] | None,
) -> Any:
    mix, allowed = node.mix(), Allowed(allow)
    if len(mix.stages) > 1:
        raise TokenloomError(
            f'"{node.name}" has stages, which a row for each document cannot keep. Train on a blend for each stage '
            "in turn. For SFT, samples(...).to_dataset() keeps them too."
        )
    drawn = [source for source, share in zip(mix.sources, mix.stages[0][1], strict=True) if share]
    is_kept = _in_sources(node, drawn) & ~excluded_documents(node)
    included = np.flatnonzero(is_kept)
    if not len(included):
        raise TokenloomError(f'"{node.name}" has no documents.')
    kind = _checked_kind(node, included, kind)
    if max_length == "default":
        max_length = None if kind == "prompts" else hf_datasets.TRL_MAX_LENGTH
    limit = None if max_length is None else check_integer("max_length", max_length, 1)
    is_kept[included] = _staying(node, included, kind, limit, overlong)
    form = RowForm(node, kind, columns, limit, tokenizer, allowed)
    if drop_inexact and num_rows is not None:  # before the draw, so that it gives as many rows as were asked for
        candidates = np.flatnonzero(is_kept)
        is_kept[candidates] = np.concatenate([form.columns(*block)[1] for block in _read(node, candidates)])
        if not is_kept.any():
            raise _inexact(node.name, candidates.tolist(), len(candidates))
    documents = _drawn(node, is_kept, num_rows, check_integer("seed", seed))
    if kind == "sft":
        check_no_bad_answers(node.name, node.stream, [np.unique(documents)], allowed)
    longest = int(_lengths_of(node, documents, kind).max())
    made_for = MadeFor(kind, min(longest, limit or longest))
    return hf_datasets.dataset_of(_blocks(node, documents, form, drop_inexact), made_for)


def _in_sources(node: Node, sources: Sequence[Source]) -> Bools:
    """For each document, whether it is in one of these."""
    is_in = np.zeros(node.num_documents, np.bool_)
    for source in sources:
        for first in source.first_documents:
            is_in[first : first + source.stream.num_documents] = True
    return is_in


def _checked_kind(node: Node, documents: Int64s, kind: str | None) -> str:
    places = np.unique(node.stream.locate(documents)[0]).tolist()
    sort, *others = sorted({_sort_of(node.shards[place]) for place in places})
    if others:
        raise TokenloomError(f'"{node.name}" holds both {sort} and {others[0]}. Load each kind apart.')
    if kind is None:
        return _KINDS[sort][0]
    check_choice("kind", kind, _PREPARED_WITH)
    if kind not in _KINDS[sort]:
        raise TokenloomError(
            f'"{node.name}" holds {sort}, so its kind is {" or ".join(_KINDS[sort])}. For "{kind}", prepare the '
            f"records with {_PREPARED_WITH[kind]}{', and leave out `prompts_only`' if sort == 'prompts' else ''}."
        )
    return "dpo" if (sort, kind) == ("preference pairs", "kto") else kind  # `KTOTrainer` parts the pairs itself


def _sort_of(shard: Shard) -> str:
    if shard.has_rejected_answers:
        return "preference pairs"
    return "prompts" if shard.holds_prompts else "documents"


def _lengths_of(node: Node, documents: Int64s, kind: str) -> Int64s:
    """As the trainer's `max_length` counts them: of a pair, its longer side."""
    lengths = node.stream.lengths_of(documents)
    if kind in ("dpo", "reward"):
        places, numbers = node.stream.locate(documents)
        for place, at in groups(places):
            chosen = node.shards[place].pair_bounds(numbers[at])
            lengths[at] = np.maximum(chosen, lengths[at] - chosen)
    return lengths


def _staying(node: Node, documents: Int64s, kind: str, max_length: int | None, overlong: str | None) -> Bools:
    """For each document, whether its length lets it stay."""
    choices = ["drop", "truncate"] if kind == "sft" else ["drop"]
    if overlong is not None:
        check_choice(f'For "{kind}", `overlong`', overlong, choices)
    if max_length is None:
        return np.ones(len(documents), np.bool_)

    def is_under(choice: str) -> Bools:
        """As in samples, a config entry's own choice comes first."""
        sources = node.mix().sources
        chosen = [each for each in sources if (each.overlong if each.overlong in choices else overlong) == choice]
        return _in_sources(node, chosen)[documents]

    lengths = _lengths_of(node, documents, kind)
    is_long = lengths > max_length
    is_cut, stays = is_long & is_under("truncate"), ~is_long
    is_refused = is_long & ~is_cut & ~is_under("drop")
    stays[is_cut] = [
        mask[1:max_length].any()  # a row that is cut before its first target trains nothing
        for block, _ in _read(node, documents[is_cut])
        for mask in np.split(block.trained, block.offsets[1:-1])
    ]
    if stays.any() and not is_refused.any():
        return stays
    useful = [each for each in choices if each != overlong and (each != "drop" or stays.any())]
    others = " or ".join(option("overlong", each) for each in useful)
    raise TokenloomError(
        f'{np.count_nonzero(is_long):,} of the {len(documents):,} rows of "{node.name}" are longer than `max_length` '
        f"{max_length:,}, and the trainer would cut or drop them. Pass `max_length={lengths.max()}` to both to_dataset "
        f"and the trainer's config{others and f', or {others} to to_dataset'}."
    )


def _drawn(node: Node, is_kept: Bools, num_rows: int | None, seed: int) -> Int64s:
    """The document of each row. A blend's weights are shares of the tokens, here as in its samples."""
    mix = node.mix()
    if num_rows is None:
        if len(node.sources()) > 1:
            raise TokenloomError(
                f'"{node.name}" has weights. Pass `num_rows=N` to draw that many documents by them. To have each '
                'document once, list the members in a config of type "concatenated".'
            )
        return np.flatnonzero(is_kept)
    lists, weights, keys = [], [], []
    for source, share in zip(mix.sources, mix.stages[0][1], strict=True):
        if not share:
            continue
        first = source.first_documents[0]
        documents = first + np.flatnonzero(is_kept[first : first + source.stream.num_documents])
        if not len(documents):
            raise TokenloomError(f'No document of "{source.name}" is left to draw. Give it weight 0.')
        lists.append(documents)
        weights.append(share * Fraction(len(documents), int(node.stream.lengths_of(documents).sum())))
        keys.append(key_of(seed if source.seed is None else source.seed, source.stream.fingerprint))
    sizes = np.array(list(map(len, lists)))
    schedule = Schedule([(0, [weight / sum(weights) for weight in weights])])
    drawing = Drawing(schedule, sizes, np.array(keys, np.uint64), first_shuffled_epochs=np.zeros(len(sizes)))
    epochs, rows = drawing.at(np.arange(check_integer("num_rows", num_rows, 1)))
    drawn: Int64s = np.concatenate(lists)[offsets_of(sizes)[epochs.source] + rows]
    return drawn


def _read(node: Node, documents: Int64s) -> Iterator[tuple[Documents, Int64s]]:
    """These documents and their numbers, a block at a time."""
    if not len(documents):
        return
    stream, step = node.stream.select(documents), hf_datasets.BLOCK_TOKENS
    cuts = stream.document_at(np.arange(step, stream.num_tokens, step))
    for first, end in itertools.pairwise(np.union1d(cuts, [0, len(documents)]).tolist()):
        yield stream.read(first, end), documents[first:end]


def _blocks(node: Node, documents: Int64s, form: RowForm, drop_inexact: bool) -> Iterator[hf_datasets.Columns]:
    inexact = []
    for block, numbers in _read(node, documents):
        columns, is_exact = form.columns(block, numbers)
        inexact += numbers[~is_exact].tolist()
        yield {name: column.filter(is_exact) for name, column in columns.items()}
    if len(inexact) == len(documents) or (inexact and not drop_inexact):
        raise _inexact(node.name, inexact, len(documents))


def _inexact(name: str, documents: list[int], total: int) -> TokenloomError:
    named = sorted(set(documents))
    listed = ", ".join(map(str, named[:_NAMED_DOCUMENTS])) + and_more(_NAMED_DOCUMENTS, len(named))
    if len(documents) < total:
        remedy = "They may quote a special token, which it would obey. Pass `drop_inexact=True` to leave them out."
    else:
        remedy = (
            "Prepare them with the model's tokenizer and `as_transformers=True`. If they are prompts, and the "
            "tokenizer adds a BOS that they lack, set its add_bos_token = False and pass it to both to_dataset and "
            "the trainer."
        )
    return TokenloomError(
        f"The trainer tokenizes its rows again, and would make other ids of {len(documents):,} of the {total:,} in "
        f'"{name}" (documents {listed}). {remedy}'
    )
