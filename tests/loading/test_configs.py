import json
import shutil

import jsonschema
import numpy as np
import pytest
import yaml
from families import GPT2, INTEROP, tokenizer_of
from helpers import prepared, some_texts, texts_of
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.config import blend_file, reading

SIZES = {"a": 200, "b": 60, "c": 7}
SHARD = "train-000000-00000"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Three folders, each written in its own letter so that any sample shows its source."""
    root = tmp_path_factory.mktemp("configs")
    for name, count in SIZES.items():
        prepared(root / name, [f"{name * 3}{n}{name * 4}" for n in range(count)])
    return root


def blend(root, names, weights, **more):
    members = [{"type": "file", "path": str(root / name)} for name in names]
    return {"type": "blended", "datasets": members, "weights": weights, **more}


def by_source(samples):
    rows = samples[:]
    return {name: rows[(rows == ord(name)).any(axis=1)].tolist() for name in SIZES}


def test_each_source_gives_its_own_order_at_its_own_share(root):
    drawn = by_source(tl.load(blend(root, "abc", [4, 3, 1])).samples(8, seed=2, num_samples=800))
    for name, count in zip("abc", [400, 300, 100], strict=True):
        assert drawn[name] == tl.load(root / name).samples(8, seed=2, num_samples=count)[:].tolist()


def test_nested_blends_flatten(root):
    nested = {
        "type": "blended",
        "weights": [0.5, 0.5],
        "datasets": [blend(root, "a", [7]), blend(root, "bc", [0.3, 0.1])],
    }
    flat = tl.load(blend(root, "abc", [4, 3, 1]))
    assert np.array_equal(tl.load(nested).samples(8)[:], flat.samples(8)[:])
    members = [tl.load(root / name) for name in "abc"]
    assert len(flat.samples(8)) == sum(len(member.samples(8)) for member in members)
    assert flat.num_tokens == sum(member.num_tokens for member in members)
    assert flat.document(200).tolist() == members[1].document(0).tolist()


def test_weights_that_follow_tokens_join(root):
    sizes = [tl.load(root / name).num_tokens for name in "abc"]
    shares = [size / sum(sizes) for size in sizes]
    joined = tl.load({"type": "concatenated", "datasets": blend(root, "abc", None)["datasets"]}).samples(100)[:]
    for weights in (sizes, shares, None):
        assert np.array_equal(tl.load(blend(root, "abc", weights)).samples(100)[:], joined)
    with pytest.raises(tl.TokenloomError, match='"c" has 63 tokens'):
        tl.load(blend(root, "abc", sizes, join=False)).samples(100)
    with pytest.raises(tl.TokenloomError, match="join: false"):
        tl.load(blend(root, "abc", sizes, stages=[{"from_tokens": 9, "weights": [1, 1, 1]}]))


def test_pieces_carry_the_name_that_the_config_gives(root):
    named, plain = blend(root, "ab", None)["datasets"]
    config = {"type": "blended", "name": "both", "datasets": [named | {"name": "web"}, plain]}
    samples = tl.load(config).samples(8, shuffle=False)
    assert [samples.locate(index)[0].dataset for index in (0, -1)] == ["web", "b"]


def test_weight_zero_and_a_source_listed_twice(root, tmp_path):
    alone = tl.load(root / "a").samples(100)[:]
    assert np.array_equal(tl.load(blend(root, "ca", [0, 1])).samples(100)[:], alone)
    assert np.array_equal(
        tl.load(blend(root, ["a", shutil.copytree(root / "a", tmp_path / "copy")], [1, 2])).samples(100)[:], alone
    )


def test_any_nesting_with_a_meaning(root):
    inner = {"type": "slice", "begin": 0.5, "dataset": blend(root, "bc", None)}
    config = {"type": "slice", "end": 0.5, "dataset": {"type": "concatenated", "datasets": [inner, inner]}}
    assert texts_of(config) == (texts_of(root / "b") + texts_of(root / "c"))[34:]
    with pytest.raises(tl.TokenloomError, match="Slice or concatenate its members"):
        tl.load({"type": "slice", "dataset": blend(root, "ab", [1, 1])})


def test_sampled_overrides_the_caller(root):
    def sampled(**sampling):
        return tl.load({"type": "sampled", "sampling": sampling, "dataset": blend(root, "c", [1])})

    plain = tl.load(root / "c")
    assert np.array_equal(sampled(seed=7).samples(4, seed=1)[:], plain.samples(4, seed=7)[:])
    assert np.array_equal(sampled(shuffle="disabled").samples(4)[:], plain.samples(4, shuffle=False)[:])
    late = sampled(shuffle="skip_first_epoch").samples(4, num_samples=30)
    assert np.array_equal(late[:15], plain.samples(4, shuffle=False)[:])
    assert np.array_equal(late[15:], plain.samples(4, num_samples=30)[15:])


def test_random():
    rows = tl.load({"type": "random", "vocab_size": 10}).samples(999, num_samples=100)[:]
    assert np.abs(np.bincount(rows.ravel(), minlength=10) - 10_000).max() < 500
    with pytest.raises(tl.TokenloomError, match="vocab_size"):
        tl.load({"type": "random"}).samples(8)[0]


def test_megatron_lists(root, monkeypatch, tmp_path):
    monkeypatch.chdir(root)
    expected = tl.load(blend(root, "ab", [3, 1])).samples(8)[:]
    (tmp_path / "list.txt").write_text(f"3 a/{SHARD}\r\n1 b/{SHARD}\r\n", "utf-8-sig")
    (tmp_path / "splits.json").write_text(json.dumps({"train": f"3 a/{SHARD} 1 b/{SHARD}", "valid": [f"c/{SHARD}"]}))
    lists = [f"0.75 a/{SHARD} 0.25 b/{SHARD}", [3, f"a/{SHARD}", 1, root / "b" / SHARD]]
    for given_ in (*lists, tmp_path / "list.txt", tmp_path / "splits.json"):
        assert np.array_equal(tl.load(given_).samples(8)[:], expected)
    assert tl.load(tmp_path / "splits.json", split="validation").num_documents == 7
    assert len(tl.plan([f"a/{SHARD}", f"b/{SHARD}"], seq_len=8)["sources"]) == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_in_a_moved_tree(root, tmp_path, encoding):
    moved = shutil.copytree(root, tmp_path / "moved")
    (moved / "mixes").mkdir()
    text = """
