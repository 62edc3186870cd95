"""Learn a model from examples, and test it on those that are held out.

A feature is the share of a document's tokens, or of its pairs, that fall into a bucket, times the bucket's IDF. Each
output is a logistic or a ridge regression by LIBLINEAR, which runs on one thread and gives the same weights each time.
"""

import dataclasses
import warnings
from collections import Counter

import numpy as np
from scipy import sparse, stats
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVR

from tokenloom.arrays import Array, Bools, Int64s, firsts_in, groups, offsets_of
from tokenloom.documents import Documents
from tokenloom.errors import TokenloomError, and_more, warn
from tokenloom.scanning.stored_tokens import batches_of
from tokenloom.scoring.examples import Examples, examples_of
from tokenloom.scoring.linear_model import WEIGHT, LinearModel, Output, bits_for, buckets_of, deviations, trust_in
from tokenloom.scoring.tasks import Task
from tokenloom.tokenization.base import Tokenizer

FEWEST_EXAMPLES = 50  # of each class, or of numbers in all

_LOGISTIC_C, _RIDGE_C = 4.0, 0.5  # the inverse strength of regularization, for features of typical length 1
_SOLVER = {"dual": True, "tol": 0.1, "max_iter": 15, "random_state": 0}
_SIGNIFICANCE = 0.002
_LEAST_AUC, _LEAST_CORRELATION = 0.55, 0.1  # among very many examples, even a useless model is significant
_CACHED_TOKENS = 1 << 16
_SHOWN_NGRAMS, _SEARCHED_TOKENS = 10, 1 << 20


def fit(task: Task, tokenizer: Tokenizer) -> LinearModel:
    task, examples = _with_enough(task, examples_of(task.sources, tokenizer))
    training, testing = np.flatnonzero(~examples.is_held_out), np.flatnonzero(examples.is_held_out)
    learned, held_out = examples.content.take(training), examples.content.take(testing)
    # For each output: the numbers, or whether each example is of its class.
    classes = range(len(task.classes)) if task.kind == "class" else [1]
    targets = [examples.labels] if task.kind == "number" else [examples.labels == each for each in classes]

    bits = bits_for(len(targets))
    features = _Features(learned, bits)
    weights, centres = np.zeros((1 << bits, len(targets)), WEIGHT), np.zeros(len(targets))
    for output, target in enumerate(targets):
        weights[features.buckets, output], centres[output] = features.regress(target[training])
    found = deviations(weights, centres, held_out)
    quality = _quality(task, found, [target[testing] for target in targets])

    outputs = []
    for output, target in enumerate(targets):
        scale, bias = _calibration(found[:, output], target[testing])
        if task.kind != "number":
            frequency = task.frequencies[classes[output]]
            bias += np.log(frequency / (sum(task.frequencies) - frequency))
        outputs.append(Output(*(float(np.float32(each)) for each in (centres[output], scale, bias))))
    facts = {"name": tokenizer.name, "fingerprint": tokenizer.fingerprint, "vocab_size": tokenizer.vocab_size}
    names = task.classes if task.kind == "class" else []
    model = LinearModel(task.kind, names, facts, examples.ignored, weights, outputs, {})
    report = {
        "subject": task.subject,
        "examples": {"learned": len(training), "held_out": len(testing), "copies": len(examples.labels_of_copies)},
        "held_out": quality | _errors(task, model.predict(held_out), examples.labels[testing]),
        "telling": _telling(task, features, weights, learned, tokenizer),
    }
    return dataclasses.replace(model, report=report)


def _with_enough(task: Task, examples: Examples) -> tuple[Task, Examples]:
    """Without the classes that have too few examples, if at least two are left."""
    if task.kind == "number":
        if len(examples.labels) < FEWEST_EXAMPLES:
            left_out = _left_out(len(examples.labels_of_copies))
            raise _too_few(task, f"{len(examples.labels)} documents have a value{left_out}")
        if np.ptp(examples.labels[~examples.is_held_out]) == 0:
            raise TokenloomError(f"{task.subject} is the same for all the examples, so there is nothing to learn.")
        return task, examples
    counts = np.bincount(examples.labels, minlength=len(task.classes))
    is_common = counts >= FEWEST_EXAMPLES
    if is_common.all() and len(counts) > 1:
        return task, examples
    copies = np.bincount(examples.labels_of_copies, minlength=len(task.classes))
    rare = [
        f'"{task.classes[each]}" has {counts[each]}{_left_out(copies[each])}' for each in np.flatnonzero(~is_common)
    ]
    listed = ", ".join(rare[:5]) + and_more(5, len(rare))
    if is_common.sum() < 2:
        raise _too_few(task, listed or f'all are "{task.classes[0]}"')
    warn(f"Classes with fewer than {FEWEST_EXAMPLES} examples are not learned, and no document gets them: {listed}.")
    common, kept = np.flatnonzero(is_common), np.flatnonzero(is_common[examples.labels])
    classes, frequencies = [task.classes[each] for each in common], [task.frequencies[each] for each in common]
    return dataclasses.replace(task, classes=classes, frequencies=frequencies), dataclasses.replace(
        examples,
        content=examples.content.take(kept),
        labels=common.searchsorted(examples.labels[kept]),
        is_held_out=examples.is_held_out[kept],
    )


