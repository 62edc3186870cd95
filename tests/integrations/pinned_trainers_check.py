"""torchtitan, litgpt and transformers 4.57, which pin older libraries. `make check-trainers` runs this."""

import dataclasses
import sys

import pytest
import torch
import trainer_runs as runs
import transformers
from flash_attention import loss_error

import tokenloom as tl
from tokenloom.integrations.lightning import DataModule
from tokenloom.integrations.torchtitan import DataLoader
from tokenloom.integrations.transformers import collate_documents


@pytest.fixture
def folder(tmp_path):
    return runs.write_data(tmp_path)


def test_torchtitan_stopped_on_two_processes_and_resumed_on_one(folder):
    before = runs.on_two_ranks(folder, runs.torchtitan)[runs.torchtitan]
    assert runs.joined(before) + runs.torchtitan(folder, 0, 1) == runs.unbroken(folder)


def test_torchtitans_validation_covers_each_token_and_its_loss_leaves_padding_out(folder):
    from torchtitan.components.loss import cross_entropy_loss

    config = dataclasses.replace(DataLoader.Config(dataset_path=str(folder / "a")), infinite=False)
    loader = config.build(dp_world_size=1, dp_rank=0, tokenizer=None, seq_len=16, local_batch_size=7)
    total = sum(cross_entropy_loss(torch.zeros(7, 16, 257), labels) for _, labels in loader)
    assert total / torch.tensor(257).log() == pytest.approx(tl.load(folder / "a").num_tokens - 1)


def test_torchtitans_command_line_takes_the_config():
    import tyro

    config = tyro.cli(DataLoader.Config, args=["--dataset-path", "mix.yaml", "--shuffle", "documents", "--seed", "3"])
    assert (config.shuffle, config.seed) == ("documents", 3)
    assert tyro.cli(DataLoader.Config, args=["--shuffle", "False"]).shuffle is False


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
    assert loss_error(tmp_path, attention, transformers.default_data_collator) > 0.01
