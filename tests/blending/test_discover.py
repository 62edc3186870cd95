import os
import shlex
import shutil
import subprocess
import sys

import pytest
import yaml
from families import EXPECTED, INTEROP
from helpers import documents_of, prepared, some_texts, texts_of
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.blending import data_path
from tokenloom.blending.discover import reweight
from tokenloom.datasets.dataset import node_of


@pytest.fixture
def tree(tmp_path):
    prepared(tmp_path / "tree/code", ["c" * 99] * 1)
    prepared(tmp_path / "tree/web/en", ["e" * 99] * 6, shard_size=250)
    prepared(tmp_path / "tree/web/v1.5", ["v" * 99] * 3, format="fast-llm")
    return tmp_path / "tree"


def test_the_blend_mirrors_the_tree_and_moves_with_it(tree, tmp_path_factory, cli):
    outcome = cli("discover", tree, "--out", tree.parent / "mixes/blend.yaml")
    assert ["web", "4", "900", "90.00%"] in [line.split() for line in outcome.out.splitlines()]
    config = yaml.safe_load((tree.parent / "mixes/blend.yaml").read_text())["config"]
    assert config["weights"] == [100, 900] and config["datasets"][1]["weights"] == [600, 300]
    moved = shutil.move(tree.parent, tmp_path_factory.mktemp("elsewhere") / "moved")
    assert "".join(text[0] for text in texts_of(moved / "mixes/blend.yaml")) == "ceeeeeevvv"
    assert len(tl.load(moved / "mixes/blend.yaml").samples(111)) == 9


def test_the_same_blend_as_fast_llm_discovers(tmp_path):
    tl.discover(INTEROP / "fast_llm_current/discovery", tmp_path / "ours.yaml", ignore=["skipped"])

    def shape(node):
        return (
            node["path"].partition("discovery/")[2]
            if "path" in node
            else [*map(shape, node["datasets"]), node["weights"]]
        )

    theirs = yaml.safe_load((INTEROP / "fast_llm_current/discovery/discovered.yaml").read_text())
    assert shape(yaml.safe_load((tmp_path / "ours.yaml").read_text())["config"]) == shape(theirs)


def test_links_and_patterns(tree):
    os.symlink(tree, tree / "web/loop")
    os.symlink(tree / "self", tree / "self")
    os.symlink(tree / "code", tree / "zz")
    os.symlink(next(tree.rglob("*.fast_llm_dataset")), tree / "web/again.fast_llm_dataset")
    assert tl.discover(tree)["tree"][0]["tokens"] == 1000
    ignored = ["web/e*", "*.fast_llm_dataset"]
    assert tl.discover(tree, ignore=ignored)["tree"][0]["tokens"] == 100


def test_held_out_shards_stay_out(tmp_path):
    ours = prepared(tmp_path / "tree/web", some_texts(50), splits="train=3,validation=1")
    prepared(tmp_path / "tree/test", ["held out by its folder"])
    for name in ("pile_val_text", "latest_interval_text"):
        (tmp_path / f"tree/{name}.npy").write_bytes(name.encode() + b"!")
    for split, extra in [("train", "latest_interval_text"), ("validation", "pile_val_text")]:
        found = tl.discover(tmp_path / "tree", tmp_path / "blend.yaml", split=split, dtype="uint8")
        assert texts_of(tmp_path / "blend.yaml") == [*texts_of(ours, split=split), extra]
        assert len(found["left_out"]) == 3
    assert tl.discover(tmp_path / "tree", split="all", dtype="uint8")["num_shards"] == 5


@pytest.mark.parametrize("folder", ["fast_llm_current/splits", "fast_llm_2025/v2_yaml_splits"])
@pytest.mark.parametrize("split", ["training", "validation", "test"])
def test_held_out_documents_inside_shards_stay_out(tmp_path, folder, split):
    tl.discover(INTEROP / folder, tmp_path / "blend.yaml", split=split)
    tool, name = folder.split("/")
    resolved = EXPECTED[tool]["configs"][f"{name}/fast_llm_config_{split}.yaml"]["resolved"]
    ranges = [each for leaf in resolved.get("blend", [resolved]) for each in leaf["ranges"]]
    expected = [d["tokens"] for shard, a, b in ranges for d in EXPECTED[tool]["shards"][shard]["documents"][a:b]]
    assert documents_of(tl.load(tmp_path / "blend.yaml")) == expected


