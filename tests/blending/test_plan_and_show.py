import json
import warnings

import pytest
from helpers import prepared, some_texts

import tokenloom as tl
from tokenloom.blending import plan as plan_module


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("plans")
    prepared(root / "web", some_texts(120, tag="w"), shard_size="2kB")
    prepared(root / "code", some_texts(40, 1, tag="c"))
    return root


def entries(root, *names):
    return [{"type": "file", "path": str(root / name)} for name in names]


def test_the_members_of_a_joined_source_and_their_repeats_are_counted(root, tmp_path, cli):
    config = tmp_path / "joined.json"
    config.write_text(json.dumps({"type": "concatenated", "datasets": entries(root, "web", *["code"] * 6)}))
    web, code = (tl.load(root / name).num_tokens for name in ("web", "code"))
    (source,) = tl.plan(config, seq_len=1)["sources"]
    members = [(each["name"], each["copies"], each["epochs"]) for each in source["members"]]
    assert members == [("web", 1, 1), ("code", 6, 6)]
    assert [each["tokens_drawn"] for each in source["members"]] == pytest.approx([web, 6 * code], abs=1)
    assert source["epochs"] == pytest.approx((web + 6 * code) / (web + code))
    outcome = cli("plan", config, "--seq-len", 8)
    assert "  code (listed 6 times)" in outcome.out and '"code" is repeated heavily: 6.0 epochs' in outcome.err
    assert tl.plan(root / "web", seq_len=8)["sources"][0]["members"] == []


