"""The column `seen`, against the tokens that a real loader gave; and runs that go on with what is left."""

import collections
import itertools
import json
import random
import warnings

import numpy as np
import pytest
from helpers import documents_of, prepared
from numbered import blend, numbered, small_groups, some_lengths

import tokenloom as tl
from tokenloom.sampling import consumed
from tokenloom.sampling.samples import order_of
from tokenloom.settings.datasets import TrainingSettings
from tokenloom.training.run import run_of

LENGTHS = {"web": some_lengths(90), "code": some_lengths(20, seed=1), "new": some_lengths(60, seed=2)}
FIRSTS = {"web": 0, "code": 100, "new": 200}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("seen")
    for name, lengths in LENGTHS.items():
        numbered(root / name, lengths, FIRSTS[name], shard_size="4kB", keep=["size"])
    return root


@pytest.fixture(scope="module")
def data(root):
    return {name: tl.load(root / name) for name in LENGTHS}


@pytest.fixture(scope="module")
def versions(root):
    """Some texts; those with cuts and replacements; and those joined three by three."""
    lines = [f"{'a ' * (n % 5)}{'drop ' * (n % 2)}{n}{' by me' * (n % 3)}." for n in range(66)]
    texts = tl.load(prepared(root / "texts", lines))
    edited = tl.select(texts, cut=[tl.find(texts, "drop ")], replace=[(tl.find(texts, "me"), "<one>")])
    return texts, edited, tl.select(edited, group_by="document // 3")


def train(loader, steps, counts):
    """Count each token that is an input."""
    batches = list(itertools.islice(loader, steps))
    for batch in batches:
        counts.update(batch.input_ids[batch.input_ids > 0].tolist())
    return batches


def counted(dataset, counts):
    documents = (dataset.document(n).tolist() for n in range(dataset.num_documents))
    return [sum(counts[token] for token in tokens) / len(tokens) for tokens in documents]