type: blended
datasets: [{type: file, path: ../a/train.yaml}, {type: file, path: ../b}]
weights: [3e9, 1e9]

stages: [{from_tokens: 1e9, weights: [1, 1]}]
"""
    (moved / "mixes/MIX.YAML").write_text(text, encoding, newline="\r\n")
    assert np.array_equal(
        tl.load(moved / "mixes/MIX.YAML").samples(8)[:], tl.load(blend(root, "ab", [3, 1])).samples(8)[:]
    )


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
FAULTS = {
    "type: blendd": 'bad.yaml: unknown type "blendd". Did you mean "blended"',
    "{type: blended, datasets: [{type: memmap, pth: x}]}": r'datasets\[0\].pth: unknown key. Did you mean "path"',
    "config: {type: slice, dataset: {type: fim}}": "config.dataset: Fill-in-the-middle is not supported",
    "type: streaming": "not supported",
    "{type: blended, datasets: [{type: random}], weights: [-1]}": r"weights\[0\]: .*greater than or equal to 0",
    "{type: blended, datasets: [{type: random}], weights: [true]}": r"weights\[0\]: expected a number",
    "{type: blended, datasets: [{type: random}], weights: [1, 2]}": "2 entries for 1 datasets",
    "{type: blended, datasets: [{type: random}], weights: [0]}": "all 0",
    "{type: blended, datasets: [{type: random}], stages: [{from_token: 1}]}": r"stages\[0\].from_token: .*mean",
    "{type: sampled, dataset: {type: random}, sampling: {sed: 1}}": 'sampling.sed: .*"seed"',
    "{type: slice, begin: 0.5, end: 0.5, dataset: {type: random}}": "is none",
    "{type: slice, dataset: {type: memmap, path: a/train-000000-0000}}": f'bad.yaml, dataset: .*mean "{SHARD}"',
    f"{{type: memmap, path: a/{SHARD}, num_tokens: 5}}": "num_tokens is recorded as 5",
    "{type: file, path: bad.yaml}": "includes itself",
    "{type: memmap, path: x, path: y}": 'line 1: the key "path" stands twice',
    "path: x": '"type" is missing',
    "": "not a dataset config",
    "type: memmap\n  path: [": "line 2: malformed YAML",
    "!!python/object/apply:os.getcwd []": "malformed YAML",
    "config: {type: random}\nmetadata: {tokenloom_version: 99}": "Upgrade tokenloom",
    "&a {type: slice, dataset: *a}": "nested more than",
    "[" * 100_000: "nested more than",
    "a: " + "[" * 100_000: "line 1: .* nest",
    BOMB: "aliases are expanded",
    MERGE_BOMB: "aliases are expanded",
}


@pytest.mark.parametrize("text", FAULTS, ids=range(len(FAULTS)))
def test_faults_are_named(root, text):
    (root / "bad.yaml").write_text(text)
    with pytest.raises(tl.TokenloomError, match=FAULTS[text]) as raised:
        tl.load(root / "bad.yaml")
    assert str(raised.value).startswith(str(root / "bad.yaml"))


@pytest.mark.parametrize(("copies", "levels", "message"), [(10, 12, "more than 1,000,000"), (1, 300, "nested more")])
def test_includes_that_multiply_or_never_end(tmp_path, copies, levels, message):
    (tmp_path / "0.yaml").write_text("type: random")
    for level in range(levels):
        members = [{"type": "file", "path": f"{level}.yaml"}] * copies
        (tmp_path / f"{level + 1}.yaml").write_text(json.dumps({"type": "concatenated", "datasets": members}))
    with pytest.raises(tl.TokenloomError, match=message):
        tl.load(tmp_path / f"{levels}.yaml")


def test_a_split_that_cannot_be_picked_and_mixed_tokenizers_are_refused(root, tmp_path):
    with pytest.raises(tl.TokenloomError, match="has no splits"):
        tl.load(root / "a/train.yaml", split="validation")
    both = prepared(tmp_path / "both", some_texts(20), splits="train=1,test=1")
    assert texts_of(blend(root, [both], [1]), split="test") == texts_of(both, split="test")
    with pytest.raises(tl.TokenloomError, match="has no splits"):
        tl.load(blend(root, [both, "a/train.yaml"], [1, 1]), split="test")
    other = prepared(tmp_path / "other", some_texts(3), tokenizer=tokenizer_of(GPT2))
    for config in (blend(root, ["a", other], [1, 1]), list(map(str, INTEROP.glob("datatrove/uint*/*.ds")))):
        with pytest.raises(tl.TokenloomError, match="different tokenizer"):
            tl.load(config)


def test_the_schema_takes_real_configs_and_refuses_slips(cli):
    validator = jsonschema.Draft202012Validator(json.loads(cli("schema").out))
    assert all(validator.is_valid(yaml.safe_load(path.read_text())) for path in INTEROP.rglob("*.yaml"))
    assert not validator.is_valid({"type": "memmap", "pth": "x"})


@given(
    st.text(st.characters(codec="utf-8"), min_size=1) | st.sampled_from(["no", "1e9", "~", "007", "a: b"]),
    st.floats(0, 1e20),
)
def test_what_we_write_is_read_back_by_us_and_by_pyyaml(name, weight):
    tree = blend_file.ShardTree.blend(
        [blend_file.ShardTree(1, 1, f"/data/{name}"), blend_file.ShardTree(1, 1, "/data/b", shares=(0, 0.5))], name
    )
    tree.weights = [weight, 1]
    text = blend_file.config_bytes(tree, "/data/a.yaml").decode()
    assert yaml.safe_load(text)["config"] == reading.parse(text, "a.yaml")["config"] == tree.to_config("/data")


def test_plan_counts_what_the_samples_draw(root, tmp_path, cli):
    config = blend(root, "abc", [3, 1, 0], stages=[{"from_tokens": "2k", "weights": [0, 1, 0.25]}])
    (tmp_path / "mix.json").write_text(json.dumps(config))
    planned = json.loads(cli("plan", tmp_path / "mix.json", "--tokens", "8k", "--seq-len", 8, "--json").out)
    drawn = by_source(tl.load(config).samples(8, num_samples=1000))
    assert {each["name"]: each["tokens_drawn"] for each in planned["sources"]} == {n: 8 * len(drawn[n]) for n in drawn}
    assert planned["sources"][2]["epochs"] == 150 / 7
    outcome = cli("plan", tmp_path / "mix.json", "--tokens", "8k", "--seq-len", 8, "--plot", tmp_path / "mix.png")
    assert "from 2K" in outcome.out and '"c" is repeated heavily: 21.4' in outcome.err
    assert (tmp_path / "mix.png").read_bytes().startswith(b"\x89PNG")
    assert '"c" is never drawn.' in tl.plan(config, tokens=1000, seq_len=8)["warnings"]