def test_a_selection_is_planned_by_its_own_size(root):
    web = tl.load(root / "web")
    config = {"type": "blended", "datasets": [web.select(range(10)), *entries(root, "code")], "weights": [1, 1]}
    size = sum(len(web.document(n)) for n in range(10))
    chosen = tl.plan(config, tokens=8000, seq_len=8, packing="concat")["sources"][0]
    assert (chosen["documents"], chosen["tokens"], chosen["epochs"]) == (10, size, 500 / ((size - 1) // 8))


def test_the_estimate_of_excluded_tokens_is_near_the_count(root, monkeypatch):
    web = tl.load(root / "web")
    stages = [
        {"from_tokens": "50k", "exclude": [web.select(range(30))]},
        {"from_tokens": "120k", "exclude": [web.select(range(20, 60))], "weights": [1, 3]},
    ]
    config = {"type": "blended", "datasets": entries(root, "web", "code"), "weights": [3, 1], "stages": stages}
    counted = tl.plan(config, tokens="400k", seq_len=16)
    assert tl.plan(config, tokens="1.4T", seq_len=16)["excluded_tokens_are_estimated"]
    monkeypatch.setattr(plan_module, "_MOST_TRACED_DRAWS", 0)
    estimated = tl.plan(config, tokens="400k", seq_len=16)
    assert estimated["excluded_tokens_are_estimated"] and not counted["excluded_tokens_are_estimated"]
    assert estimated["excluded_tokens"] == pytest.approx(counted["excluded_tokens"], rel=0.02)
    assert [each["excluded_tokens"] > 0 for each in counted["sources"]] == [True, False]
    assert "The stage from 50K tokens is never reached." in tl.plan(config, tokens="9k", seq_len=16)["warnings"]


def test_a_document_is_shown_with_its_columns_and_evidence(tmp_path, cli):
    records = [{"text": text, "url": f"\x1b[2J{n}", "score": n / 2} for n, text in enumerate(["one", "two", "one"])]
    folder = prepared(tmp_path / "kept", records, keep="url,score")
    ((piece,),) = (row["pieces"] for row in json.loads(cli("show", folder, "--document", 1, "--json").out))
    assert piece["columns"] == {"url": "\x1b[2J1", "score": 0.5} and (piece["index"], piece["row"]) == (1, 2)
    assert piece["text"] == [{"text": "two<eos>", "trained": True}]
    tl.duplicates(folder, exact=True, out=tmp_path / "copies")
    printed = cli("show", tmp_path / "copies", "--document", 0).out
    assert all(part in printed for part in ("duplicate_of: 0", "parent_document: 2", "score: 1.0", "kept.jsonl:3"))
    assert "\x1b" not in printed and "there are 3 documents" in cli("show", folder, "--document", 3).err


def test_a_set_smaller_than_a_row_is_shown_whole_with_token_bounds(tmp_path, cli):
    folder = prepared(
        tmp_path / "few", [{"q": "é?", "a": "no"}, {"q": "Q", "a": "A"}], prompt_field="q", completion_field="a"
    )
    printed = cli("show", folder, "--mark-tokens").out
    assert "\\xc3│\\xa9│?│⟦n│o│<eos>│⟧" in printed and "Q│⟦A│<eos>│⟧" in printed


def test_the_flags_of_a_run_give_its_samples(root, cli):
    flags = ["--seq-len", 8, "--max-seq-len", 32, "--shuffle-documents", "--global-batch-size", "0:2,0.1k:5"]
    rows = json.loads(cli("show", root / "web", *flags, "--step", 9, "--mark-tokens", "--json").out)
    samples = tl.load(root / "web").samples(8, max_seq_len=32, shuffle="documents")
    ids = [[each for piece in row["pieces"] for part in piece["text"] for each in part["ids"]] for row in rows]
    assert ids == samples[24:29].tolist()
    assert "0:64,10B:512" in cli("show", root / "web", "--seq-len", 8, "--global-batch-size", "many").err


@pytest.mark.parametrize(("content", "message"), [("PK\x03", "not JSON"), ('{"loader": {}}', "not a loader state")])
def test_a_file_that_is_no_state_is_named(root, tmp_path, cli, content, message):
    (tmp_path / "run.pt").write_text(content)
    error = cli("show", root / "web", "--state", tmp_path / "run.pt").err
    assert "run.pt" in error and message in error


def test_the_data_path_gives_megatron_the_blends_weights(root, tmp_path, cli):
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import get_blend_from_list

    config = {"type": "blended", "datasets": entries(root, "web", "code"), "weights": [1, 3]}
    (tmp_path / "mix.json").write_text(json.dumps(config))
    prefixes, weights = get_blend_from_list(cli("plan", tmp_path / "mix.json", "--data-path").out.split())
    sizes = [sum(map(len, IndexedDataset(prefix)[:])) for prefix in prefixes]
    assert len(prefixes) > 2 and weights == pytest.approx([*(size / sum(sizes[:-1]) / 4 for size in sizes[:-1]), 0.75])
    for refused in (config | {"stages": [{"from_tokens": 99, "weights": [1, 1]}]}, tl.load(root / "web").select([3])):
        with pytest.raises(tl.TokenloomError, match="tokenloom convert"):
            tl.plan(refused, data_path=True)


def test_repeats_are_counted_across_sources_and_selections(root, tmp_path, cli):
    web = tl.load(root / "web")
    tl.select(web, out=tmp_path / "up", where="document >= 20 and document < 30", repeat=3)
    first_half = {"type": "slice", "dataset": entries(root, "web")[0], "begin": 0, "end": 0.5}
    members = [*entries(root, "web"), first_half, *entries(tmp_path, "up"), *entries(root, "code")]
    config = tmp_path / "mix.json"
    sizes = [tl.load(member).num_tokens - 1 for member in members]
    config.write_text(json.dumps({"type": "blended", "datasets": members, "weights": sizes, "join": False}))
    planned = tl.plan(config, seq_len=1, tokens=2 * sum(sizes))
    assert [each["epochs"] for each in planned["sources"]] == [2] * 4
    assert [tuple(each.values()) for each in planned["repeats"]] == [(2, 60 + 40), (4, 50), (10, 10)]
    outcome = cli("plan", config, "--seq-len", 1, "--tokens", 2 * sum(sizes), "--shuffle-documents")
    assert "160 distinct" in outcome.out and "10 document(s) are repeated heavily: up to 10.0" in outcome.err
    assert "distinct" not in cli("plan", root / "web", "--seq-len", 8).out


def test_show_says_how_to_get_the_state_out_of_a_checkpoint(root, tmp_path, cli, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    loader = tl.Loader(tl.load(root / "web").samples(8, seed=5), 2)
    torch.save({"model": torch.zeros(3), "loader": loader.state_dict()}, "last.pt")
    refusal = cli("show", root / "web", "--state", "last.pt").err
    assert "torch checkpoint" in refusal and "is a folder" in cli("show", root / "web", "--state", tmp_path).err
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        exec(refusal.splitlines()[-1], {"json": json, "torch": torch})
    assert tl.show(root / "web", state="loader.json") == tl.show(root / "web", seq_len=8, seed=5, global_batch_size=2)