def _left_out(copies: int) -> str:
    return f" (copies left out: {copies:,})" if copies else ""


def _too_few(task: Task, found: str) -> TokenloomError:
    return TokenloomError(
        f"Too few examples to tell {task.subject}: {found}. It takes {FEWEST_EXAMPLES} different documents"
        f"{'' if task.kind == 'number' else ' of each kind'}, and thousands are better. If a text file holds many "
        "examples, run `tokenloom prepare FILE --document-per paragraph` with the same tokenizer, and pass its folder."
    )


class _Features:
    """A row for each document, and a column for each bucket that at least two of them have."""

    def __init__(self, documents: Documents, bits: int) -> None:
        batches = batches_of(documents.lengths, _CACHED_TOKENS)
        parts = [_shares(documents.take(np.arange(each.start, each.stop)), bits) for each in batches]
        sizes, buckets, shares = map(np.concatenate, zip(*parts, strict=True))
        del parts
        having = np.bincount(buckets, minlength=1 << bits)
        self.buckets = np.flatnonzero(having > 1)
        self.idf = np.log((len(documents) + 1) / having[self.buckets])
        idf, columns = np.zeros(1 << bits, np.float32), np.zeros(1 << bits, np.int32)
        idf[self.buckets], columns[self.buckets] = self.idf, np.arange(len(self.buckets))
        shares *= idf[buckets]
        bounds = offsets_of(sizes).astype(np.int32)
        self._scale = 1 / (np.median(np.sqrt(np.add.reduceat(shares**2, bounds[:-1]))) or 1)
        shares *= self._scale
        shape = len(documents), max(len(self.buckets), 1)
        self._matrix = sparse.csr_array((shares.astype(np.float64), columns[buckets], bounds), shape)
        self._matrix.eliminate_zeros()
        self._trust = trust_in(documents.lengths)

    def regress(self, target: Array) -> tuple[Array, float]:
        """The whole-numbered weight of each of the `buckets`, and the mean weight of a typical document."""
        if target.dtype == np.bool_:
            importance = _balanced(target)
            regression = LogisticRegression(C=_LOGISTIC_C, solver="liblinear", **_SOLVER)
        else:
            importance, target = np.ones(len(target)), (target - target.mean()) / target.std()
            regression = LinearSVR(C=_RIDGE_C, loss="squared_epsilon_insensitive", **_SOLVER)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # the held-out documents tell whether it was enough
            coefficients = regression.fit(self._matrix, target, importance * self._trust).coef_.ravel()
        weights = coefficients[: len(self.buckets)] * self.idf * self._scale
        step = np.abs(weights).max(initial=0) / np.iinfo(WEIGHT).max or 1
        centre = np.average(self._matrix @ coefficients, weights=importance * self._trust) / step
        return np.rint(weights / step), float(np.float32(centre))


def _shares(documents: Documents, bits: int) -> tuple[Int64s, Array, Array]:
    """How many buckets each document has, which they are, and each one's share of its tokens or of its pairs."""
    lengths = documents.lengths
    starts = np.arange(len(documents) + 1) << bits  # a key is a document and a bucket. Narrow ones sort faster
    starts = starts.astype(np.promote_types(np.min_scalar_type(starts[-1]), np.uint32))
    owners = np.repeat(starts[:-1], lengths)
    of_tokens, of_pairs = buckets_of(documents.tokens, bits)
    keys = np.sort(np.append(owners | of_tokens, (owners[1:] | of_pairs)[owners[1:] == owners[:-1]]))
    firsts = np.flatnonzero(firsts_in(keys))
    counts, keys = np.diff(firsts, append=len(keys)), keys[firsts]
    sizes, buckets = np.diff(keys.searchsorted(starts)), (keys & (1 << bits) - 1).astype(np.int32)
    is_pair = buckets >> (bits - 1)
    return sizes, buckets, np.divide(counts, np.repeat(lengths, sizes) - is_pair, dtype=np.float32)


def _balanced(is_of_class: Bools) -> Array:
    """Weights under which the two sides count alike."""
    share = is_of_class.mean()
    weights: Array = np.where(is_of_class, 0.5 / share, 0.5 / (1 - share))
    return weights


