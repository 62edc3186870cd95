"""What a config says about a run: exclusions, names, weights by name, and settings of one member."""

import json
import shutil

import numpy as np
import pytest
import yaml
from helpers import EOS, prepared
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import tokenloom as tl
from tokenloom.datasets.dataset import node_of

FOLDERS = {"web/en": "w", "code/en": "c", "books": "b"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Each folder is written in its own letter. In each, a few documents hold the mark "!"."""
    root = tmp_path_factory.mktemp("steering")
    for name, letter in FOLDERS.items():
        texts = ["!" * (5 + n % 3) if n % 10 == 1 else letter * (4 + n) for n in range(40)]
        prepared(root / name, texts, splits="train=0.8,validation=0.2", shard_size="600B")
    return root


def blend(root, weights, names=FOLDERS, **more):
    members = [{"type": "file", "path": str(root / name)} for name in names]
    return {"type": "blended", "datasets": members, "weights": weights, **more}


def inputs_of(config):
    loader = tl.Loader(tl.load(config).samples(8, num_samples=1200), 1200)
    return next(iter(loader)).input_ids


def marked(dataset):
    return [n for n in range(dataset.num_documents) if dataset.document(n)[0] == ord("!")]


@pytest.mark.parametrize("kind", ["weighted", "joined", "folder"])
def test_a_config_can_exclude_what_was_found_in_that_very_config(root, tmp_path, kind):
    config = {"weighted": blend(root, [3, 2, 1]), "joined": blend(root, None)}.get(kind)
    config = config or {"type": "file", "path": str(root / "books")}
    (tmp_path / "mix.json").write_text(json.dumps(config))
    before = inputs_of(tmp_path / "mix.json")
    tl.select(tmp_path / "mix.json", tmp_path / "takedown", where=f"document in {marked(tl.load(config))}")
    (tmp_path / "mix.json").write_text(
        json.dumps(config | {"stages": [{"from_tokens": 4000, "exclude": ["takedown"]}]})
    )
    after = inputs_of(tmp_path / "mix.json")
    assert np.array_equal(after[:500], before[:500])
    assert (before[500:] == ord("!")).any() and not (after[500:] == ord("!")).any()
    assert set(before[before != after].tolist()) <= {ord("!"), EOS}
    # A selection of the config keeps the exclusion, even when it takes the place of the excluded one.
    everything = tl.select(tmp_path / "mix.json", tmp_path / "all")
    assert not (inputs_of(everything)[500:] == ord("!")).any()
    assert tl.select(tmp_path / "mix.json", tmp_path / "takedown", where="false", overwrite=True).num_documents == 0


def test_an_exclusion_from_the_start_holds_through_a_slice(root):
    books = tl.load(root / "books")
    inner = {"type": "file", "path": books, "stages": [{"from_tokens": 0, "exclude": books.select(marked(books))}]}
    assert ord("!") in inputs_of(books) and ord("!") not in inputs_of({"type": "slice", "end": 0.9, "dataset": inner})
    with pytest.raises(tl.TokenloomError, match="no shard in common"):
        tl.load(inner | {"path": root / "web/en"})


def test_weights_by_name_are_the_same_as_in_order(root):
    named = [{"from_tokens": 800, "weights": {"books": 2, "code/en": 1}}]
    listed = [{"from_tokens": 800, "weights": [0, 1, 2]}]
    assert np.array_equal(
        inputs_of(blend(root, {"code/en": 1, str(root / "web/en"): 3}, stages=named)),
        inputs_of(blend(root, [3, 1], stages=listed)),
    )


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"weights": {"en": 1}}, 'Write "web/en" or "code/en"'),
        ({"weights": {"boks": 1}}, 'weights: no member is named "boks". Did you mean "books"'),
        ({"weights": {"web/en": 1, "books": 1}}, 'no weights name the member "code/en"'),
        ({"weights": {"books": -1}}, "greater than or equal to 0"),
        ({"stages": [{"from_tokens": 5}]}, r'stages\[0\]: a stage needs "weights", "exclude" or both'),
        ({"stages": [{"from_tokens": 5, "exclude": ["nowhere"]}]}, r"stages\[0\].exclude: .*nowhere"),
    ],
)
def test_slips_in_weights_and_stages_are_named(root, more, message):
    with pytest.raises(tl.TokenloomError, match=message):
        tl.load(blend(root, [1, 1, 1]) | more)


@pytest.mark.parametrize("split", ["train", "validation"])
@pytest.mark.parametrize("weights", [[1, 2, 3], None])
def test_names_tell_folders_apart(root, split, weights):
    samples = tl.load(blend(root, weights), split=split).samples(8)
    assert samples.source_names == (list(FOLDERS) if weights else ["dataset"])
    pieces = [piece for index in range(min(len(samples), 80)) for piece in samples.locate(index)]
    assert {(piece.dataset, piece.source) for piece in pieces} == {(n, f"{root / n}.jsonl") for n in FOLDERS}


def test_names_are_unique_whatever_clashes(root, tmp_path):
    books = {"type": "file", "path": root / "books"}
    members = [books, books | {"split": "validation"}, books | {"overlong": "drop"}]
    for outer, inner in [("a", "web/en"), ("b", "code/en")]:
        members.append(blend(root, [1], [inner], name=outer, join=False))
        members[-1]["datasets"] = [{"type": "slice", "name": "x", "end": 0.5, "dataset": members[-1]["datasets"][0]}]
    samples = tl.load({"type": "blended", "datasets": members, "weights": [1] * 5}).samples(8, packing="best_fit")
    assert samples.source_names == ["books", "books (validation)", "books (2)", "a", "b"]
    tl.select(blend(root, [1, 2, 3]), tmp_path / "all")
    assert tl.load(tmp_path / "all").samples(8).source_names == list(FOLDERS)


def test_a_joined_source_knows_its_members_and_their_repeats(root, tmp_path):
    def members_of(config):
        return [[(each.name, each.copies) for each in source] for source in node_of(tl.load(config)).joined_members()]

    assert members_of(blend(root, None, ["books"] * 6 + ["web/en"])) == [[("books", 6), ("en", 1)]]
    assert members_of(blend(root, [1, 2, 3])) == [[], [], []]
    tl.discover(root, out=tmp_path / "all.yaml")
    assert members_of(tmp_path / "all.yaml") == [[(name, 1) for name in sorted(FOLDERS)]]


def test_overlong_holds_for_one_member(root):
    config = blend(root, [1, 1], ["web/en", "books"])
    config["datasets"][0]["overlong"] = "drop"
    rows = tl.load(config).samples(15, packing="best_fit", num_samples=400)[:]
    longest = {letter: (rows == ord(letter)).sum(axis=1).max() for letter in "wb"}
    assert longest["b"] == 16 and 0 < longest["w"] < 16


def byte_level(path, *added):
    vocabulary = {symbol: n for n, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary | {"Ã©": 256}, [("Ã", "©")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.add_tokens(list(added))
    tokenizer.save(str(path))
    return {"tokenizer": path, "eos_token": "<eos>"}


def test_a_tokenizer_that_appends_tokens_blends_with_its_base(tmp_path):
    for name, added in {"base": [], "more": ["<tool>"], "other": ["<call>"]}.items():
        prepared(tmp_path / name, ["é<tool>"], **byte_level(tmp_path / f"{name}.json", *added))
    both = tl.load(blend(tmp_path, [1, 1], ["base", "more"]))
    assert both.document(1).tolist() == [256, 258, 257] and both.decode([256, 258]) == "é<tool>"
    assert [both.token_bytes[both.document(n)].sum() for n in (0, 1)] == [len("é<tool>".encode())] * 2
    with pytest.raises(tl.TokenloomError, match="different tokenizer"):
        tl.load(blend(tmp_path, [1, 1, 1], ["base", "more", "other"]))


def test_a_text_entry_can_be_a_parent_after_the_cache_is_cleared(root, tmp_path):
    shutil.copy(root / "books.jsonl", tmp_path)
    (tmp_path / "mix.yaml").write_text(yaml.safe_dump({"type": "text", "source": "books.jsonl", "tokenizer": "bytes"}))
    tl.select(tmp_path / "mix.yaml", tmp_path / "some", where="source_row = 3")
    tl.cache(clear=True)
    assert tl.load(tmp_path / "some").document(0).tolist() == [*b"bbbbbb", EOS]
