"""Change each key of a config and each stored file. All that was derived before is then still right, or refused.

Right means the same as deriving it afresh from the changed data.
"""

import json
import shutil
import typing

import numpy as np
import pyarrow.parquet
import pytest
from helpers import contents, documents_of, mostly_slow, prepared, some_texts, write_jsonl

import tokenloom as tl
from tokenloom.config import models
from tokenloom.config.models import TextSettings

pytestmark = pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")

RECORDS = [{"text": text + " ab", "id": n, "score": n % 3} for n, text in enumerate(some_texts(24, longest=50))]
RUN = {"seq_len": 16, "packing": "best_fit", "seed": 1}
STEPS = 20


def config():
    """It has an entry of each type that is not deprecated."""
    raw = {"type": "memmap", "path": "raw.bin", "dtype": "uint16", "loss_mask_path": "raw.mask", "overlong": "split"}
    sliced = {"type": "slice", "begin": 0, "end": 0.9, "dataset": {"type": "file", "path": "web", "split": "train"}}
    scored = {"type": "sampled", "sampling": {"seed": 3}, "dataset": {"type": "file", "path": "scored"}}
    text = {"type": "text", "source": "text.jsonl", "tokenizer": "bytes"}
    joined = {"type": "concatenated", "datasets": [text, {"type": "random", "vocab_size": 200, "num_tokens": 100}]}
    stages = [{"from_tokens": 64, "weights": [1, 2, 1, 1], "exclude": ["unwanted"]}]
    return {"type": "blended", "datasets": [raw, sliced, scored, joined], "weights": [1, 1, 1, 1], "stages": stages}


# For a model's key: where it stands in the config, and its new value.
KEYS = {
    "Entry.name": (["datasets", 1, "name"], "renamed"),
    "Entry.overlong": (["datasets", 1, "overlong"], "truncate"),
    "Entry.stages": (["stages"], []),
    "Stage.from_tokens": (["stages", 0, "from_tokens"], 128),
    "Stage.weights": (["stages", 0, "weights"], [1, 1, 5, 1]),
    "Stage.exclude": (["stages", 0, "exclude"], ["unwanted-too"]),
    "Memmap.path": (["datasets", 0, "path"], "other.bin"),
    "Memmap.dtype": (["datasets", 0, "dtype"], "int16"),
    "Memmap.loss_mask_path": (["datasets", 0, "loss_mask_path"], "other.mask"),
    "File.path": (["datasets", 2, "dataset", "path"], "web"),
    "File.split": (["datasets", 1, "dataset", "split"], "test"),
    "Concatenated.datasets": (["datasets", 3, "datasets"], config()["datasets"][3]["datasets"][::-1]),
    "Slice.dataset": (["datasets", 1, "dataset"], {"type": "file", "path": "scored"}),
    "Slice.begin": (["datasets", 1, "begin"], 0.2),
    "Slice.end": (["datasets", 1, "end"], 0.7),
    "Blended.datasets": (["datasets"], config()["datasets"][::-1]),
    "Blended.weights": (["weights"], [3, 1, 1, 1]),
    "Blended.join": (["join"], False),
    "Sampled.dataset": (["datasets", 2, "dataset"], {"type": "file", "path": "web", "split": "test"}),
    "SamplingOverrides.seed": (["datasets", 2, "sampling", "seed"], 4),
    "SamplingOverrides.shuffle": (["datasets", 2, "sampling", "shuffle"], "disabled"),
    "Random.vocab_size": (["datasets", 3, "datasets", 1, "vocab_size"], 100),
    "Random.num_tokens": (["datasets", 3, "datasets", 1, "num_tokens"], 150),
    "Text.source": (["datasets", 3, "datasets", 0, "source"], "web.jsonl"),
    "Text.eos": (["datasets", 3, "datasets", 0, "eos"], False),  # for all that `prepare` takes, which end in shards
}
# These only check, hold other keys, or are accepted and have no effect.
CHANGE_NO_DATA = {
    "num_documents",
    "num_tokens",
    "allow_unmatched",
    "sampling",
    "legacy",
    "gpu",
    "use_loss_masking_spans",
}


def prepare_web(root, records, **options):
    prepared(root / "web", records, keep="id,score", splits="train=3,test=1", overwrite=True, **options)


def join_scores(root, factor, *, cut="b", text="X", mask="a", group_by="id // 2"):
    """The selection is edited too. Other edits can leave its list and all its lengths as they were."""
    write_jsonl(root / "scores.jsonl", [{"id": n, "quality": n * factor % 5} for n in range(len(RECORDS))])
    web = root / "web"
    edits = {"cut": tl.find(web, regex=f"{cut}$"), "replace": [(tl.find(web, " "), text)], "mask": tl.find(web, mask)}
    tl.select(web, root / "scored", join=root / "scores.jsonl", on="id", **edits, group_by=group_by, overwrite=True)


def write_raw(root, name, seed):
    np.random.default_rng(seed).integers(97, 100, 90, np.uint16).tofile(root / f"{name}.bin")
    (np.arange(90) % (seed + 2) > 0).tofile(root / f"{name}.mask")


