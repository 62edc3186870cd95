"""A message names the argument in Python, the flag on the command line, and the key in a config."""

import shlex

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenloom as tl
from tokenloom.cli import app
from tokenloom.errors import warn
from tokenloom.spelling import in_config_entry, option, respelled, with_config_keys

ADVICE = 'Pass `text_field="my text"` or `eos=False`, check `encoding`, and try `overwrite=True`, not `seq_len=2`.'
AS_FLAGS = "Pass --text-field 'my text' or --no-eos, check --encoding, and try --overwrite, not `seq_len=2`."
AS_KEYS = 'Pass `text_field: my text` or `eos: false`, check "encoding", and try `overwrite=True`, not `seq_len=2`.'


def as_flags(message, given=()):
    return respelled(message, app.commands["prepare"].spell, given)


@pytest.fixture
def advised(tmp_path, monkeypatch):
    """A file whose reading gives the advice, as a warning and then as an error."""

    def advise(*arguments, **keywords):
        warn(ADVICE)
        raise tl.TokenloomError(ADVICE)

    monkeypatch.setattr("tokenloom.inputs.options.ReadOptions.__init__", advise)
    (tmp_path / "a.txt").write_text("text")
    return tmp_path / "a.txt"


def test_python_gets_arguments(advised, tmp_path):
    with pytest.warns(tl.TokenloomWarning) as warned, pytest.raises(tl.TokenloomError) as raised:
        tl.prepare(advised, tmp_path / "out", tokenizer="bytes")
    assert str(warned[0].message) == str(raised.value) == ADVICE


def test_the_command_line_gets_flags(advised, tmp_path, cli):
    outcome = cli("prepare", advised, "--out", tmp_path / "out", "--tokenizer", "bytes")
    assert outcome.err == f"Warning: {AS_FLAGS}\nError: {AS_FLAGS}\n"


def test_a_config_gets_keys_whoever_loads_it(advised, tmp_path, cli):
    config = tmp_path / "data.yaml"
    config.write_text("{type: slice, dataset: {type: text, source: a.txt, tokenizer: bytes}}")
    with pytest.warns(tl.TokenloomWarning) as warned, pytest.raises(tl.TokenloomError) as raised:
        tl.load(config)
    assert (str(warned[0].message), str(raised.value)) == (AS_KEYS, f"{config}, dataset: {AS_KEYS}")
    assert cli("info", config).err == f"Warning: {AS_KEYS}\nError: {config}, dataset: {AS_KEYS}\n"


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("The loader's `out` is the user's.", "The loader's --out is the user's."),
        ('(`allow=["images", "title-rows"]`)', "(--allow images --allow title-rows)"),
        ('`prompt_field="a,b", chat=True`', "--prompt-field a,b --chat"),
        ('`separator="\\n\\n"`', "--separator '\\n\\n'"),
        ("`inputs`: `workers=2`", "INPUTS: --workers 2"),
    ],
)
def test_each_form_has_its_flag(written, shown):
    assert as_flags(written) == shown


@pytest.mark.parametrize(
    "message",
    [
        'The field "use `out` here" is missing.',
        "The record begins 'Set `overwrite=True` to go on'.",
        "data/`out`/a.txt and `out`.jsonl are empty.",
        "my `out` file.txt is empty.",
        'Only Python has `chat="sometimes"`.',
        "Run `tokenloom prepare a.txt --out DIR`.",
        "`out=open(path)` and `out=1) + (2`",
    ],
)
def test_users_text_and_whole_commands_stay(message):
    assert as_flags(f"{message} Pick `out`.", given=["my `out` file.txt"]) == f"{message} Pick --out."


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text("ab `'\"\\$:#,{é", min_size=1, max_size=8))
def test_a_value_can_be_pasted(value):
    assert shlex.split(as_flags(option("text_field", value))) == ["--text-field", value]
    with in_config_entry(["text_field"]):
        assert yaml.safe_load(with_config_keys(option("text_field", value))[1:-1]) == {"text_field": value}
