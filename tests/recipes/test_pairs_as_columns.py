"""Plain pairs in JSON Lines are read and tokenized a column at a time. The oracle takes one record at a time."""

import json

import pytest
from families import GPT2, random_texts, tokenizer_of
from helpers import mostly_slow

import tokenloom as tl
from tokenloom.inputs.formats import json_files
from tokenloom.recipes.prompts import PairRecipe

TEXTS = [text for text in random_texts(900) if not any("\ufdd0" <= each <= "\ufdef" for each in text)]
PAIRS = [{"q": q, "a": a, "id": number} for number, (q, a) in enumerate(zip(TEXTS[::2], TEXTS[1::2], strict=False))]
ODD = [
    {"q": "", "a": ""},
    {"q": "<|endoftext|>", "a": "a<|endoftext|>"},
    {"q": "\ufdd2", "a": "a"},
    {"q": "\ud800", "a": "a"},
    {"q": "q", "a": None},
    {"q": "q"},
    {"q": 1, "a": "a"},
    {"q": "q", "a": "a", "system": "unused"},
    {"q": "q", "a": "a", "label": False},
    {"q": "[{no messages", "a": '[{"a": 1}]'},
    {"q": '[{"role": "user", "content": "q"}]', "a": "a"},
]


@pytest.mark.filterwarnings("ignore::tokenloom.TokenloomWarning")
@pytest.mark.parametrize(("name", "parse"), mostly_slow([(GPT2, False), ("llama2", True)]))
def test_the_files_are_those_of_one_record_at_a_time(tmp_path, monkeypatch, name, parse):
    records = [each for number, odd in enumerate(ODD, 1) for each in [*PAIRS[40 * number : 40 * number + 40], odd]]
    (source := tmp_path / "pairs.jsonl").write_text("".join(json.dumps(each) + "\n" for each in PAIRS + records))
    monkeypatch.setattr("tokenloom.preparation.planning.BLOCK_BYTES", 3000)
    settings = {"prompt_field": "q", "completion_field": "a", "tokenizer": tokenizer_of(name), "eos_token": "a"}
    settings |= {"on_error": "skip", "allow": ["unused-fields", "bad-answers", "messages-as-text"], "keep": "id"}
    settings |= {"splits": "train=3,test=1", "parse_special_tokens": parse}
    taken, as_columns = [], PairRecipe._tokenize_columns
    monkeypatch.setattr(PairRecipe, "_tokenize_columns", lambda *given: taken.append(as_columns(*given)) or taken[-1])
    tl.prepare(source, tmp_path / "columns", workers=1, **settings)
    assert len(ODD) < sum(each is not None for each in taken) < len(taken)
    monkeypatch.setattr(json_files, "_starts_with_strings", lambda *given: False)
    tl.prepare(source, tmp_path / "records", **settings)
    columns, by_record = (
        {file.name: file.read_bytes() for file in (tmp_path / way).glob("[a-z]*.*")} for way in ("columns", "records")
    )
    assert columns == by_record and "skipped.jsonl" in columns


def test_a_blank_part_of_a_prompt_is_left_out_in_every_block(tmp_path, monkeypatch):
    (source := tmp_path / "pairs.jsonl").write_text('{"q": " ", "a": "a", "more": null}\n' * 400)
    monkeypatch.setattr("tokenloom.preparation.planning.BLOCK_BYTES", 3000)
    tl.prepare(source, tmp_path / "out", tokenizer="bytes", prompt_field="q,more", completion_field="a")
    assert set(tl.load(tmp_path / "out").texts(range(400))) == {"a"}
