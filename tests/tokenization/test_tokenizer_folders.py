"""A tokenizer's folder, with `AutoTokenizer` as the oracle."""

import json
import pickle
import re

import pytest
from families import GPT2, HARD_TEXT, PYTHIA, SMOLLM, encode, random_texts, tokenizer_of
from transformers import AutoTokenizer
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

import tokenloom as tl
from tokenloom.arrow_buffers import strings_of
from tokenloom.tokenization import library
from tokenloom.tokenization.as_transformers import CLASS_OF_MODEL, Departures, rebuilt_by_transformers
from tokenloom.tokenization.encoders import encoder_for
from tokenloom.tokenization.sources import loading_early
from tokenloom.tokenization.tokenizer_files import load_tokenizer

PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}
SPECIAL = {"special": True, "normalized": False}
LISTED = {"3004": {"content": "<|a|>", **SPECIAL}, "3010": {"content": "<b>", "rstrip": True, "normalized": False}}
TEXTS = ["<|a|>user\n<b>  the </s> <think> x<pad>", *random_texts(300), *(text[:200] for text in HARD_TEXT)]


def folder_of(path, name="qwen2", **files):
    """Each keyword is a file's name, with JSON as its ending if it has none."""
    (path / "tokenizer.json").write_text(tokenizer_of(name).definition)
    for file, content in files.items():
        target = path / (file if "." in file else f"{file}.json")
        target.parent.mkdir(exist_ok=True)
        target.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": PLAIN | {"added_tokens_decoder": LISTED}},
        {"tokenizer_config": PLAIN | {"eos_token": "<|a|>"}, "added_tokens": {"<b>": 3005, "<|a|>": 3004}},
    ],
)
def test_tokens_that_only_the_config_lists(tmp_path, files):
    ours, theirs = load_tokenizer(folder_of(tmp_path, **files)), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.ids_by_token == theirs.get_vocab() and "<|a|>" in ours.special_tokens
    assert encode(encoder_for(ours, True), TEXTS) == theirs(TEXTS, add_special_tokens=False).input_ids
    assert ours.extends(tokenizer_of("qwen2").fingerprint, tokenizer_of("qwen2").vocab_size)


@pytest.mark.parametrize(("listing", "eos"), [({}, "<s>"), ({"added_tokens_decoder": {}}, "</s>")])
def test_the_rank_of_the_special_tokens_map(tmp_path, listing, eos):
    settings = PLAIN | listing | {"eos_token": "</s>"}
    folder_of(tmp_path, tokenizer_config=settings, special_tokens_map={"eos_token": {"content": "<s>"}})
    ours = load_tokenizer(tmp_path)
    assert ours.token_text(ours.marker("eos")) == AutoTokenizer.from_pretrained(tmp_path).eos_token == eos


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.jinja": "file"},
        {"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "tools"},
        {"chat_template": {"chat_template": "processor"}},
    ],
)
def test_templates_by_rank(tmp_path, files):
    folder_of(tmp_path, tokenizer_config=PLAIN | {"chat_template": "config"}, **files)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.chat_template if isinstance(theirs.chat_template, dict) else {"default": theirs.chat_template}
    assert load_tokenizer(tmp_path).chat_templates == load_tokenizer(theirs).chat_templates == expected


def test_a_processors_template_serves_where_there_is_no_other(tmp_path):
    folder_of(tmp_path, chat_template={"chat_template": "processor"})
    assert load_tokenizer(tmp_path).chat_templates == {"default": "processor"}