FILES = {
    "tokens": lambda root: prepare_web(root, [each | {"text": each["text"].upper()} for each in RECORDS]),
    "kept columns": lambda root: prepare_web(root, [each | {"score": 2 - each["score"]} for each in RECORDS]),
    "origins": lambda root: prepare_web(root, [{"text": "", "id": -1, "score": 0}, *RECORDS]),
    "joined scores": lambda root: join_scores(root, 3),
    "a cut": lambda root: join_scores(root, 1, cut="ab"),
    "a replacement": lambda root: join_scores(root, 1, text="Y"),
    "a mask": lambda root: join_scores(root, 1, mask="c"),
    "groups": lambda root: join_scores(root, 1, group_by="id // 3"),
    "a selection's list": lambda root: tl.select(root / "web", root / "scored", where="id > 4", overwrite=True),
    "an excluded list": lambda root: tl.select(root / "web", root / "unwanted", where="id < 9", overwrite=True),
    "another tool's tokens": lambda root: shutil.copy(root / "other.bin", root / "raw.bin"),
    "another tool's mask": lambda root: shutil.copy(root / "other.mask", root / "raw.mask"),
    "raw text": lambda root: write_jsonl(root / "text.jsonl", some_texts(9, seed=8)),
}


def samples_of(data):
    batch = next(iter(tl.Loader(tl.load(data).samples(**RUN, num_samples=STEPS), STEPS)))
    return batch.input_ids.tolist(), batch.targets.tolist()


def state_of(data, stored):
    """A state that loads must be that of a run which has had these very samples."""
    loader = tl.Loader(tl.load(data).samples(**RUN, num_samples=STEPS), 1)
    if not stored.exists():
        list(loader)
        stored.write_text(json.dumps([loader.state_dict(), samples_of(data)]))
    state, seen = json.loads(stored.read_text())
    loader.load_state_dict(state)
    return seen


def selection_of(data, stored):
    if not stored.exists():
        tl.select(data.with_name("scored"), stored, where="quality + score + source_row % 2 > 2")
    tl.verify(stored)
    return tl.load(stored).table().to_pylist(), samples_of(stored)


def steps_found(data, stored):
    return tl.find(data, "ab", out=stored, tokens=16 * STEPS, global_batch_size=1, **RUN).table().to_pylist()


def converted(data, stored):
    tl.convert(data, stored, allow="ignored-weights")
    return documents_of(tl.load(stored)), tl.load(stored).table().to_pylist(), contents(stored).keys()


def exported(data, stored, **run):
    tl.convert(data, stored, format="parquet", allow="ignored-weights", **run)
    return pyarrow.parquet.read_table(stored).to_pylist()


DERIVED = {
    "state": state_of,
    "selection": selection_of,
    "find": steps_found,
    "convert": converted,
    "export": exported,
    "drawn": lambda data, stored: exported(data, stored, tokens=16 * STEPS, **RUN),
}


def write_data(root):
    prepare_web(root, RECORDS)
    join_scores(root, 1)
    for name, documents in (("unwanted", "id < 3"), ("unwanted-too", "id < 12")):
        tl.select(root / "web", root / name, where=documents)
    write_raw(root, "raw", 0)
    write_raw(root, "other", 1)
    write_jsonl(root / "text.jsonl", some_texts(9, seed=7))
    (root / "mix.json").write_text(json.dumps(config()))
    return root


@pytest.fixture
def root(tmp_path):
    return write_data(tmp_path)


def derive_all(root):
    results = {name: derive(root / "mix.json", root / name) for name, derive in DERIVED.items()}
    assert json.dumps(results["state"]) == json.dumps(samples_of(root / "mix.json"))
    return results


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One folder for all changes of the config. Copies would not do: they are other files, so all is refused."""
    root = write_data(tmp_path_factory.mktemp("mutations"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENLOOM_CACHE", str(root / "cache"))
        before = derive_all(root)
    yield root
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENLOOM_CACHE", str(root / "cache"))
        (root / "mix.json").write_text(json.dumps(config()))
        assert derive_all(root) == before, "one case has spoilt what the later ones were to check"


def outcome(derive, data, stored):
    try:
        return derive(data, stored)
    except tl.TokenloomError:
        return "refused"


def check(root, afresh):
    for name, derive in DERIVED.items():
        if (stored := outcome(derive, root / "mix.json", root / name)) != "refused":
            assert stored == derive(root / "mix.json", afresh / name), name


@pytest.mark.parametrize("key", KEYS)
def test_a_changed_key(shared, key, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENLOOM_CACHE", str(shared / "cache"))
    (*path, last), value = KEYS[key]
    entry = changed = config()
    for step in path:
        entry = entry[step]
    entry[last] = value
    (shared / "mix.json").write_text(json.dumps(changed))
    check(shared, tmp_path)


@pytest.mark.parametrize("file", mostly_slow(FILES))
def test_a_changed_file(root, file):
    derive_all(root)
    FILES[file](root)
    (root / "afresh").mkdir()
    check(root, root / "afresh")


def test_nothing_is_refused_if_nothing_has_changed(root):
    before = derive_all(root)
    join_scores(root, 1)
    assert derive_all(root) == before


def test_every_key_of_a_config_is_changed():
    entries = set(typing.get_args(typing.get_args(models.Config)[0])) - {models.ConcatenatedMemmap, models.Legacy}
    inherited = {"type", *models.Entry.model_fields, *TextSettings.model_fields}
    keys = {f"{each.__name__}.{key}" for each in entries for key in each.model_fields.keys() - inherited}
    keys |= {
        f"{each.__name__}.{key}"
        for each in (models.Entry, models.Stage, models.SamplingOverrides)
        for key in each.model_fields
    }
    assert {key.partition(".")[2] for key in keys - KEYS.keys()} <= CHANGE_NO_DATA


def test_a_selection_by_length_outlives_a_move_of_the_raw_text(root):
    tl.select(root / "web", root / "long", where="num_tokens > 20")
    expected = documents_of(tl.load(root / "long"))
    moved = shutil.move(root / "web.jsonl", root / "moved.jsonl")
    tl.prepare(moved, root / "web", tokenizer="bytes", keep="id,score", splits="train=3,test=1", overwrite=True)
    assert documents_of(tl.load(root / "long")) == expected
