"""The oracle is the same commands, run by hand on the other data."""

import contextlib
import functools
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import pytest
from helpers import documents_of, prepared, some_texts, write_jsonl
from local_ray import local_ray

import tokenloom as tl
from tokenloom.scanning import scan
from tokenloom.scoring import stats
from tokenloom.storage.files import LocalStore

FORMATS = Path(__file__).parents[1] / "data/formats"
OLD, NEW = some_texts(40, seed=1, longest=200), some_texts(8, seed=2, longest=200)
LONGEST = sorted(OLD, key=len)[-6:]
# The new month has copies and near copies of old documents, which only a comparison of the two finds.
NEW += [*LONGEST[:2], *(f"{text} more" for text in LONGEST[2:4])]
OLD += LONGEST[4:]


def records(texts):
    return [{"text": text, "id": len(text) % 7} for text in texts]


def vowels(texts):
    return [sum(map(text.count, "aeiou")) / (len(text) + 1) for text in texts]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    top = tmp_path_factory.mktemp("rebuild")
    (top / "crawl").mkdir()
    prepared(top / "crawl/june", records(OLD), keep="id", shard_size=2500)
    prepared(top / "crawl/july", records(NEW), keep="id")
    tl.discover(top / "crawl", top / "all.yaml")
    write_jsonl(top / "test.jsonl", [{"text": text} for text in (LONGEST[5], max(NEW[:8], key=len))])
    (top / "extra.csv").write_text("id,extra\n" + "".join(f"{n},{n % 3}\n" for n in range(7)))
    shutil.copytree(FORMATS / "model-v1", top / "model")
    with contextlib.chdir(top):
        curate("crawl/june", "first")
    return top


