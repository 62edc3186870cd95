"""An option is declared once, and works wherever its group is taken."""

import dataclasses
import inspect
import json

import pytest
from helpers import documents_of, prepared, some_texts

import tokenloom as tl
from tokenloom.cli import app
from tokenloom.config.models import json_schema
from tokenloom.settings.datasets import Sampling
from tokenloom.settings.inputs import FileSettings


@pytest.mark.parametrize(
    ("group", "commands"), [(FileSettings, "prepare leaks prompts vocab"), (Sampling, "plan show find convert")]
)
def test_a_group_reaches_signatures_docstrings_and_flags(group, commands):
    for name in commands.split():
        function, flags = getattr(tl, name), app.commands[name].flags
        for field in dataclasses.fields(group):
            assert inspect.signature(function).parameters[field.name].default == field.default
            assert f"\n    {field.name}: " in function.__doc__
            assert field.name in flags or f"no_{field.name}" in flags


def test_the_keys_of_configs_have_their_choices_and_their_help():
    keys = json_schema()["$defs"]["Text"]["properties"]
    assert set(FileSettings.__dataclass_fields__) <= keys.keys() & tl.ChunkConfig.model_fields.keys()
    assert (
        keys["train_on"]["enum"] == ["all", "last", "each"] and "no header row" in keys["column_names"]["description"]
    )


def test_a_wrong_argument_is_put_down_to_the_function():
    with pytest.raises(TypeError, match=r"^select\(\) got an unexpected keyword argument 'wher'"):
        tl.select("data", wher="true")


def test_two_flags_for_one_setting_are_refused(cli):
    assert (
        "--shuffle-documents and --no-shuffle contradict" in cli("find", "x", "--no-shuffle", "--shuffle-documents").err
    )


def test_a_plan_with_max_seq_len_counts_what_is_drawn(tmp_path):
    members = [{"type": "file", "path": prepared(tmp_path / name, some_texts(30, tag=name))} for name in "ab"]
    stages = [{"from_tokens": 1000, "weights": [1, 3]}]
    blend = tl.load({"type": "blended", "datasets": members, "weights": [2, 1], "stages": stages})
    samples = blend.samples(8, max_seq_len=32, num_samples=203)  # the last window is drawn in part
    drawn = [samples.locate(index)[0].dataset for index in range(len(samples))]
    for source in tl.plan(blend, tokens=203 * 8, seq_len=8, max_seq_len=32)["sources"]:
        one_pass = len(tl.load(tmp_path / source["name"]).samples(8, max_seq_len=32))
        assert source["tokens_drawn"] == 8 * drawn.count(source["name"])
        assert source["epochs"] == pytest.approx(drawn.count(source["name"]) / one_pass)


@pytest.mark.parametrize("option", [{"pad_documents_to": 8}, {"keep_untrained": True}])
def test_convert_show_and_find_follow_each_option_of_sampling(tmp_path, option):
    records = [{"prompt": "p" * (3 + 5 * n), "completion": f"<{n}>"} for n in range(12)]
    (source := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    tl.prepare(
        source, data := tmp_path / "data", tokenizer="bytes", prompt_field="prompt", completion_field="completion"
    )
    usual = {"seq_len": 32, "overlong": "truncate"}
    samples = tl.load(data).samples(**usual, **option, num_samples=9)
    assert samples[:].tolist() != tl.load(data).samples(**usual, num_samples=9)[:].tolist()

    tl.convert(data, tmp_path / "run", tokens=9 * 32, **usual, **option)
    assert documents_of(tl.load(tmp_path / "run")) == samples[:].tolist()
    with pytest.raises(tl.TokenloomError, match="overwrite"):
        tl.convert(data, tmp_path / "run", tokens=9 * 32, **usual)
    shown = tl.show(data, global_batch_size=9, **usual, **option)
    assert [[each["index"] for each in row["pieces"]] for row in shown] == [
        [each.index for each in samples.locate(index)] for index in range(9)
    ]
    found = tl.find(data, "<2>", tokens=9 * 32, **usual, **option)
    assert found.table(["steps"])["steps"].to_pylist() == [samples.indices_of(2)]
