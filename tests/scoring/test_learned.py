"""`like`, `learn` and `model`, on texts of invented words whose topics are known."""

import functools
import itertools
import json
import math
import random
import shlex
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from families import GPT2, tokenizer_of
from helpers import prepared, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.datasets.dataset import node_of
from tokenloom.documents import Documents
from tokenloom.scanning import scan
from tokenloom.scoring import examples, fitting, linear_model, tasks
from tokenloom.scoring.linear_model import Ignored, LinearModel, Output

SAMPLE = Path(__file__).parents[1] / "data/formats/model-v1"
LETTERS = {"sea": "abcdef", "law": "ghijkl", "art": "mnopqr"}
SAMPLE_TEXTS = ["abc fed stu cab", "ghi stu lkj hig " * 5]


def text(rng, topic=None, words=30, share=0.3):
    """A `share` of its words are of the topic's letters."""
    return " ".join(
        "".join(rng.choices(LETTERS[topic] if topic and rng.random() < share else "stuvwxyz", k=rng.randint(1, 7)))
        for _ in range(words)
    )


def texts(topic, count, seed=0, **options):
    rng = random.Random(f"{topic} {seed}")
    return [text(rng, topic, **options) for _ in range(count)]


def values(dataset, column="score"):
    return dataset.table([column])[column].to_pylist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    prepared(folder / "data", texts("sea", 20, seed=1) + texts("law", 180, seed=1))
    for topic in ("sea", "law"):
        prepared(folder / topic, texts(topic, 100))
    tl.score(folder / "data", out=folder / "scored", like=folder / "sea", unlike=folder / "law", workers=1)
    return folder


def test_like_gives_probabilities_and_tells_how_it_learned(folder, cli):
    scores = values(tl.load(folder / "scored"))
    assert 0.5 < min(scores[:20]) <= max(scores[:20]) <= 1 and 0 <= min(scores[20:]) <= max(scores[20:]) < 0.5
    arguments = (
        "score",
        folder / "data",
        "--like",
        folder / "sea",
        "--unlike",
        folder / "law",
        "--out",
        folder / "scored",
    )
    report = json.loads(cli(*arguments, "--json").out)["model"]
    assert report["examples"] == {"learned": 160, "held_out": 40, "copies": 0}
    assert report["held_out"] == {"auc": 1, "balanced_accuracy": 1}
    for topic in ("sea", "law"):
        assert all(set(ngram) & set(LETTERS[topic]) for ngram in report["telling"][topic][:5])
    assert "On 40 others that were held out: AUC 1, balanced accuracy 1." in cli(*arguments).out


def test_without_unlike_the_other_side_is_the_data_less_the_good_documents(folder, tmp_path):
    data = prepared(tmp_path / "data", texts("sea", 100) + texts("law", 100) + texts("sea", 5, seed=2))
    scored = tl.score(data, like=folder / "sea")
    assert scored.report["model"]["examples"]["copies"] == 100
    scores = values(scored)
    assert min(scores[:100] + scores[200:]) > max(scores[100:200])


def test_raw_examples_give_the_scores_of_prepared_ones(folder, tmp_path):
    good = write_jsonl(tmp_path / "good.jsonl", [{"body": each} for each in texts("sea", 100)])
    with pytest.raises(tl.TokenloomError, match=r"(?s)takes only `text_field`.*Preparing them says.*body"):
        tl.score(folder / "data", like=good)
    scored = tl.score(folder / "data", like=good, unlike=folder / "law", text_field="body")
    assert values(scored) == values(tl.load(folder / "scored"))
    scored = tl.score(folder / "data", like=texts("sea", 100), unlike=texts("law", 100))
    assert values(scored) == values(tl.load(folder / "scored"))


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    """Only the first 300 documents have values. Returns the dataset, and the truth for the others."""
    rng, records = random.Random(0), []
    for number in range(400):
        topic, grade = "sea" if number % 4 == 0 else rng.choice(["law", "art"]), rng.randrange(6)
        record = {"topic": topic, "is_sea": topic == "sea", "grade": grade, "noise": rng.random(), "tags": [1]}
        records.append(record | {"text": text(rng, topic, share=0.25 + 0.15 * grade), "name": f"n{number}", "one": 1})
    records[1]["topic"], records[2]["topic"] = "rare", ""
    stored = records[:300] + [{"text": each["text"]} for each in records[300:]]
    keep = [key for key in records[0] if key != "text"]
    return prepared(tmp_path_factory.mktemp("labelled") / "data", stored, keep=keep), records[300:]