def seen(dataset, state, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The run stands")
        return tl.select(dataset, state=state, **options).table(["seen"])["seen"].to_pylist()


SAMPLINGS = [
    {"packing": packing, "shuffle": shuffle, **more}
    for packing, shuffle, more in [
        ("concat", True, {}),
        ("concat", False, {}),
        ("concat", "documents", {}),
        ("best_fit", True, {"pack_in_groups": False}),
        ("best_fit", True, {"overlong": "drop"}),
        ("best_fit", False, {}),
        ("best_fit", "equal_lengths", {"pad_documents_to": 4}),
        ("best_fit", "equal_lengths", {"overlong": "truncate", "pack_in_groups": False}),
        ("in_order", True, {"overlong": "truncate"}),
        ("in_order", False, {"pad_documents_to": 2}),
    ]
]


@pytest.mark.parametrize("seed", range(len(SAMPLINGS)))
def test_seen_counts_what_the_loader_gave(data, seed, monkeypatch):
    """Through stages, exclusions, copies, overlapping sources, skips, and changes of both sizes."""
    monkeypatch.setattr(consumed, "_SORTED_ROWS", 20)
    monkeypatch.setattr(consumed, "_DOCUMENTS_AT_ONCE", 50)
    web, code, rng = data["web"], data["code"], random.Random(seed)
    again = {
        "type": "sampled",
        "dataset": web.select([3, 3, 80, 5, 3, 41]),
        "sampling": {"shuffle": "skip_first_epoch"},
    }
    run = blend(
        [web, code, again],
        [3, 2, 0],
        {"from_tokens": 333, "exclude": [web.select(range(0, 90, 7))]},
        {"from_tokens": 901, "weights": [5, 1, 1], "exclude": [web.select([0, 3]), code.select([2])]},
    )
    counts, state = collections.Counter(), None
    with small_groups():
        for seq_len, steps in [(4, 13), (16, 9), (8, 15), (16, 60)]:
            samples = run.samples(seq_len, max_seq_len=16, num_samples=10**6, seed=seed, **SAMPLINGS[seed])
            loader = tl.Loader(samples, {0: rng.choice([3, 5]), 700: 7}, prefetch=0)
            if state:
                loader.load_state_dict(state)
            train(loader, steps, counts)
            loader.skip(rng.choice([1, 2, 40 if steps > 20 else 0]))
            train(loader, rng.choice([0, 3]), counts)
            state = json.loads(json.dumps(loader.state_dict()))
            if seq_len != 16 or steps > 20:
                assert seen(run, state) == counted(run, counts)
        assert seen(code, state, run=run) == counted(code, counts)


def test_an_exclusion_that_was_added_late_counts_from_when_it_held(data):
    web, counts = data["web"], collections.Counter()
    first = tl.Loader(web.samples(8, num_samples=1000), 4)
    train(first, 30, counts)
    run = blend([web], [1], {"from_tokens": 0, "exclude": [web.select(range(40))]})
    with pytest.warns(match="shut out from here on"):
        assert seen(run, first.state_dict()) == counted(web, counts)
        second = tl.Loader(run.samples(8, num_samples=1000), 4)
        second.load_state_dict(first.state_dict())
    train(second, 30, counts)
    third = tl.Loader(run.samples(8, num_samples=1000), 4)
    third.load_state_dict(json.loads(json.dumps(second.state_dict())))
    assert seen(run, third.state_dict()) == counted(web, counts)


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_a_long_run_is_counted_without_its_steps_or_its_tokens(data, packing, monkeypatch):
    samples = data["web"].samples(8, packing=packing, num_samples=10**12)
    epoch = len(data["web"].samples(8, packing=packing))
    state = tl.Loader(samples, epoch).state_dict() | {"step": 30_000, "position": 30_000 * epoch}
    monkeypatch.setattr("tokenloom.corpus.stream.Stream.in_shards", None)
    found = seen(data["web"], state)
    if packing == "best_fit":
        assert set(found) == {30_000}
    else:
        assert round(np.dot(found, LENGTHS["web"])) == 30_000 * epoch * 8 and max(found) <= 30_000


@pytest.mark.parametrize("version", [1, 2])
def test_states_of_earlier_versions_are_counted(data, version):
    loader, counts = tl.Loader(data["web"].samples(8, num_samples=1000), 4), collections.Counter()
    train(loader, 55, counts)
    state = loader.state_dict()
    state |= {"version": version, "packing": "concat", "stages": [state["stages"][0][:6]]}
    if version == 1:
        names = ("first_sample", "sources", "tokens", "data", "weights", "sampling")
        state = {key: state[key] for key in state.keys() - {"legs", "exclusions", "num_samples", "max_seq_len"}}
        state["stages"] = [dict(zip(names, state["stages"][0], strict=True))]
    with pytest.warns(match="which steps were skipped"):
        assert seen(data["web"], state) == counted(data["web"], counts)
    later = tl.Loader(data["web"].samples(8, num_samples=1000), 3)
    later.load_state_dict(state)
    later.skip(2)
    train(later, 5, counts)
    assert seen(data["web"], later.state_dict()) == counted(data["web"], counts)


@pytest.mark.parametrize("names_the_run", [True, False])
def test_a_run_goes_on_twice_with_a_stricter_filter_and_a_new_source(root, data, tmp_path, names_the_run):
    counts, steps, state = collections.Counter(), [], None

    def go_on(path, count):
        nonlocal state
        samples = tl.load(path).samples(8, num_samples=10**6)
        loader = tl.Loader(samples, 2)
        if state:
            loader.load_state_dict(state)
        batches = train(loader, count, counts)
        state = loader.state_dict()
        (tmp_path / "loader.json").write_text(json.dumps(state))
        steps.extend(batches)
        assert not any(batch.is_padding.any() or (batch.targets < 0).any() for batch in batches)
        return {token // 1000 - 1 for batch in batches for token in batch.input_ids.ravel().tolist()}

    def write(name, members, *stages):
        stages = [{"from_tokens": tokens, "weights": weights} for tokens, weights in stages]
        datasets = [{"type": "file", "path": str(each)} for each in members]
        (tmp_path / name).write_text(
            json.dumps({"type": "blended", "datasets": datasets, "weights": [1], "stages": stages})
        )
        return tmp_path / name

    sizes = dict(enumerate(LENGTHS["web"])) | dict(enumerate(LENGTHS["new"], FIRSTS["new"]))
    go_on(root / "web", 15)
    tl.select(root / "web", tmp_path / "rest", state=tmp_path / "loader.json", where="seen = 0 and size > 5")
    members, stage = [root / "web", tmp_path / "rest", root / "new"], (240, {"rest": 1, "new": 1})
    run = write("run.json", members, stage)
    assert min(sizes[n] for n in go_on(run, 12) if n < 100) > 5

    stricter = {"out": tmp_path / "rest-2", "state": tmp_path / "loader.json", "where": "seen = 0 and size > 12"}
    if names_the_run:
        left = tl.select({"type": "concatenated", "datasets": list(map(tl.load, members[1:]))}, run=run, **stricter)
        run = write("run.json", [*members, tmp_path / "rest-2"], stage, (432, {"rest-2": 1}))
    else:
        tl.select(run, **stricter)
        run = write("run-2.json", [run, tmp_path / "rest-2"], (432, {"rest-2": 1}))
    met = go_on(run, (left.num_tokens - 1) // 16 if names_the_run else 20)
    assert min(sizes[n] for n in met) > 12 and min(met) < 100 < max(met)

    assert max(counts.values()) == 1 and [batch.step for batch in steps] == list(range(len(steps)))
    assert seen(data["web"], state, run=run) == counted(data["web"], counts)
    samples = tl.load(run).samples(8, num_samples=10**6)
    for batch in (steps[3], steps[20], steps[-1]):
        piece = samples.locate(batch.indices[0])[0]
        assert (
            piece.row == (batch.input_ids[0, 0] // 1000 - 1) % 100 + 1 and piece.begin == batch.input_ids[0, 0] % 1000
        )
        order, indices = run_of(tl.load(run), TrainingSettings(state=state)).step(batch.step)
        assert order.pieces(np.array(indices))[0][0] == piece


@pytest.mark.parametrize("sampling", [{"shuffle": True}, {"shuffle": "documents"}, {"packing": "best_fit"}])
def test_edited_and_joined_documents_count_by_their_own_tokens(versions, sampling):
    texts, edited, joined = versions
    for run in (
        edited,
        joined,
        blend([joined], [1], {"from_tokens": 1100, "exclude": [texts.select(range(0, 66, 5))]}),
    ):
        documents = documents_of(run)
        counts = [np.zeros(len(tokens)) for tokens in documents]
        with small_groups():
            samples = run.samples(24, num_samples=10**6, **sampling)
            loader = tl.Loader(samples, run.num_tokens // 18, prefetch=0)  # one and a third epochs
            batch, state = next(iter(loader)), loader.state_dict()
            for inputs, pieces in zip(batch.input_ids, order_of(samples).pieces(batch.indices), strict=True):
                for piece in pieces:
                    tokens = inputs[piece.position :][: piece.end - piece.begin].tolist()
                    assert documents[piece.index][piece.begin :][: len(tokens)] == tokens
                    counts[piece.index][piece.begin :][: len(tokens)] += 1
            assert seen(run, state) == [each.mean() for each in counts]
            ends = np.cumsum(edited.table(["num_tokens"])["num_tokens"].to_pylist())
            parts = [each.mean() for each in np.split(np.concatenate(counts), ends[:-1])]
            assert seen(edited, state, run=run) == parts and len(set(parts)) > 1
            assert seen(texts, state, run=run) == pytest.approx(parts, abs=1e-12)


def test_seen_serves_every_step_of_select(data):
    web, counts = data["web"], collections.Counter()
    loader = tl.Loader(web.samples(8), 4)
    train(loader, 20, counts)
    wanted = counted(web, counts)
    chosen = tl.select(web, state=loader.state_dict(), repeat="1 + (seen = 0)::int", order_by="SEEN desc")
    assert chosen.table(["seen"])["seen"].to_pylist() == sorted([*wanted, *[0] * wanted.count(0)], reverse=True)
    assert tl.info(chosen)["selection"]["run"] == {"step": 20, "tokens": 640}
    with pytest.warns(match="as it was stored, after 20 steps"):
        tl.select(chosen, where="seen = 0")
    train(loader, 5, counts)
    assert seen(chosen, loader.state_dict(), run=web) == counted(chosen, counts)  # it hides the stored column


def test_what_would_give_a_wrong_count_is_refused(data, tmp_path):
    web = data["web"]
    loader = tl.Loader(web.samples(4, max_seq_len=16), 3)
    next(iter(loader))
    state = loader.state_dict()
    with pytest.warns(match="4 tokens before the end of a window"):
        tl.select(web, state=state)
    (tmp_path / "more.csv").write_text("document,seen\n0,1\n")
    for options, message in [
        ({"data": web.select([1, 2, 3]), "state": state}, "not of a run on .* Pass as `run`"),
        ({"data": data["code"], "state": state, "run": web}, "has other shards"),
        ({"data": web, "where": "seen = 0"}, "select --state` adds it"),
        ({"data": web, "run": web}, "go together"),
        ({"data": web, "state": tl.Loader(web.samples(4), 3, evaluate=True).state_dict()}, "evaluation loader"),
        ({"data": web, "state": state | {"legs": [[0, 0, 4, 3, 0]]}}, "damaged"),
        ({"data": web, "state": state | {"legs": [[0, 0, 4, 3, 0, 9]]}}, "damaged"),
        (
            {
                "data": web,
                "state": tl.Loader(web.samples(4), 3).state_dict(),
                "join": tmp_path / "more.csv",
                "on": "document",
            },
            "Rename",
        ),
    ]:
        with pytest.raises(tl.TokenloomError, match=message):
            tl.select(**options)
