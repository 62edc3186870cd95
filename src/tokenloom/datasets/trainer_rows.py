"""`Dataset.to_dataset`: which documents become a trainer's rows. Nothing is left for the trainer to cut or drop."""

import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tokenloom.arrays import Bools, Int64s, groups, offsets_of
from tokenloom.datasets.row_forms import RowForm
from tokenloom.errors import TokenloomError, and_more, check_choice, check_integer
from tokenloom.hazards import Allowed
from tokenloom.order.draws import Drawing
from tokenloom.order.interleaving import Schedule
from tokenloom.order.permutation import key_of
from tokenloom.sampling import hf_datasets
from tokenloom.sampling.checks import check_no_bad_answers
from tokenloom.shards.base import Shard
from tokenloom.tokenization.tokenizer_files import TokenizerLike
from tokenloom.tree.exclusions import excluded_documents
from tokenloom.tree.node import Node

# What each sort of data can become. The first is its default.
_KINDS = {"documents": ("sft", "kto"), "preference pairs": ("dpo", "reward", "kto"), "prompts": ("prompts",)}
_FLAGS = {
    "sft": "--completion-field",
    "dpo": "--chosen-field and --rejected-field",
    "reward": "--chosen-field and --rejected-field",
    "kto": "--completion-field and --keep label",
    "prompts": "--prompts-only",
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
    is_kept = ~excluded_documents(node)
    included = np.flatnonzero(is_kept)
    if not len(included):
        raise TokenloomError(f'"{node.name}" has no documents.')
    kind = _checked_kind(node, included, kind)
    if max_length == "default":
        max_length = None if kind == "prompts" else hf_datasets.TRL_MAX_LENGTH
    limit = None if max_length is None else check_integer("max_length", max_length, 1)
    is_kept[included] = _staying(node, included, kind, limit, overlong)
    documents = _drawn(node, is_kept, num_rows, check_integer("seed", seed))
    if kind == "sft":
        check_no_bad_answers(node.name, node.stream, [np.unique(documents)], Allowed(allow))
    form = RowForm(node, kind, columns, limit, tokenizer)
    return hf_datasets.dataset_of(_blocks(node, documents, form, drop_inexact))


def _checked_kind(node: Node, documents: Int64s, kind: str | None) -> str:
    places = np.unique(node.stream.locate(documents)[0]).tolist()
    sort, *others = sorted({_sort_of(node.shards[place]) for place in places})
    if others:
        raise TokenloomError(f'"{node.name}" holds both {sort} and {others[0]}. Load each kind apart.')
    if kind is None:
        return _KINDS[sort][0]
    check_choice("kind", kind, _FLAGS)
    if kind not in _KINDS[sort]:
        raise TokenloomError(
            f'"{node.name}" holds {sort}, so its kind is {" or ".join(_KINDS[sort])}. For "{kind}", prepare the '
            f"records with {_FLAGS[kind]}."
        )
    return "dpo" if (sort, kind) == ("preference pairs", "kto") else kind  # `KTOTrainer` parts the pairs itself


def _sort_of(shard: Shard) -> str:
    if shard.has_rejected_answers:
        return "preference pairs"
    return "prompts" if shard.holds_prompts else "documents"


def _staying(node: Node, documents: Int64s, kind: str, max_length: int | None, overlong: str | None) -> Bools:
    """For each document, whether its length lets it stay."""
    choices = ["drop", "truncate"] if kind == "sft" else ["drop"]
    if overlong is not None:
        check_choice(f'For "{kind}", overlong', overlong, choices)
    if max_length is None or overlong == "truncate":
        return np.ones(len(documents), np.bool_)
    lengths = node.stream.lengths_of(documents)
    if kind in ("dpo", "reward"):  # the limit is for each side
        places, numbers = node.stream.locate(documents)
        for place, at in groups(places):
            chosen = node.shards[place].pair_bounds(numbers[at])
            lengths[at] = np.maximum(chosen, lengths[at] - chosen)
    fits = lengths <= max_length
    if fits.all() or (overlong and fits.any()):
        return fits
    others = " or ".join(f'overlong="{choice}"' for choice in choices if choice != "drop" or fits.any())
    raise TokenloomError(
        f'{np.count_nonzero(~fits):,} of the {len(fits):,} rows of "{node.name}" are longer than max_length '
        f"{max_length:,}, and the trainer would cut or drop them. Pass max_length={lengths.max()} to both to_dataset "
        f"and the trainer's config{others and f', or {others} to to_dataset'}."
    )


def _drawn(node: Node, is_kept: Bools, num_rows: int | None, seed: int) -> Int64s:
    """The document of each row. A blend's weights are shares of the tokens, here as in its samples."""
    mix = node.mix()
    if len(mix.stages) > 1:
        raise TokenloomError(
            f'"{node.name}" has stages, which a row for each document cannot keep. Train on a blend for each stage '
            "in turn. For SFT, samples(...).to_dataset() keeps them too."
        )
    if num_rows is None:
        if len(node.sources()) > 1:
            raise TokenloomError(
                f'"{node.name}" has weights. Pass num_rows=N to draw that many documents by them. To have each '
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


def _blocks(node: Node, documents: Int64s, form: RowForm, drop_inexact: bool) -> Iterator[hf_datasets.Columns]:
    stream, inexact = node.stream.select(documents), []
    step = hf_datasets.BLOCK_TOKENS
    cuts = stream.document_at(np.arange(step, stream.num_tokens, step))
    bounds = np.union1d(cuts, [0, len(documents)]).tolist()
    for first, end in itertools.pairwise(bounds):
        columns, is_exact = form.columns(stream.read(first, end), documents[first:end])
        inexact += documents[first:end][~is_exact].tolist()
        yield {name: column.filter(is_exact) for name, column in columns.items()}
    if len(inexact) == len(documents) or (inexact and not drop_inexact):
        raise _inexact(node.name, inexact, len(documents))


def _inexact(name: str, documents: list[int], total: int) -> TokenloomError:
    named = sorted(set(documents))
    listed = ", ".join(map(str, named[:_NAMED_DOCUMENTS])) + and_more(_NAMED_DOCUMENTS, len(named))
    if len(documents) < total:
        remedy = "They may quote a special token, which it would obey. Pass drop_inexact=True to leave them out."
    else:
        remedy = (
            "Prepare them with the model's tokenizer and --as-transformers. If they are prompts, and the tokenizer "
            "adds a BOS that they lack, set its add_bos_token = False and pass it to both to_dataset and the trainer."
        )
    return TokenloomError(
        f"The trainer tokenizes its rows again, and would make other ids of {len(documents):,} of the {total:,} in "
        f'"{name}" (documents {listed}). {remedy}'
    )