@pytest.fixture(autouse=True)
def _in_a_copy(corpus, tmp_path, monkeypatch):
    shutil.copytree(corpus, tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def scanned(monkeypatch):
    """Lists how many documents each batch of a scan has."""
    counts, rows_of = [], scan._Work._rows_of
    monkeypatch.setattr(scan._Work, "_rows_of", lambda *given: counts.append(len(given[1][0])) or rows_of(*given))
    return counts


def curate(data, into):
    """The near duplicates are sought after a percentile, so other old documents reach them once the data grows."""
    tl.score(data, out=f"{into}/scored", model="model")
    tl.select(f"{into}/scored", f"{into}/upper", where="percentile(score) >= 0.2")
    tl.duplicates(f"{into}/upper", out=f"{into}/copies", threshold=0.6, best="score")
    tl.leaks(f"{into}/upper", "test.jsonl", words=4, out=f"{into}/leaked")
    tl.find(data, ["ab", "-e"], regex="d.d", out=f"{into}/hits")
    without = [f"{into}/{name}" for name in ("copies", "leaked", "hits")]
    return tl.select(
        f"{into}/upper", f"{into}/clean", without=without, join="extra.csv", on="id", repeat="1 + extra / 2"
    )


def files_in(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != "lock"}


def all_scanned():
    """By the four scans of `first`."""
    return 2 * len(OLD) + 2 * tl.load("first/upper").num_documents


def seen(dataset):
    dataset = tl.load(dataset)
    samples = dataset.samples(16, seed=3)
    return documents_of(dataset), dataset.table().to_pydict(), [samples[n].tolist() for n in range(len(samples))]


def assert_same_steps(rebuilt, by_hand):
    assert seen(rebuilt) == seen(f"{by_hand}/clean")
    for step in Path(rebuilt, "steps").iterdir():
        assert tl.load(step).table() == tl.load(f"{by_hand}/{step.name}").table(), step
        assert tl.load(step).num_documents


def test_on_more_data_it_equals_the_commands_by_hand_and_scans_only_what_is_new(scanned):
    curate("all.yaml", "by-hand")
    before = files_in("first")
    scanned.clear()
    tl.rebuild("first/clean", "second", on="all.yaml")
    assert_same_steps("second", "by-hand")
    assert files_in("first") == before

    def texts(path):
        dataset = tl.load(path)
        return list(zip(*dataset.table(["source_file", "source_row"]).to_pydict().values(), strict=True))

    newly_upper = set(texts("by-hand/upper")) - set(texts("first/upper"))
    assert sum(scanned) == 2 * len(NEW) + 2 * len(newly_upper)

    # The next month, nothing is left of the first.
    shutil.rmtree("first")
    shutil.rmtree("model")
    scanned.clear()
    tl.rebuild("second", "third")
    assert_same_steps("third", "by-hand")
    assert not scanned


@pytest.mark.slow
def test_work_that_is_dropped_or_damaged_is_done_again(scanned):
    whole = all_scanned()
    shutil.rmtree("first/scored/work-1")
    for file in Path("first").glob("*/work-1/*"):
        file.write_bytes(file.read_bytes().replace(b"scanned", b"scunned"))
    shutil.rmtree("first/hits")
    scanned.clear()
    tl.rebuild("first/clean", "second")
    assert seen("second") == seen("first/clean") and sum(scanned) == whole
    scanned.clear()
    tl.rebuild("second", "third", reuse=False, keep_work=False)
    assert sum(scanned) == whole and not list(Path("third").rglob("work-*"))


def test_reuse_holds_for_repeats_and_any_order_and_only_for_the_same_question(scanned):
    june = tl.load("crawl/june")
    tl.find(june.select([5, 5, 30, 2, 41, 30]), "a", out="some")
    mixed = june.select([41, 0, 2, 2, 30, 1, 5])
    scanned.clear()
    reused = tl.find(mixed, "a", reuse="some")
    assert scanned == [2] and reused.table() == tl.find(mixed, "a").table()
    assert tl.find(mixed, "b", reuse="some").table() == tl.find(mixed, "b").table()
    with pytest.raises(tl.TokenloomError, match="holds no selection"):
        tl.find(mixed, "a", reuse="crawl")


def test_the_printed_chain_and_the_plan_can_be_pasted(cli):
    odd = "it's $(touch hacked) `x`\n\t\x1b[0m\\!"
    tl.find("crawl/june", [odd, "-a", "abc"], ids=[[98, 99, 99], [0]], ignore_case=True, out="-hits here")
    where = "source_name <> 'a\"b' and id > 0"
    tl.select("crawl/june", "clean", where=where, without="-hits here", join="extra.csv", on=["id"], tokens=500, seed=4)
    expected = seen("clean"), tl.load("-hits here").table()

    def paste(text):
        script = f"tokenloom() {{ printf '%s\\0' \"$@\"; printf '\\1'; }}\n{text}"
        printed = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout.decode()
        for line in printed.split("\1")[:-1]:
            assert cli(*line.split("\0")[:-1]).code == 0

    plan = cli("rebuild", "clean", "--out", "again", "--dry-run").out
    assert not Path("again").exists()
    paste(plan)
    assert seen("again") == expected[0]
    chain = cli("info", "clean").out.split("\n\n")[1]
    assert f"found {len(expected[1])} of {len(OLD)} documents" in chain and "\x1b" not in chain
    shutil.rmtree("clean")
    shutil.rmtree("-hits here")
    paste(chain)
    assert (seen("clean"), tl.load("-hits here").table()) == expected and not Path("hacked").exists()


def test_steps_that_were_only_in_memory_and_a_function_given_by_name(scanned):
    def curated(data, out, function=vowels):
        scored = tl.score(data, function, name="v")
        return tl.select(scored, out, where="v > 0.02", without=tl.duplicates(scored))

    curated(tl.load("crawl/june"), "clean")
    with pytest.raises(tl.TokenloomError, match=r"functions=\{'vowels'"):
        tl.rebuild("clean", "second", on="all.yaml")
    assert not Path("second").exists()
    second = tl.rebuild("clean", "second", on=tl.load("all.yaml"), functions={"vowels": vowels})
    assert seen(second) == seen(curated("all.yaml", "by-hand"))
    scanned.clear()
    assert seen(tl.rebuild("second", "third", functions={"v": vowels})) == seen(second) and not scanned

    def lengths(texts):
        return [len(text) / 1000 for text in texts]

    changed = tl.rebuild("third", "fourth", functions={"vowels": lengths})
    assert seen(changed) == seen(curated("all.yaml", "by-lengths", lengths))


@pytest.mark.slow
def test_a_learned_model_is_applied_and_not_learned_again():
    good, bad = ([f"{kind} {text}" for text in some_texts(80, longest=300)] for kind in ("good", "bad"))
    first = tl.score("crawl/june", out="scored", like=good, unlike=[text[::-1] for text in bad])
    again = tl.rebuild("scored", "second", on="all.yaml")
    assert again.table() == tl.score("all.yaml", model=first).table()
    tl.select("scored", "upper", where="score > 0")
    tl.score("crawl/june", out="scored", model="model", overwrite=True)
    with pytest.raises(tl.TokenloomError, match="no longer holds the model"):
        tl.rebuild("upper", "third")


def test_all_that_cannot_be_repeated_is_named_before_any_work():
    june = tl.load("crawl/june")
    tl.leaks(june, [LONGEST], words=4, out="leaked")
    tl.select(june.select([1, 2, 3, 4]), "clean", without="leaked", join="extra.csv", on="id")
    Path("extra.csv").unlink()
    with pytest.raises(tl.TokenloomError) as refusal:
        tl.rebuild("clean", "again")
    assert all(
        each in str(refusal.value) for each in ("list of numbers", "list in memory", "extra.csv, which is missing")
    )
    with pytest.raises(tl.TokenloomError, match="recorded no step"):
        tl.rebuild(FORMATS / "selection-v1", "again")
    with pytest.raises(tl.TokenloomError, match="no selection"):
        tl.rebuild("crawl/june", "again")
    assert not Path("again").exists()


@pytest.mark.parametrize("out", ["a/clean", "a/clean/new", "a", "a/hits", "test.jsonl", "model"])
def test_it_never_writes_over_what_it_reads_or_what_is_not_its_own(out):
    tl.select("crawl/june", "a/clean", without=tl.find("crawl/june", "ab", out="a/hits"))
    before = files_in(".")
    with pytest.raises(tl.TokenloomError, match="`out`"):
        tl.rebuild("a/clean", out)
    assert files_in(".") == before


@pytest.mark.slow
def test_copies_sought_in_more_than_the_root_must_cover_the_new_data():
    tl.select("crawl/june", "clean", without=tl.duplicates("all.yaml", out="copies"))
    prepared(Path("crawl/august"), records(OLD[:5]), keep="id")
    both = {"type": "concatenated", "datasets": [tl.load("crawl/june"), tl.load("crawl/august")]}
    with pytest.raises(tl.TokenloomError, match="Add the new data to it"):
        tl.rebuild("clean", "again", on=both)
    Path("all.yaml").unlink()
    tl.discover("crawl", "all.yaml")
    with pytest.warns(tl.TokenloomWarning, match="all.yaml has other documents"):
        again = tl.rebuild("clean", "again", on=both)
    assert seen(again) == seen(tl.select(both, without=tl.duplicates("all.yaml")))


def test_a_side_search_that_misses_new_data_is_told_when_the_root_was_edited_in_place():
    Path("now.yaml").write_text("type: file\npath: crawl/june\n")
    tl.select("now.yaml", "clean", cut=tl.find("all.yaml", "ab"))
    tl.select("all.yaml", "partly", cut=tl.find("crawl/july", "ab"))
    prepared(Path("crawl/august"), records(OLD[:5]), keep="id")
    tl.discover("crawl", "next.yaml")
    shutil.copy("next.yaml", "now.yaml")
    with pytest.raises(tl.TokenloomError, match="Add the new data to it"):
        tl.rebuild("clean", "again", on="now.yaml")
    with pytest.warns(tl.TokenloomWarning, match="crawl/july again, which covers only a part"):
        tl.rebuild("partly", "again", on="now.yaml")


@pytest.mark.parametrize("how", [{"where": "document != 3"}, {"join": "marks.csv", "on": "document=n"}])
def test_numbers_of_documents_are_not_applied_to_other_data(how):
    Path("marks.csv").write_text("n,mark\n3,1\n")
    first = tl.select("crawl/june", "clean", **how)
    with pytest.raises(tl.TokenloomError, match="the same numbers mean other documents"):
        tl.rebuild("clean", "again", on="all.yaml")
    assert seen(tl.rebuild("clean", "again", on="crawl/june")) == seen(first)


def test_what_the_root_excluded_does_not_come_back():
    tl.select("crawl/june", "takedown", where="source_row = 7")
    for name, path in (("old", "crawl/june"), ("new", "all.yaml")):
        Path(f"{name}.yaml").write_text(f"type: file\npath: {path}\nstages: [{{from_tokens: 0, exclude: [takedown]}}]")
    tl.select("old.yaml", "clean")
    with pytest.raises(tl.TokenloomError, match=r"bring back 1 document that old\.yaml excluded"):
        tl.rebuild("clean", "again", on="all.yaml")
    assert seen(tl.rebuild("clean", "again", on="new.yaml")) == seen(tl.select("new.yaml"))


def test_without_other_data_an_edited_config_changes_nothing():
    first = tl.select("all.yaml", "clean", without=tl.find("all.yaml", "ab"))
    Path("all.yaml").write_text("type: file\npath: crawl/july\n")
    assert tl.verify("clean")["selections"] == 1
    assert seen(tl.rebuild("clean", "second")) == seen(first)


def test_verify_names_the_stale_step_and_rebuild_mends_it(cli):
    shutil.rmtree("first/hits")
    assert tl.verify("first/clean")["missing_inputs"] == 1
    write_jsonl(Path("test.jsonl"), [{"text": LONGEST[4]}])
    assert "first/leaked (leaks): test.jsonl has other content" in cli("verify", "first/clean").err
    shutil.rmtree("crawl/june")
    prepared(Path("crawl/june"), records(OLD[3:]), keep="id")
    assert "first/scored (score): crawl/june has other documents" in cli("verify", "first/clean").err
    outcome = cli("rebuild", "first/clean", "--out", "second")
    assert "crawl/june has other documents" in outcome.err and outcome.out.endswith("Wrote second\n")
    assert seen("second") == seen(curate("crawl/june", "by-hand")) and tl.verify("second")


@pytest.mark.slow
def test_it_goes_on_after_a_failure_and_in_parts(scanned, monkeypatch):
    whole = all_scanned()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tokenloom.leakage.leaks._conclude", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        tl.rebuild("first/clean", "second", reuse=False)
    assert seen(tl.rebuild("first/clean", "second", reuse=False)) == seen("first/clean") and sum(scanned) == whole
    before = files_in("second")
    tl.rebuild("first/clean", "second")
    with pytest.raises(tl.TokenloomError, match="overwrite"):
        tl.rebuild("first/clean", "second", on="all.yaml")
    assert files_in("second") == before
    tl.rebuild("first/clean", "second", on="all.yaml", overwrite=True)
    monkeypatch.setattr(scan, "UNIT_TOKENS", 12_000)
    parts = (tl.rebuild("first/clean", "parts", on="all.yaml", part=f"{n % 2}/2") for n in range(10))
    assert next(parts) is None and seen(next(filter(None, parts))) == seen("second")


@pytest.mark.slow
def test_folders_move_together_or_leave_a_benchmark_behind(tmp_path, monkeypatch):
    expected = seen("first/clean")
    bucket = f"memory://{tmp_path.name}"
    for name, data in files_in(".").items():
        if name != "test.jsonl":
            fsspec.filesystem("memory").pipe(f"{bucket}/{name}", data)
            Path(name).unlink()
    again = tl.rebuild(f"{bucket}/first/clean", f"{bucket}/second")
    assert documents_of(again) == expected[0] and tl.verify(f"{bucket}/second")
    assert list(files_in(".")) == ["test.jsonl"]


@pytest.mark.parametrize(
    "url, recorded",
    [
        ("https://me:p@ss@host/a.csv?X-Amz-Signature=1", "https://host/a.csv"),
        ("https://token@host/a@b", "https://host/a@b"),
        ("sftp://me:pass@host:22/a?.csv", "sftp://host:22/a?.csv"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("hf://org/name@main", "hf://org/name@main"),
    ],
)
def test_a_url_loses_its_credentials_alone(url, recorded):
    assert tl.storage.without_credentials(url) == recorded


def test_no_credential_is_stored(tmp_path):
    bucket = f"memory://me:hunter2@{tmp_path.name}"
    for name in ("test.jsonl", "extra.csv"):
        fsspec.filesystem("memory").pipe(f"{bucket}/{name}", Path(name).read_bytes())
    tl.leaks("crawl/june", f"{bucket}/test.jsonl", words=4, out="out/leaked")
    tl.select("crawl/june", "out/clean", without="out/leaked", join=f"{bucket}/extra.csv", on="id")
    assert [name for name, data in files_in("out").items() if b"hunter2" in data] == []
    assert "hunter2" not in json.dumps([tl.info("out/clean"), tl.load("out/leaked").table().to_pydict()])
    tl.prepare("crawl/july.jsonl", f"{bucket}/july", tokenizer="bytes")
    with pytest.raises(tl.TokenloomError, match="in the same store"):
        tl.select(f"{bucket}/july", "out/refused")
    tl.select(f"{bucket}/july", f"{bucket}/all")
    again = tl.rebuild(f"{bucket}/all", f"{bucket}/again")
    assert "hunter2" not in json.dumps(tl.info(again)["chain"])
    assert b"hunter2" not in tl.storage.read_bytes(f"{bucket}/again/tokenloom.selection.json")


def test_a_report_shows_the_chain_and_hides_what_was_sought_if_it_quotes_nothing():
    tl.select("crawl/june", "clean", without=tl.find("crawl/june", "<b>secret", out="hits"))
    tl.report("clean", "shown.html")
    tl.report("clean", "hidden.html", examples=0)
    assert "tokenloom find crawl/june &#39;&lt;b&gt;secret&#39; --out hits" in Path("shown.html").read_text()
    assert "secret" not in Path("hidden.html").read_text()


def test_statistics_are_reused_but_for_the_prior_which_the_new_data_moves(monkeypatch):
    before = tl.score("crawl/june", out="stats", stats=True).table(["token_prior"])[0].to_pylist()
    by_hand, counts, count = tl.score("all.yaml", stats=True).table(), [], stats._Kernel.__call__
    monkeypatch.setattr(stats._Kernel, "__call__", lambda *given: counts.append(len(given[1][0])) or count(*given))
    assert tl.rebuild("stats", "again", on="all.yaml").table() == by_hand and counts == [len(NEW)]
    assert not set(before) & set(by_hand["token_prior"].to_pylist())


@pytest.mark.slow
def test_held_out_splits_and_searches_across_them_follow_the_root():
    def curated(data, into):
        tl.select(data, f"{into}/some", where="id > 0")
        tl.duplicates(f"{into}/some", split="all", out=f"{into}/copies", key="id + num_tokens // 20")
        tl.leaks(
            f"{into}/some", data, against_split="validation", words=2, common=50, threshold=0.1, out=f"{into}/leaked"
        )
        tl.select(f"{into}/some", f"{into}/clean", without=[f"{into}/copies", f"{into}/leaked"])

    for name, texts in (("old", OLD), ("new", OLD + NEW)):
        prepared(Path(name), records(texts), keep="id", splits="train=0.7,validation=0.3")
        curated(name, f"from-{name}")
    tl.rebuild("from-old/clean", "again", on="new")
    assert sorted(path.name for path in Path("again/steps").iterdir()) == ["copies", "leaked", "some"]
    assert_same_steps("again", "from-new")
    held_out = [tl.load(each, split="validation").table() for each in ("again", "from-new/clean", "from-old/clean")]
    assert held_out[0] == held_out[1] != held_out[2] and tl.verify("again")


def test_cuts_replacements_masks_and_joined_documents(scanned, cli):
    footer = "\nall rights reserved, and then some more\nwrite to a1@b.org"

    def curated(data, into):
        tl.duplicates(data, passages=True, min_tokens=20, split="all", out=f"{into}/repeats")
        tl.find(data, regex=r"\w+@\w+", split="all", out=f"{into}/mail")
        tl.select(data, f"{into}/cut", cut=f"{into}/repeats", replace=[(f"{into}/mail", "<a=b>")])
        tl.find(f"{into}/cut", ["<a=b>", "ab"], split="all", out=f"{into}/hits")
        tl.select(f"{into}/cut", f"{into}/joined", mask=f"{into}/hits", group_by="if(id < 2, id, null)")
        tl.score(f"{into}/joined", model="model", out=f"{into}/scored")
        tl.select(f"{into}/scored", f"{into}/clean", order_by="score desc")

    for name, texts in (("old", OLD[:20]), ("new", NEW[:6])):
        texts = [text + footer * (n % 3 == 0) for n, text in enumerate(texts)]
        prepared(Path(name), records(texts), keep="id", splits="train=0.8,validation=0.2")
    # The new data comes first, so the copy of the footer that stays is now another.
    Path("both.yaml").write_text("{type: blended, datasets: [{type: file, path: new}, {type: file, path: old}]}")
    curated("old", "from-old")
    scanned.clear()
    curated("both.yaml", "from-both")
    by_hand = sum(scanned)
    scanned.clear()
    outcome = cli("rebuild", "from-old/clean", "--on", "both.yaml", "--out", "again")
    assert "--replace 'again/steps/mail=<a=b>'" in outcome.out and 0 < sum(scanned) < by_hand * 0.6
    assert_same_steps("again", "from-both")
    assert [step["name"] for step in tl.info("again/steps/hits")["chain"]] == ["repeats", "mail", "cut", "hits"]
    for split in ("train", "validation"):
        ours, theirs = (tl.load(each, split=split) for each in ("again", "from-both/clean"))
        masks = [[each.loss_mask(n).tolist() for n in range(each.num_documents)] for each in (ours, theirs)]
        assert documents_of(ours) == documents_of(theirs) and masks[0] == masks[1]


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_a_folder_that_the_same_command_finishes(tmp_path, monkeypatch):
    kills, publish = [], LocalStore.publish

    def keep_what_a_kill_would_leave(*given):
        kills.append(shutil.copytree("second", tmp_path / f"kill-{len(kills)}"))
        publish(*given)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "publish", keep_what_a_kill_would_leave)
        tl.rebuild("first/clean", "second", on="all.yaml", workers=1)
    expected = files_in("second")
    assert len(kills) > 30
    for killed in kills:
        shutil.rmtree("second")
        killed.rename("second")
        tl.rebuild("first/clean", "second", on="all.yaml", workers=1)
        assert files_in("second") == expected, killed.name


@pytest.mark.slow
def test_parts_that_run_together_and_ray_give_the_same_result(monkeypatch):
    expected = seen(tl.rebuild("first/clean", "second", on="all.yaml"))
    monkeypatch.setattr(scan, "UNIT_TOKENS", 12_000)
    rebuild = functools.partial(tl.rebuild, "first/clean", on="all.yaml")
    with ThreadPoolExecutor(3) as pool:
        parts = list(pool.map(lambda n: rebuild("parts", part=f"{n}/3", together=True), range(3)))
    assert all(seen(each) == expected for each in parts)
    with local_ray(1):
        assert seen(rebuild("ray", engine="ray")) == expected


def test_functions_that_share_a_name_go_by_their_folders():
    odd = tl.score("crawl/june", lambda texts: [len(text) % 2 for text in texts])
    long = tl.score("crawl/june", lambda texts: [len(text) // 150 for text in texts])
    first = tl.select("crawl/june", "clean", without=[tl.select(each, where="score > 0") for each in (odd, long)])
    with pytest.raises(tl.TokenloomError, match=r"(?s)'step-1'.*'step-3'"):
        tl.rebuild("clean", "again", functions={"score": vowels})
    functions = {
        "step-1": lambda texts: [len(text) % 2 for text in texts],
        "step-3": lambda texts: [len(text) // 150 for text in texts],
    }
    assert seen(tl.rebuild("clean", "again", functions=functions)) == seen(first)


def test_a_config_gives_the_validation_split_that_was_the_benchmark():
    for name, texts in (("old", OLD), ("new", NEW + OLD)):
        prepared(Path(name), records(texts), splits="train=0.7,validation=0.3", split_by="id")
    Path("both.yaml").write_text("{type: concatenated, datasets: [{type: file, path: old}, {type: file, path: new}]}")
    how = {"words": 2, "common": 50, "threshold": 0.1}
    tl.leaks("old", "old", against_split="validation", out="leaked", **how)
    by_hand = tl.leaks("both.yaml", tl.load("both.yaml", split="validation"), **how)
    assert documents_of(tl.rebuild("leaked", "again", on="both.yaml")) == documents_of(by_hand) != []


def test_a_state_stays_that_of_the_run_on_the_old_data():
    loader = tl.Loader(tl.load("crawl/june").samples(64), global_batch_size=4)
    next(iter(loader))
    Path("state.json").write_text(json.dumps(loader.state_dict()))
    rest = tl.select("crawl/june", "rest", state="state.json", where="seen = 0")
    assert rest.num_documents < len(OLD)
    expected = documents_of(rest) + documents_of(tl.load("crawl/july"))
    again = tl.rebuild("rest", "again", on="all.yaml")
    assert sorted(documents_of(again)) == sorted(expected)
    assert documents_of(tl.rebuild("again", "third", on="all.yaml")) == documents_of(again)


def test_a_model_for_another_tokenizer_is_named_before_any_work():
    prepared(Path("letters"), ["ab"], tokenizer=tl.Vocabulary(["a", "b"]), eos=False)
    with pytest.raises(tl.TokenloomError, match=r"nothing was written:\s+The model in first/scored was learned on"):
        tl.rebuild("first/scored", "again", on="letters", dry_run=True)


def test_a_mended_function_goes_on_only_if_that_is_allowed(monkeypatch):
    monkeypatch.setattr(scan, "UNIT_TOKENS", 11_000)
    tl.select(tl.score("crawl/june", vowels, "scored", allow="changed-function"), "clean", where="score > 0")
    rebuild = functools.partial(tl.rebuild, "clean", "again")
    with pytest.raises(tl.TokenloomError, match="ZeroDivisionError"):
        rebuild(functions={"vowels": lambda texts: vowels(texts) if OLD[39] not in texts else 1 / 0})
    with pytest.raises(tl.TokenloomError, match="unfinished rebuild"):
        tl.load("again")
    with pytest.raises(tl.TokenloomError, match="values of another function"):
        rebuild(functions={"vowels": vowels})
    assert seen(rebuild(functions={"vowels": vowels}, allow="changed-function")) == seen("clean")


def test_the_stored_sample_is_rebuilt():
    sample = FORMATS / "selection-v2-splits"
    assert documents_of(tl.rebuild(sample, "again")) == documents_of(tl.load(sample))