def test_configs_that_disagree_on_eos(tmp_path):
    start, end = map(tokenizer_of("qwen2").token_id, ("<s>", "</s>"))
    for listed, is_doubted in [(start, True), (end, False), ([start, end], False), (None, False), (10**6, False)]:
        folder_of(tmp_path, tokenizer_config={"eos_token": "</s>"}, config={"eos_token_id": listed})
        ours = pickle.loads(pickle.dumps(load_tokenizer(tmp_path)))
        assert ours.marker("eos") == end
        assert ('`eos_token="</s>"` or `eos_token="<s>"`' in (ours.doubt_about_eos() or "")) == is_doubted


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_git_lfs_pointer_is_named(tmp_path, file):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 17000000\n"
    with pytest.raises(tl.TokenloomError, match=f"{file}.*git lfs pull"):
        load_tokenizer(folder_of(tmp_path, **{file: pointer}))


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer.json", '{"model": {"vocab": {"a": 0'),
        ("tokenizer.json", '{"model": {"type": "BPE", "vocab": {"a": 0}}}'),
        ("tokenizer.json", '{"model": {"vocab": {"a": "b"}, "merges": []}}'),
        ("tokenizer.json", '{"normalizer": [], "model": {"vocab": {"a": 0}, "merges": []}}'),
        ("tokenizer.json", '{"post_processor": {"cls": 1}, "model": {"vocab": {"a": 0}, "merges": []}}'),
        ("tokenizer.json", '{"model": {"vocab": {"a": 0}, "merges": ["a b"]}}'),
        ("tokenizer_config.json", "[]"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"1": "a"}}'),
        ("tokenizer_config.json", '{"chat_template": [1]}'),
        ("added_tokens.json", '{"a": 1, "b": "c"}'),
    ],
)
def test_a_damaged_file_is_a_clear_error(tmp_path, file, content):
    (folder := tmp_path / "tok").mkdir()
    with pytest.raises(tl.TokenloomError, match=re.escape(str(folder))):
        tl.prepare(["a\n"], out=tmp_path / "out", tokenizer=folder_of(folder, **{file: content}), eos=False)


def test_a_tokenizer_loaded_early_is_read_and_compiled_once(tmp_path, monkeypatch):
    name, compiled, compile = str(folder_of(tmp_path)), [], library._compile
    expected = encode(encoder_for(tokenizer_of("qwen2")), TEXTS)
    monkeypatch.setattr(library, "_compile", lambda text: compiled.append(text) or compile(text))
    with loading_early(name):
        (tmp_path / "tokenizer.json").unlink()
        assert encode(encoder_for(load_tokenizer(name)), TEXTS[:1]) == expected[:1]
    assert len(set(compiled)) == len(compiled) >= library.is_version_1()
    with pytest.raises(tl.TokenloomError, match=r"no tokenizer\.json"):
        load_tokenizer(name)


ONE = {"unk_token": "<s>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
REBUILT = {
    "digits": (SMOLLM, "llama", {"tokenizer_class": "GPT2Tokenizer"}),
    "by type": ("llama3", "gpt2", ONE),
    "qwen": ("llama3", "qwen2", ONE | {"tokenizer_class": "LlamaTokenizerFast"}),
    "neox": ("llama3", "gpt_neox", ONE | {"tokenizer_class": "GPTNeoXTokenizer"}),
    "llama": ("llama2", "llama", ONE | {"tokenizer_class": "LlamaTokenizer", "legacy": False}),
    "rules": ("qwen2", None, PLAIN | {"added_tokens_decoder": {"3003": {"content": "<think>", "lstrip": True}}}),
    "named": ("qwen2", None, PLAIN | {"pad_token": "<pad>", "additional_special_tokens": ["<|a|>"]}),
    "bos": ("qwen2", None, PLAIN | ONE | {"add_bos_token": True}),
}


@pytest.mark.parametrize("case", REBUILT)
def test_following_transformers_gives_its_ids_and_counts_its_departures(tmp_path, case):
    name, model_type, settings = REBUILT[case]
    model = {"config": {"model_type": model_type}} if model_type else {}
    ours = load_tokenizer(folder_of(tmp_path, name, tokenizer_config=settings, **model))
    theirs, rebuilt = AutoTokenizer.from_pretrained(tmp_path), rebuilt_by_transformers(ours)
    before, after = rebuilt.frame
    bare = encode(encoder_for(rebuilt, True), TEXTS)
    assert [[*before, *ids, *after] for ids in bare] == theirs(TEXTS).input_ids
    assert rebuilt.digest != ours.digest and rebuilt_by_transformers(rebuilt) is None

    documents = ours.encode_exactly(TEXTS, True)
    departing = sum(documents[index].tolist() != ids for index, ids in enumerate(bare))
    assert Departures(ours, True).count(strings_of(TEXTS), documents) == departing
    assert (departing == 0) == (case == "bos")


@pytest.mark.parametrize("name", [GPT2, PYTHIA])
def test_most_tokenizers_are_run_as_they_are(name):
    assert rebuilt_by_transformers(tokenizer_of(name)) is None
    assert encode(encoder_for(tokenizer_of(name), True), TEXTS) == AutoTokenizer.from_pretrained(name)(TEXTS).input_ids


def test_the_classes_of_models_are_those_of_transformers():
    assert {model_type: TOKENIZER_MAPPING_NAMES.get(model_type) for model_type in CLASS_OF_MODEL} == CLASS_OF_MODEL