@pytest.mark.parametrize("lost", ["code/*.idx", "code/*.bin", "code/*.tokenloom.json", "code/tokenloom.json"])
def test_an_unfinished_shard_is_named_or_skipped(tree, lost):
    next(tree.glob(lost)).unlink()
    with pytest.raises(tl.TokenloomError, match=r'tree/code.*`on_error="skip"`'):
        tl.discover(tree)
    found = tl.discover(tree, on_error="skip")
    assert found["tree"][0]["tokens"] == 900 and len(found["left_out"]) == 1


def test_reweighting_resolves_to_plain_weights(tree):
    def shares(**options):
        tl.discover(tree, tree / "blend.yaml", **options)
        return [each["share"] for each in tl.plan(tree / "blend.yaml", tokens=2000, seq_len=1)["sources"]]

    assert shares(temperature=2) == [0.25, 0.75]
    with pytest.raises(tl.TokenloomError, match="has only one"):
        tl.discover(tree / "code", temperature=2)
    assert shares(temperature=2, max_epochs=4, tokens="2k") == [0.2, 0.8]
    with pytest.raises(tl.TokenloomError, match="fall short"):
        shares(max_epochs=1, tokens="2k")


@given(st.lists(st.integers(1, 10**12), min_size=1, max_size=8), st.floats(0.3, 100), st.floats(0.01, 1))
def test_capped_shares_sum_to_one_and_keep_the_temperature_below_the_cap(sizes, temperature, fill):
    budget = max(int(3 * sum(sizes) * fill), 1)
    shares = reweight(sizes, temperature, 3, budget) or [size / sum(sizes) for size in sizes]
    epochs = [share * budget / size for share, size in zip(shares, sizes, strict=True)]
    assert sum(shares) == pytest.approx(1) and max(epochs) <= 3 + 1e-9
    free = [
        share / size ** (1 / temperature) for share, size, n in zip(shares, sizes, epochs, strict=True) if n < 2.999
    ]
    assert free == pytest.approx(free[:1] * len(free), rel=1e-3, abs=0)


def test_megatrons_list(tree, cli):
    assert "tokenloom convert" in cli("discover", tree, "--data-path").err
    words = shlex.split(cli("discover", tree, "--ignore", "v1.5", "--data-path").out)
    assert [float(word) for word in words[::2]] == pytest.approx(
        [tl.load(word).num_tokens / 700 for word in words[1::2]]
    )
    assert tl.load(words).num_tokens == 700


def test_held_out_data_does_not_slip_in(tmp_path):
    old = shutil.copytree(INTEROP / "fast_llm_2025/v2_yaml_splits", tmp_path / "g/a_shards")
    (tmp_path / "g/configs").mkdir()
    for config in old.glob("*.yaml"):
        (tmp_path / "g/configs" / config.name).write_text(config.read_text().replace("path: ", "path: ../a_shards/"))
        config.unlink()
    prepared(tmp_path / "g/validation/train-mix", ["held out"])
    os.symlink(tmp_path / "g/validation", tmp_path / "g/eval")
    both = prepared(tmp_path / "both", some_texts(20), splits="train=1,test=1")
    tl.convert(both / "test.yaml", tmp_path / "g/converted")
    assert tl.discover(tmp_path / "g")["tree"][0]["documents"] == 38
    (old / "lost_text_document.bin").write_bytes(bytes(8))
    with pytest.raises(tl.TokenloomError, match="unfinished"):
        tl.discover(tmp_path / "g", dtype="uint16")


def test_a_file_of_the_users_is_not_replaced(tree):
    (tree / "mine.yaml").write_text("mine")
    tl.discover(tree, tree / "edited.yaml")
    (tree / "edited.yaml").write_text((tree / "edited.yaml").read_text().replace("[100,", "[5,"))
    for name in ("mine.yaml", "edited.yaml", "code/train.yaml"):
        with pytest.raises(tl.TokenloomError, match="did not write it"):
            tl.discover(tree, tree / name)