def test_learn_spreads_numbers_booleans_and_classes(labelled):
    data, truth = labelled
    graded = tl.score(data, learn="grade")
    assert np.abs(np.subtract(values(graded)[300:], [each["grade"] for each in truth])).mean() < 0.6
    assert graded.report["model"]["held_out"]["rank_correlation"] > 0.85
    chances = np.array(values(tl.score(data, learn="is_sea"))[300:])
    assert np.mean((chances > 0.5) == [each["is_sea"] for each in truth]) > 0.95
    with pytest.warns(tl.TokenloomWarning, match='no document gets them: "rare" has 1[.]'):
        named = tl.score(data, learn="topic", name="guess")
    assert np.mean(np.array(values(named, "guess")[300:]) == [each["topic"] for each in truth]) > 0.95
    assert 0.9 < np.mean(values(named, "guess_probability")[300:]) < 1


@pytest.mark.parametrize("name", ["sea", "it's $HOME"])
def test_the_printed_command_keeps_one_class(cli, tmp_path, name):
    records = [{"text": text, "topic": name} for text in texts("sea", 100)]
    records += [{"text": text, "topic": "law"} for text in texts("law", 100)]
    data = prepared(tmp_path / "data", records, keep=["topic"])
    *lines, hint = cli("score", data, "--learn", "topic", "--out", tmp_path / "scored").out.splitlines()
    assert {f"{name} 100", "law 100"} <= {" ".join(line.split()) for line in lines}
    assert ("--where \"score = 'sea'\"" in hint) == (name == "sea")
    assert cli(*shlex.split(hint)[1:]).code == 0
    assert values(tl.load(tmp_path / "scored-chosen"), "topic") == [name] * 100


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("noise", "no better than chance"),
        ("one", "the same for all"),
        ("tags", "numbers, booleans or names of classes"),
        ("name", "more than 256 different texts"),
        ("grades", 'Did you mean "grade"'),
    ],
)
def test_columns_that_cannot_be_learned(labelled, column, message, tmp_path):
    with pytest.raises(tl.TokenloomError, match=message):
        tl.score(labelled[0], out=tmp_path / "out", learn=column)
    assert not (tmp_path / "out").exists()


def test_a_bounded_sample_keeps_a_rare_class_and_its_rarity(tmp_path, monkeypatch):
    rng = random.Random(0)
    flags = [number % 10 == 0 for number in range(2000)]
    records = [{"text": text(rng, "sea", share=0.15 if flag else 0.05), "flag": flag} for flag in flags]
    monkeypatch.setattr(tasks, "MOST_DOCUMENTS", 400)
    scored = tl.score(prepared(tmp_path / "data", records, keep="flag"), learn="flag")
    assert scored.report["model"]["examples"] == {"learned": 320, "held_out": 80, "copies": 0}
    assert 0.05 < np.mean(values(scored)) < 0.16


def test_copies_do_not_count_as_examples(folder):
    with pytest.raises(tl.TokenloomError, match=r'Too few examples.*"like" has 10 \(copies left out: 190\)'):
        tl.score(folder / "data", like=texts("sea", 10) * 20, unlike=folder / "law")


def test_near_copies_do_not_pass_for_quality(folder):
    """A model could remember each text, but there is nothing to learn."""

    def versions(seed):
        return [f"{each} {number}" for each in texts(None, 60, seed) for number in range(5)]

    with pytest.raises(tl.TokenloomError, match="no better than chance"):
        tl.score(folder / "data", like=versions(1), unlike=versions(2))


def test_copies_with_different_labels_stay_on_one_side(folder):
    node = node_of(tl.load(folder / "sea"))
    sources = [tasks.Drawn(node.stream, np.arange(100), np.full(100, label)) for label in (0, 1)]
    is_held_out = examples.examples_of(sources, node.tokenizer).is_held_out
    assert is_held_out[:100].tolist() == is_held_out[100:].tolist() and is_held_out.sum() == 40


def test_length_alone_decides_nothing(folder, tmp_path):
    with pytest.raises(tl.TokenloomError, match="no better than chance"):
        tl.score(folder / "data", like=texts("sea", 300, words=100), unlike=texts("sea", 300, seed=1, words=8))
    sea, law = texts("sea", 1, seed=5)[0] + " ", texts("law", 1, seed=5)[0] + " "
    data = prepared(tmp_path / "data", [sea, sea * 50, law, law * 50])
    scores = values(tl.score(data, like=texts("sea", 100, words=200), unlike=texts("law", 100, words=10)))
    assert scores[0] > 0.5 > scores[2]
    assert scores[1::2] == pytest.approx(scores[::2], abs=0.01)