def _calibration(found: Array, target: Array) -> tuple[float, float]:
    """The line that best turns held-out deviations into the numbers, or into log odds among equally likely sides."""
    if target.dtype != np.bool_:
        line = stats.linregress(found, target)
        return line.slope, line.intercept
    spread = found.std() or 1
    regression = LogisticRegression(C=10).fit(found[:, None] / spread, target, _balanced(target))
    return regression.coef_.item() / spread, regression.intercept_.item()


def _quality(task: Task, found: Array, targets: list[Array]) -> dict[str, float]:
    """It raises an error for a model that is no better than chance.

    Ranks must agree with the labels, and so must the values. Ranks alone can agree just because one kind is shorter, as
    the scores of short documents are more skewed.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # constant values give NaN, which passes no test
        if task.kind == "number":
            ranks = stats.spearmanr(found[:, 0], targets[0], alternative="greater")
            values = stats.pearsonr(found[:, 0], targets[0], alternative="greater")
            name, figure, chance = "rank_correlation", np.nan_to_num(ranks.statistic), 0.0
            is_better = figure >= _LEAST_CORRELATION and np.maximum(ranks.pvalue, values.pvalue) < _SIGNIFICANCE
        else:
            aucs, is_better = [], False
            for column, target in zip(found.T, targets, strict=True):
                sides = column[target], column[~target]
                if not all(map(len, sides)):
                    raise TokenloomError(f"The examples of {task.subject} are too much alike for any to be held out.")
                ranks = stats.mannwhitneyu(*sides, alternative="greater")
                values = stats.ttest_ind(*sides, equal_var=False, alternative="greater")
                aucs.append(ranks.statistic / len(sides[0]) / len(sides[1]))
                is_significant = np.maximum(ranks.pvalue, values.pvalue) * len(targets) < _SIGNIFICANCE
                is_better |= aucs[-1] >= _LEAST_AUC and is_significant
            name, figure, chance = "auc", np.mean(aucs), 0.5
    if not is_better:
        raise TokenloomError(
            f"The model is no better than chance: on {len(found):,} held-out documents its "
            f"{'AUC' if name == 'auc' else 'rank correlation'} is {figure:.2f}, where guessing gives about {chance:g}. "
            f"Words do not tell {task.subject}, or it takes more examples. Length, markers and templates do not count."
        )
    return {name: round(float(figure), 4)}


def _errors(task: Task, predicted: Array, labels: Array) -> dict[str, float]:
    """Balanced accuracy is the mean over the classes, so it does not flatter a model that names the commonest."""
    if task.kind == "number":
        return {"mean_error": float(f"{np.abs(predicted[:, 0] - labels).mean():.4g}")}
    chosen = predicted.argmax(axis=1) if task.kind == "class" else predicted[:, 0] >= 0.5
    return {"balanced_accuracy": round(float(np.mean([(chosen == labels)[at].mean() for _, at in groups(labels)])), 4)}


def _telling(
    task: Task, features: _Features, weights: Array, learned: Documents, tokenizer: Tokenizer
) -> dict[str, list[str]]:
    """For each side or class, the n-grams that speak for it most."""
    strengths = (weights[features.buckets, output] / features.idf for output in range(weights.shape[1]))
    if task.kind == "class":
        sides = zip(task.classes, strengths, strict=True)
    else:
        strength = next(strengths)
        sides = zip(task.classes[::-1] or ["high", "low"], (strength, -strength), strict=True)
    # Some prove to be parts of characters, or too rare to be found again.
    best = {
        name: features.buckets[np.argsort(-each)[: min(20 * _SHOWN_NGRAMS, (each > 0).sum())]] for name, each in sides
    }
    searched = learned.take(np.arange(0, len(learned), len(learned.tokens) // _SEARCHED_TOKENS + 1))
    ngrams = _commonest_in(np.concatenate(list(best.values())), searched, bits_for(weights.shape[1]))
    telling = {}
    for name, buckets in best.items():
        texts = (tokenizer.decode(ngrams[bucket]) for bucket in buckets.tolist() if bucket in ngrams)
        telling[name] = list(dict.fromkeys(text for text in texts if text and "\ufffd" not in text))[:_SHOWN_NGRAMS]
    return telling


def _commonest_in(buckets: Int64s, documents: Documents, bits: int) -> dict[int, list[int]]:
    """For each of these buckets, the token or pair that falls into it most often."""
    counts = Counter[tuple[int, ...]]()
    for width, found in enumerate(buckets_of(documents.tokens, bits), 1):
        at = np.flatnonzero(np.isin(found, buckets))
        columns = [found[at], *(documents.tokens[at + step] for step in range(width))]
        counts.update(zip(*(column.tolist() for column in columns), strict=True))
    return {bucket: ids for (bucket, *ids), _ in reversed(counts.most_common())}
