"""`to_dataset` in the real TRL: a tiny model's loss is that of TRL's own preparation of the same records."""

import itertools

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl
from families import SMOLLM
from helpers import prepared

import tokenloom as tl

QUESTIONS = [(f"What is {n} times {n + 3}?" + " Think." * n, f" It is {n * (n + 3)}.") for n in range(6)]


def user(text):
    return [{"role": "user", "content": text}]


def assistant(text):
    return [{"role": "assistant", "content": text}]


@pytest.fixture(autouse=True)
def _own_datasets_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOLLM)


def model(tokenizer, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, **sizes)
    return transformers.LlamaForCausalLM(config)


def first_loss(kind, dataset, tokenizer, folder):
    """Of one step over all of the dataset, with TRL's defaults for all that concerns data."""
    common = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    common |= {"output_dir": str(folder), "max_steps": 1, "per_device_train_batch_size": len(dataset)}
    given = {"model": model(tokenizer), "train_dataset": dataset, "processing_class": tokenizer}
    if kind == "sft":
        trainer = trl.SFTTrainer(args=trl.SFTConfig(**common), **given)
    else:
        trainer = trl.DPOTrainer(ref_model=model(tokenizer, seed=1), args=trl.DPOConfig(**common), **given)
    return trainer.train().training_loss


@pytest.mark.parametrize("as_messages", [False, True])
def test_sft_loss_is_trls_own_packed_or_not(tmp_path, tokenizer, as_messages):
    records = [
        {"prompt": user(q) if as_messages else q, "completion": assistant(a) if as_messages else a}
        for q, a in QUESTIONS
    ]
    options = {"prompt_field": "prompt", "completion_field": "completion", "chat": as_messages}
    dataset = tl.load(prepared(tmp_path / "out", records, tokenizer=SMOLLM, as_transformers=True, **options))
    expected = first_loss("sft", datasets.Dataset.from_list(records), tokenizer, tmp_path)
    packed = dataset.samples(192, packing="best_fit").to_dataset()
    assert len(packed) < len(records)
    for ours in (dataset.to_dataset(), packed):
        assert first_loss("sft", ours, tokenizer, tmp_path) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("as_messages", "format"), [(False, "megatron"), (True, "fast-llm")])
def test_dpo_loss_is_trls_own(tmp_path, tokenizer, as_messages, format):
    ask, answer = (user, assistant) if as_messages else (str, str)
    records = [{"prompt": ask(q), "chosen": answer(a), "rejected": answer(" No idea.")} for q, a in QUESTIONS]
    options = {f"{name}_field": name for name in records[0]} | {"chat": as_messages, "format": format}
    dataset = tl.load(prepared(tmp_path / "out", records, tokenizer=SMOLLM, as_transformers=True, **options))
    expected = first_loss("dpo", datasets.Dataset.from_list(records), tokenizer, tmp_path)
    assert expected != pytest.approx(np.log(2), rel=1e-2)  # which any data gives beside an equal reference
    assert first_loss("dpo", dataset.to_dataset(), tokenizer, tmp_path) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(tl.TokenloomError, match=r"dataset\.to_dataset"):
        dataset.samples(256, packing="best_fit", overlong="drop").to_dataset()


def test_rows_longer_than_trls_default_stay_whole(tmp_path, tokenizer):
    samples = tl.load(prepared(tmp_path / "out", ["some words " * 20] * 30)).samples(2048)
    config = trl.SFTConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[])
    trainer = trl.SFTTrainer(model(tokenizer), config, train_dataset=samples.to_dataset(), processing_class=tokenizer)
    theirs = trainer.data_collator(list(trainer.train_dataset))
    batch = next(iter(tl.Loader(samples, len(samples))))
    assert np.array_equal(theirs["input_ids"], batch.input_ids)
    assert np.array_equal(theirs["position_ids"], batch.position_ids)


def test_rows_are_mapped_from_one_file_whatever_the_blocks(tmp_path, monkeypatch):
    records = [{"q": q, "a": a} for q, a in QUESTIONS]
    dataset = tl.load(prepared(tmp_path / "out", records, prompt_field="q", completion_field="a")).select([4, 0, 4, 1])
    monkeypatch.setattr("tokenloom.sampling.hf_datasets._BLOCK_TOKENS", 50)
    rows = dataset.to_dataset()
    assert rows.cache_files == dataset.to_dataset().cache_files != [] and len(rows) == 4
    for index, row in enumerate(rows):
        assert row["input_ids"] == dataset.document(index).tolist()
        trained = list(itertools.compress(row["labels"], dataset.loss_mask(index)))
        assert [label for label in row["labels"] if label != -100] == trained
        assert bytes(trained[:-1]).decode() == QUESTIONS[[4, 0, 4, 1][index]][1]