def test_markers_and_templates_are_not_learned(tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text(
        "SYSTEM: Be helpful.<|endoftext|>"
        "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}<|endoftext|>\n{% endfor %}"
    )
    options = {"tokenizer": tokenizer_of(GPT2)}

    def chats(topic):
        pairs = zip(texts(topic, 100, seed=3, words=10), texts(topic, 100, seed=4, words=10), strict=True)
        records = [
            {"messages": [{"role": "user", "content": f" {a}"}, {"role": "assistant", "content": f" {b}"}]}
            for a, b in pairs
        ]
        return prepared(tmp_path / topic, records, messages_field="messages", chat_template=template, **options)

    lines = [f" {each}" for each in texts("law", 400, words=10)]
    plain = list(map("\n".join, zip(lines[::2], lines[1::2], strict=True)))
    data = prepared(tmp_path / "data", plain[:100], **options)
    unmarked = prepared(tmp_path / "unmarked", plain[100:], eos=False, **options)
    for good in (chats("law"), unmarked):
        with pytest.raises(tl.TokenloomError, match="no better than chance"):
            tl.score(data, like=good)
    telling = tl.score(data, like=chats("sea")).report["model"]["telling"]["sea"]
    assert telling and set("".join(telling)) <= set("abcdef stuvwxyz\n")


def test_excluded_documents_are_not_learned_from(folder):
    sea = tl.load(folder / "sea")
    good = {"type": "file", "path": sea, "stages": [{"from_tokens": 0, "exclude": [sea.select(range(70))]}]}
    with pytest.raises(tl.TokenloomError, match=r"Too few examples.* has 30"):
        tl.score(folder / "data", like=good)


def test_parts_and_workers_share_one_model(folder, tmp_path, monkeypatch):
    fits, fit = [], fitting.fit
    monkeypatch.setattr(fitting, "fit", lambda *arguments: fits.append(1) or fit(*arguments))
    monkeypatch.setattr(scan, "UNIT_TOKENS", 20_000)
    score = functools.partial(
        tl.score, folder / "data", out=tmp_path / "out", like=folder / "sea", unlike=folder / "law"
    )
    assert score(part="2/3", workers=2) is None and score(part="0/3", workers=1) is None
    assert values(score(workers=3)) == values(tl.load(folder / "scored"))
    assert len(fits) == 1
    with pytest.raises(tl.TokenloomError, match="never mixed"):
        score(like=folder / "law", unlike=folder / "sea")


def test_a_stored_model_needs_neither_its_data_nor_scikit_learn(folder, tmp_path):
    shutil.copytree(folder / "scored", tmp_path / "model")
    code = (
        "import sys; sys.modules.update(sklearn=None, scipy=None); import tokenloom as tl;"
        "tl.score(sys.argv[1], out=sys.argv[2], model=sys.argv[3])"
    )
    subprocess.run([sys.executable, "-c", code, folder / "data", tmp_path / "out", tmp_path / "model"], check=True)
    assert values(tl.load(tmp_path / "out")) == values(tl.load(folder / "scored"))


def test_a_model_in_memory_is_applied_and_stored(folder, tmp_path):
    in_memory = tl.score(folder / "data", model=tl.load(folder / "scored"))
    again = tl.score(in_memory, out=tmp_path / "out", model=in_memory, name="again")
    assert values(again, "again") == values(again) == values(tl.load(folder / "scored"))
    assert len(list((tmp_path / "out").rglob("*.model"))) == 2


def test_refusals(folder, tmp_path):
    other = prepared(tmp_path / "other", texts("sea", 3), tokenizer=tokenizer_of(GPT2))
    for options, message in [
        ({"model": folder / "scored"}, "different tokenizer"),
        ({"like": folder / "sea"}, "ids are not those of .* Give `like` the raw text"),
        ({"model": folder / "data"}, "holds no model"),
        ({"unlike": folder / "sea"}, "needs `like`"),
        ({"like": other, "learn": "x"}, "one way at a time"),
    ]:
        with pytest.raises(tl.TokenloomError, match=message):
            tl.score(other, **options)


def test_a_damaged_model_is_noticed(folder, tmp_path):
    tl.score(folder / "data", out=tmp_path / "out", model=folder / "scored")
    (path,) = (tmp_path / "out").glob("*.model")
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    for use in (tl.verify, lambda out: tl.score(folder / "data", model=out)):
        with pytest.raises(tl.TokenloomError, match=r"selection-1\.model: .*its checksum differs"):
            use(tmp_path / "out")
    with pytest.raises(tl.TokenloomError, match="Upgrade tokenloom"):
        LinearModel.from_bytes("model", content.replace(b'"version": 1', b'"version": 2'))
    with pytest.raises(tl.TokenloomError, match="damaged"):
        LinearModel.from_bytes("model", content[:-100])


def by_the_documented_format(content, ids):
    line, _, packed = content.partition(b"\n")
    header, weights = json.loads(line), np.frombuffer(zlib.decompress(packed), "<i2").tolist()
    (output,), half = header["outputs"], 2 ** (header["bits"] - 1)
    size = header["tokenizer"]["vocab_size"]
    stretches = itertools.groupby(ids, lambda each: each not in header["ignored_ids"] and each < size)
    ids = [each for is_text, stretch in stretches if is_text for each in [header["line_break"], *stretch]][1:]
    if not ids:
        return math.nan
    pairs = [half + (a * 0x9E3779B1 + b) * 0x85EBCA6B % 2**32 * half // 2**32 for a, b in itertools.pairwise(ids)]
    mean = sum(weights[each % half] for each in ids) / len(ids) + sum(weights[each] for each in pairs) / (
        len(pairs) or 1
    )
    value = (mean - output["centre"]) * min(len(ids) / 32, 1) * output["scale"] + output["bias"]
    return value if header["kind"] == "number" else 1 / (1 + math.exp(-value))


def test_the_committed_sample_still_scores_alike(tmp_path):
    scores = values(tl.score(prepared(tmp_path / "data", SAMPLE_TEXTS), model=SAMPLE))
    content = (SAMPLE / "selection-1.model").read_bytes()
    assert scores == pytest.approx([by_the_documented_format(content, each.encode()) for each in SAMPLE_TEXTS])
    assert scores[0] > 0.5 > scores[1]


@given(st.lists(st.tuples(st.lists(st.integers(0, 99), max_size=6), st.sampled_from([1, 1, 256, 512])), max_size=6))
def test_scores_match_a_naive_version(runs):
    documents = [ids * times for ids, times in runs]
    weights = np.random.default_rng(0).integers(-32767, 32768, (64, 1)).astype(np.int16)
    tokenizer = {"name": "", "fingerprint": "", "vocab_size": 90}
    model = LinearModel("number", [], tokenizer, Ignored([0, 40], 90, [], 7), weights, [Output(3.0, 0.5, 1.0)], {})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear_model, "_CACHED_WEIGHTS", 1024)
        found = model.predict(Documents.from_lists(documents))[:, 0].tolist()
    assert found == pytest.approx([by_the_documented_format(model.to_bytes(), ids) for ids in documents], nan_ok=True)


def test_the_model_is_found_through_later_selections(folder, tmp_path):
    expected = values(tl.load(folder / "scored"))
    tl.score(folder / "scored", stats=True, out=tmp_path / "measured")
    for derived in (tmp_path / "measured", tl.load(tmp_path / "measured").select([1, 2])):
        assert values(tl.score(folder / "data", model=derived)) == expected
    second = tl.score(folder / "scored", out=tmp_path / "second", like=folder / "law", unlike=folder / "sea", name="b")
    assert values(tl.score(folder / "data", model=tmp_path / "second")) == values(second, "b")
    with pytest.raises(tl.TokenloomError, match=r"several models, which are in \S+second and \S+scored\."):
        tl.score(folder / "data", model=second.select([1]))


def test_each_side_is_told_its_own_copies(folder):
    with pytest.raises(tl.TokenloomError, match=r'"like" has 10 \(copies left out: 10\)'):
        tl.score(folder / "data", like=texts("sea", 10) * 2, unlike=texts("law", 60) * 2)


@pytest.mark.parametrize("name", ["order", 'my "best"'])
def test_the_printed_command_runs_whatever_the_name(cli, folder, tmp_path, name):
    for way, flags in {"upper": ["--model", folder / "scored"], "varied": ["--stats"]}.items():
        hint = cli("score", folder / "data", *flags, "--name", name, "--out", tmp_path / way).out.splitlines()[-1]
        assert cli(*shlex.split(hint)[1:]).code == 0
        assert tl.load(tmp_path / f"{way}-{way}").num_documents > 0
