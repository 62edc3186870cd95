"""KTO's bad answers reach no other training unasked."""

import subprocess
import sys

import pytest
from families import GPT2
from helpers import prepared

import tokenloom as tl

ANSWERS = {"prompt_field": "prompt", "completion_field": "completion"}


def labelled(path, labels, field="label", **options):
    records = [{"prompt": f"q{n}", "completion": "a", field: label} for n, label in enumerate(labels)]
    return prepared(path, records, **{"keep": field, "shard_size": 150} | ANSWERS | options)


def uses(data, out, **allow):
    yield lambda: tl.load(data).samples(8, **allow)
    yield lambda: tl.load(data).to_dataset("sft", **allow)
    yield lambda: tl.plan(data, seq_len=8, **allow)
    yield lambda: tl.convert(data, out, tokens=32, seq_len=8, overwrite=True, **allow)


def excluding(path, selection, from_tokens):
    stages = [{"from_tokens": from_tokens, "exclude": [str(selection)]}]
    return {"type": "file", "path": str(path), "stages": stages}


@pytest.mark.parametrize(
    ("field", "good", "bad"), [("label", True, False), ("label", 1, 0), ("kto_tag", "True", "False")]
)
def test_training_stops_until_only_good_answers_are_left(tmp_path, field, good, bad):
    data, out = labelled(tmp_path / "data", [good] * 6 + [bad, good, bad], field), tmp_path / "out"
    condition = f"{field}::boolean is not false"
    for use in uses(data, out):
        with pytest.raises(tl.TokenloomError, match=f'2 answers .*kto.* select --where "{condition}"'):
            use()
    tl.select(data, tmp_path / "good", where=condition)
    tl.select(data, tmp_path / "bad", without=tmp_path / "good")
    left = [tmp_path / "good", excluding(data, tmp_path / "bad", 0)]
    for use in [*uses(left[0], out), *uses(left[1], out), *uses(data, out, allow="bad-answers")]:
        assert use()
    with pytest.raises(tl.TokenloomError, match="2 answers"):
        tl.load(excluding(data, tmp_path / "bad", 16)).samples(8)


@pytest.mark.parametrize(("field", "labels"), [("label", ["True", "false"]), ("kto_tag", [1, 0])])
def test_following_the_advice_keeps_ktos_labels_and_the_data_that_has_none(tmp_path, field, labels):
    data = labelled(tmp_path / "data", labels, field, tokenizer=GPT2)
    assert list(tl.load(data).to_dataset("kto")["label"]) == [True, False]
    chats = prepared(tmp_path / "chats", [{"prompt": "q", "completion": "a"}], tokenizer=GPT2, **ANSWERS)
    both = tl.load(
        {"type": "concatenated", "datasets": [{"type": "file", "path": str(each)} for each in (chats, data)]}
    )
    with pytest.raises(tl.TokenloomError) as refusal:
        both.to_dataset()
    condition = str(refusal.value).split('--where "')[1].split('"')[0]
    assert len(tl.select(both, where=condition).to_dataset()) == 2


def test_a_run_that_was_allowed_them_can_be_looked_at(tmp_path):
    dataset = tl.load(labelled(tmp_path / "data", [True, False]))
    state = tl.Loader(dataset.samples(8, allow="bad-answers"), 1).state_dict()
    assert tl.show(dataset, state=state, step=0)


def test_other_labels_and_sources_that_are_not_drawn_pass(tmp_path):
    texts = prepared(tmp_path / "texts", [{"text": "some text", "label": False}], keep="label")
    classes, bad = labelled(tmp_path / "classes", [0, 1] * 4 + [2]), labelled(tmp_path / "bad", [False])
    members = [{"type": "file", "path": str(path)} for path in (texts, classes, bad)]
    assert len(tl.load({"type": "blended", "datasets": members, "weights": [1, 1, 0]}).samples(8))


def test_other_columns_do_not_make_training_load_arrow(tmp_path):
    data = labelled(tmp_path / "data", [False], field="score")
    code = "import sys, tokenloom as tl; tl.load(sys.argv[1]).samples(8)[0]; sys.exit('pyarrow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code, data], check=True)
