"""torchtitan, litgpt and transformers 4.57, which pin older libraries. `make check-trainers` runs this."""

import dataclasses
import itertools
import re
import sys
from pathlib import Path

import pytest
import torch
import trainer_runs as runs
import transformers
from flash_attention import loss_error

import tokenloom as tl
from tokenloom.integrations.lightning import DataModule
from tokenloom.integrations.transformers import check_documents_stay_apart, collate_documents

runs.let_torchtitan_import()

MANUAL = (Path(__file__).parents[2] / "docs/integrations.md").read_text()


def run_example(library, **names):
    (code,) = [
        each for each in re.findall(r"<!-- not run -->\n```python\n(.*?)```", MANUAL, re.DOTALL) if library in each
    ]
    exec(code, names)
    return names


def titan_loader(path, rows=4, seq_len=16, **settings):
    from tokenloom.integrations.torchtitan import DataLoader

    sizes = {"max_context_length": seq_len, "num_tokens_per_microbatch": int(rows * seq_len)}
    config = dataclasses.replace(DataLoader.Config(dataset_path=str(path)), **settings)  # as its validator does
    return config.build(dp_world_size=1, dp_rank=0, tokenizer=None, **sizes)


@pytest.fixture
def folder(tmp_path):
    return runs.write_data(tmp_path)


def test_torchtitan_stopped_on_two_processes_and_resumed_on_one(folder):
    before = runs.on_two_ranks(folder, runs.torchtitan)[runs.torchtitan]
    assert runs.joined(before) + runs.torchtitan(folder, 0, 1) == runs.unbroken(folder)


def test_torchtitans_validation_covers_each_token_and_its_loss_leaves_padding_out(folder):
    from torchtitan.components.loss import cross_entropy_loss

    batches, targets = list(titan_loader(folder / "a", 7, repeat=False)), tl.load(folder / "a").num_tokens - 1
    total = sum(torch.compiler.disable(cross_entropy_loss)(torch.zeros(7 * 16, 257), each.labels) for each in batches)
    assert total / torch.tensor(257).log() == pytest.approx(targets)
    assert sum(each.loss_token_counts for each in batches) == targets


def test_torchtitan_finds_each_packed_document_and_routes_no_padding(folder):
    from torchtitan.models.common.attention.attention import create_varlen_metadata_for_document

    dataset, settings = tl.load(folder / "a"), {"packing": "best_fit", "pad_documents_to": 4}
    batch = next(iter(titan_loader(folder / "a", seq_len=64, max_num_documents=40, **settings)))
    samples = dataset.samples(64, **settings)
    documents = [dataset.document(piece.index).tolist() for row in range(4) for piece in samples.locate(row)]
    found = create_varlen_metadata_for_document(
        batch.positions, padding_mask=batch.padding_mask, max_num_documents=40, max_context_length=64
    )
    bounds = itertools.pairwise(found.cu_seq_q.unique().tolist())
    assert [batch.input[begin:end][~batch.padding_mask[begin:end]].tolist() for begin, end in bounds] == documents
    assert batch.routing_token_counts.tolist() == [sum(map(len, documents))]
    assert len(next(iter(titan_loader(folder / "a", num_mtp_layers=2))).loss_token_counts) == 3


def test_what_torchtitan_cannot_take_is_refused(folder):
    fields = {"prompt_field": "p", "chosen_field": "c", "rejected_field": "r"}
    tl.prepare([{"p": "Is it?", "c": "y", "r": "n"}], folder / "pairs", tokenizer="bytes", **fields)
    for path, settings, message in [
        ("a", {"rows": 1.5}, "multiple of max_context_length"),
        ("a", {"max_num_documents": 2}, "max_num_documents is 2"),
        ("pairs", {"seq_len": 32}, "rejected answers"),
    ]:
        with pytest.raises(tl.TokenloomError, match=message):
            next(iter(titan_loader(folder / path, **settings)))


def test_the_manuals_recipe_for_torchtitan(folder, monkeypatch):
    monkeypatch.chdir(folder)
    (folder / "mix.json").rename("mix.yaml")
    tl.prepare(
        [{"text": f"{n} words"} for n in range(99)], "data/web", tokenizer="bytes", splits="train=1,validation=1"
    )
    config = run_example("torchtitan")["my_run"]()
    sizes = {"max_context_length": 16, "num_tokens_per_microbatch": 32}
    for data in (config.dataloader, config.validator.dataloader):
        assert next(iter(data.build(dp_world_size=1, dp_rank=0, tokenizer=None, **sizes))).input.shape == (32,)


def test_the_manuals_run_of_litgpt(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(torch, "compile", lambda model: model)
    monkeypatch.setattr(sys, "argv", ["litgpt", "pythia-14m"])
    samples = tl.load(folder / "a").samples(64)
    run_example("litgpt", data=DataModule(samples, validation=samples))
    assert (folder / "out/pretrain/final/lit_model.pth").exists()


def test_litgpt_pretrains_and_resumes(folder, monkeypatch):
    import litgpt
    from litgpt import pretrain
    from litgpt.args import EvalArgs, TrainArgs

    seen, forward = [], litgpt.GPT.forward

    def noting(self, ids, *arguments, **options):
        if self.training and not ids.is_meta:
            seen.append(ids.tolist())
        return forward(self, ids, *arguments, **options)

    def train(steps, resume):
        tokens = steps * runs.SIZE * runs.SEQ_LEN
        sizes = {"global_batch_size": runs.SIZE, "micro_batch_size": runs.SIZE, "lr_warmup_steps": 1}
        pretrain.setup(
            "pythia-14m",
            model_config=litgpt.Config(block_size=runs.SEQ_LEN, n_layer=1, n_embd=8, n_head=2, padded_vocab_size=264),
            out_dir=folder / "litgpt",
            precision="32-true",
            resume=resume,
            data=DataModule(runs.samples_of(folder), validation=tl.load(folder / "a").samples(runs.SEQ_LEN)),
            train=TrainArgs(max_tokens=tokens, max_norm=1.0, save_interval=runs.STOP, **sizes),
            eval=EvalArgs(interval=4, max_iters=100),
            devices=1,
            logger_name="csv",
        )

    monkeypatch.setattr(litgpt.GPT, "forward", noting)
    monkeypatch.setattr(torch, "compile", lambda model: model)
    monkeypatch.setattr(sys, "argv", ["litgpt", "pythia-14m"])  # it saves its command line with each checkpoint
    train(runs.STOP, resume=False)
    train(runs.STEPS, resume=True)
    assert seen == runs.unbroken(folder)


@pytest.mark.parametrize("attention", ["sdpa", "on_cpu"])
def test_the_collator_keeps_attention_within_documents_in_transformers_4(tmp_path, attention):
    assert transformers.__version__.startswith("4.57")
    assert loss_error(tmp_path, attention, collate_documents) < 1e-4
    assert loss_error(tmp_path, attention, transformers.default_data_collator, within_documents=False) > 0.01
    with pytest.raises(tl.TokenloomError, match="data_collator=collate_documents"):
        loss_error(tmp_path, attention, None)


def test_a_hybrid_that_transformers_4_lets_leak_is_found():
    sizes = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Lfm2Config(**sizes, num_key_value_heads=2, intermediate_size=16, full_attn_idxs=[1])
    with pytest.raises(tl.TokenloomError, match="changes the logits of the next"):
        check_documents_stay_apart(transformers.Lfm2ForCausalLM(config))