@pytest.mark.parametrize("name", ["~", "~root", "null", "a: b #c", "1e3"])
def test_a_folder_of_any_name_loads_from_the_blend(tmp_path, name):
    prepared(tmp_path / "plain", ["a"])
    (tmp_path / "plain").rename(tmp_path / name)
    prepared(tmp_path / "~z", ["b"])
    tl.discover(tmp_path, tmp_path / "blend.yaml")
    assert texts_of(tmp_path / "blend.yaml") == ["a", "b"]
    assert tl.discover(tmp_path, ignore=["~z/train*"])["num_shards"] == 1


def test_neox_labels_are_not_tokens(tmp_path):
    shard = prepared(tmp_path / "made", ["text"]) / "train-000000-00000"
    (tmp_path / "neox").mkdir()
    for name in ("chat_text_document", "chat_text_label_document", "chat_label_document", "chat_reward_document"):
        for suffix in (".bin", ".idx"):
            shutil.copy(shard.with_suffix(suffix), tmp_path / "neox" / (name + suffix))
    with pytest.raises(tl.TokenloomError, match="GPT-NeoX's labels"):
        tl.discover(tmp_path / "neox")
    assert tl.discover(tmp_path / "neox", ignore=["*_label_*", "*_reward_*"])["num_shards"] == 1
    found = tl.discover(tmp_path / "neox", on_error="skip")
    assert found["data_path"] == ["1", str(tmp_path / "neox/chat_text_document")]
    assert ["GPT-NeoX" in why for why in found["left_out"].values()] == [True] * 3


def test_a_selection_is_listed_as_left_out(tree):
    tl.select(tree / "web/en", tree / "good", where="document < 3")
    found = tl.discover(tree)
    assert found["tree"][0]["tokens"] == 1000 and found["left_out"][str(tree / "good")].startswith("a selection")


def test_megatrons_list_survives_the_shell(tmp_path):
    prepared(tmp_path / "tree/données(v2)'s[1]$x", ["text"])
    script = 'printf "%s\\n" $("$0" -m tokenloom discover "$1" --data-path)'
    words = subprocess.check_output(["sh", "-c", script, sys.executable, tmp_path / "tree"], text=True).splitlines()
    assert words == ["1", str(tmp_path / "tree/données(v2)'s[1]$x/train-000000-00000")]


def test_a_path_that_the_shell_would_split_is_refused_and_a_link_mends_it(tmp_path, cli):
    prepared(tmp_path / "my data/web", ["text"])
    outcome = cli("discover", tmp_path / "my data", "--data-path")
    assert outcome.code and not outcome.out and "through a link" in outcome.err
    os.symlink(tmp_path / "my data", tmp_path / "plain")
    assert texts_of(cli("discover", tmp_path / "plain", "--data-path").out.split()) == ["text"]


def test_a_blend_that_megatron_would_refuse_is_told(tree, cli, monkeypatch):
    assert not cli("discover", tree, "--ignore", "v1.5", "--data-path").err
    monkeypatch.setattr(data_path, "_TOO_MANY_DATASETS", 2)
    assert "refuses a blend of 2 datasets" in cli("discover", tree, "--ignore", "v1.5", "--data-path").err


@pytest.mark.parametrize("command", ["discover", "plan"])
def test_masked_shards_are_not_listed_for_megatron(tmp_path, cli, command):
    chat = prepared(tmp_path / "chat", [{"q": "a", "r": "b"}], prompt_field="q", completion_field="r")
    outcome = cli(command, chat, "--data-path")
    assert outcome.code and not outcome.out and f"ignore the loss mask of {chat}/" in outcome.err


def test_the_list_of_a_weighted_blend(tree):
    code, web = (node_of(tl.load(tree / name)).stream for name in ("code", "web/en"))
    words = data_path.data_path_of([(0.25, code), (0.75, web), (0, web.slice(0, 1))])
    shares = [0.25, *(0.75 * tl.load(word).num_tokens / 600 for word in words[3::2])]
    assert list(map(float, words[::2])) == pytest.approx(shares)
    for part in (web.slice(0, 1), web.select([1, 0])):
        with pytest.raises(tl.TokenloomError, match="tokenloom convert"):
            data_path.data_path_of([(1, part)])


def test_a_shard_that_is_gone_from_its_folder_is_listed(tree):
    for path in (tree / "web/en").glob("train-000001-00000.*"):
        path.unlink()
    assert list(tl.discover(tree)["left_out"]) == [str(tree / "web/en/train-000001-00000")]
