import functools
import itertools
import os
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from families import train
from helpers import EOS, mostly_slow, prepared, some_texts
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import tokenloom as tl
from tokenloom.integrations.torch import BatchDataset, SampleDataset
from tokenloom.integrations.transformers import TrainerDataset, check_documents_stay_apart, collate_documents

EXAMPLE = Path(__file__).parents[2] / "examples" / "train_gpt.py"
FIELDS = ("input_ids", "targets", "position_ids", "indices", "sources", "cu_seqlens", "max_seqlen")

pytestmark = pytest.mark.filterwarnings("ignore:.*(worker processes|fork|set_vital|pin_memory)")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pairs = zip(some_texts(150, longest=12), some_texts(150, seed=1, longest=30), strict=True)
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    folder = tmp_path_factory.mktemp("integrations") / "pairs"
    return prepared(folder, records, prompt_field="prompt", completion_field="completion")


def plain(batch):
    return {
        name: np.asarray(batch[name] if isinstance(batch, dict) else getattr(batch, name)).tolist() for name in FIELDS
    }


@pytest.mark.parametrize(
    ("packing", "across", "context"), [("concat", True, None), ("concat", False, "fork"), ("best_fit", True, "spawn")]
)
def test_default_collation_gives_the_loaders_batches(folder, packing, across, context):
    samples = tl.load(folder).samples(32, packing=packing, overlong="split")
    dataset = SampleDataset(samples, loss_across_documents=across)
    workers = {"num_workers": 1 + (context == "fork"), "multiprocessing_context": context} if context else {}
    batches = list(DataLoader(dataset, batch_size=4, drop_last=True, **workers))
    assert list(map(plain, batches)) == list(map(plain, tl.Loader(samples, 4, loss_across_documents=across)))
    assert any((batch["targets"] == -100).any() for batch in batches)
    assert (batches[0]["input_ids"].dtype, batches[0]["cu_seqlens"].dtype) == (torch.int64, torch.int32)
    assert dataset[-1]["input_ids"].tolist() == samples[len(samples) - 1][:-1].tolist()


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_pickles_stay_small_after_use(tmp_path, packing):
    samples = tl.load(prepared(tmp_path / "many", some_texts(20_000))).samples(32, packing=packing)
    by_sample, by_batch = SampleDataset(samples), BatchDataset(tl.Loader(samples, 4))
    first = plain(next(iter(by_batch)))
    assert by_sample[3]["targets"].tolist() == first["targets"][3]
    assert max(len(pickle.dumps(by_sample)), len(pickle.dumps(by_batch))) < 8000
    assert plain(next(iter(pickle.loads(pickle.dumps(by_batch))))) == first


def test_wrong_arguments_are_named(folder):
    with pytest.raises(tl.TokenloomError, match=r"TrainerDataset takes `dataset\.samples"):
        TrainerDataset(tl.load(folder))
    with pytest.raises(tl.TokenloomError, match="Loader`; got a Samples"):
        BatchDataset(tl.load(folder).samples(32, packing="concat"))
    with pytest.raises(IndexError):
        SampleDataset(tl.load(folder).samples(96, num_samples=5))[5]


def stateful(samples, workers, rank=0, world_size=1, size=6):
    dataset = BatchDataset(tl.Loader(samples, size, rank=rank, world_size=world_size))
    return StatefulDataLoader(dataset, batch_size=None, num_workers=workers)


def take(loader, count):
    batches = iter(loader)
    return [next(batches) for _ in range(count)]


@pytest.mark.parametrize(("workers", "first", "second"), mostly_slow([(0, 3, 2), (2, 3, 4), (3, 1, 1), (2, 0, 2)]))
def test_stateful_loader_resumes_twice_on_other_world_sizes(folder, workers, first, second):
    samples = tl.load(folder).samples(32, num_samples=6 * 11, overlong="split")
    unbroken = [batch.targets.tolist() for batch in tl.Loader(samples, 6)]
    seen, state = [], None
    for world_size, count in [(2, first), (3, second), (1, None)]:
        ranks = [stateful(samples, workers, rank, world_size) for rank in range(world_size)]
        shares = []
        for loader in ranks:
            if state:
                loader.load_state_dict(pickle.loads(state))
            shares.append(list(loader) if count is None else take(loader, count))
        for step in zip(*shares, strict=True):
            assert {batch["step"] for batch in step} == {len(seen)}
            seen.append(torch.cat([batch["targets"] for batch in step]).tolist())
        state = pickle.dumps(ranks[-1].state_dict())
    assert seen == unbroken


@pytest.mark.parametrize("workers", [0, 2])
def test_each_pass_starts_where_the_loader_stands(folder, workers):
    loader = tl.Loader(tl.load(folder).samples(96, num_samples=40), 4)
    take(loader, 3)
    batches = DataLoader(BatchDataset(loader), batch_size=None, num_workers=workers)
    assert len(batches) == 7
    assert list(map(plain, batches)) == list(map(plain, batches)) == list(map(plain, loader))


def test_evaluation_with_workers_covers_the_tail(folder):
    loader = tl.Loader(tl.load(folder).samples(32, packing="concat"), 16, evaluate=True)
    batches = list(DataLoader(BatchDataset(loader), batch_size=None, num_workers=2))
    assert list(map(plain, batches)) == list(map(plain, loader))
    assert batches[-1]["indices"][-1] == -1


@pytest.mark.parametrize(("seed", "size", "message"), [(1, 6, "seed was 0"), (0, 3, "global_batch_size 6, not 3")])
def test_the_state_of_another_run_is_refused(folder, seed, size, message):
    saved = stateful(tl.load(folder).samples(32, packing="concat"), 0)
    take(saved, 2)
    other = stateful(tl.load(folder).samples(32, seed=seed, packing="concat"), 0, size=size)
    other.load_state_dict(saved.state_dict())
    with pytest.raises(tl.TokenloomError, match=message):
        take(other, 1)


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=EOS + 1, initializer_range=0.3, **sizes)
    return transformers.LlamaForCausalLM(config)


@torch.no_grad()
def losses_of(model, input_ids, targets, **inputs):
    logits = model(input_ids=torch.as_tensor(input_ids), **inputs).logits
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), torch.as_tensor(targets), reduction="none")


@pytest.mark.parametrize(("packing", "seq_len"), [("concat", 32), ("best_fit", 96)])
def test_trainers_loss_equals_one_computed_directly(folder, tmp_path, packing, seq_len):
    samples, model = tl.load(folder).samples(seq_len, packing=packing), tiny_llama()
    batch = next(iter(tl.Loader(samples, 8)))
    inputs, targets = batch.input_ids.ravel(), batch.targets
    assert (targets[:, -1] != -100).any() == (packing == "concat")  # which `labels` alone would lose
    pieces = [slice(*bounds) for bounds in itertools.pairwise(batch.cu_seqlens)]
    total = sum(losses_of(model, inputs[None, piece], targets.ravel()[None, piece]).sum() for piece in pieces)

    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    trained = transformers.Trainer(model, arguments, collate_documents, TrainerDataset(samples)).train()
    assert trained.training_loss == pytest.approx(float(total) / (targets != -100).sum(), rel=1e-5)


def test_trainers_own_collators_take_only_rows_that_are_one_text(folder):
    samples = tl.load(folder).samples(96)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=train("gemma", ["a"], size=9), pad_token="<s>")
    for collator in (transformers.default_data_collator, transformers.DataCollatorWithPadding(tokenizer)):
        with pytest.raises((tl.TokenloomError, ValueError)) as refusal:
            collator(TrainerDataset(samples).__getitems__([0, 1]))
        assert "data_collator=collate_documents" in str(refusal.value.__cause__ or refusal.value)
        batch = collator(TrainerDataset(samples, within_documents=False).__getitems__([0, 1]))
        assert batch["shift_labels"].tolist() == next(iter(tl.Loader(samples, 2))).targets.tolist()


@pytest.mark.parametrize("multiple", [None, 8])
def test_a_packed_row_has_the_loss_of_its_documents_one_by_one(folder, multiple):
    dataset, model = tl.load(folder), tiny_llama()
    samples = dataset.samples(96, pad_documents_to=multiple)
    loader = functools.partial(tl.Loader, samples, 12, rank=1, world_size=2, balance=True)
    batch = next(iter(loader()))
    separately, is_padding = [], np.ones_like(batch.input_ids, np.bool_)
    for row, index in enumerate(batch.indices):
        for piece in samples.locate(index):
            ids = dataset.document(piece.document)
            is_trained = dataset.loss_mask(piece.document)[1:]
            separately.append(losses_of(model, ids[None, :-1], ids[None, 1:])[0][is_trained])
            is_padding[row, piece.position : piece.position + len(ids)] = False
    expected = torch.cat(separately).mean().item()
    assert np.array_equal(np.vstack([each.is_padding for each in batch.micro_batches(2)]), is_padding)
    from_a_worker = next(iter(DataLoader(BatchDataset(loader()), batch_size=None, num_workers=1)))
    collated = next(iter(DataLoader(SampleDataset(samples), batch_sampler=[batch.indices.tolist()])))
    for each in (batch, from_a_worker, collated):
        assert model(**each.for_transformers()).loss.item() == pytest.approx(expected, rel=1e-5)
        assert model(**each.for_transformers(within_documents=False)).loss.item() != pytest.approx(expected, rel=1e-3)
    numbers = np.repeat(np.arange(len(batch.cu_seqlens) - 1), np.diff(batch.cu_seqlens)).reshape(6, 96)
    torch.testing.assert_close(batch.for_transformers()["seq_idx"], torch.from_numpy(numbers.astype(np.int32)))
    assert from_a_worker["cu_seqlens_unpadded"].tolist() == batch.cu_seqlens_unpadded.tolist()
    assert batch.for_transformers("meta")["cu_seq_lens_q"].is_meta


def tiny(model_type, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=EOS + 1, num_key_value_heads=2, **sizes, **settings
    )
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("lfm2", {"full_attn_idxs": [1]}),
        ("granitemoehybrid", {"mamba_n_heads": 2, "mamba_chunk_size": 8, "mamba_d_state": 4}),
    ],
)
def test_a_hybrid_model_without_its_kernel_fails_and_never_leaks(folder, model_type, settings):
    samples, model = tl.load(folder).samples(96), tiny(model_type, **settings)
    batch = next(iter(tl.Loader(samples, 2)))
    for arguments in (batch.for_transformers(), collate_documents(TrainerDataset(samples).__getitems__([0, 1]))):
        with pytest.raises(ValueError, match="can't keep packed sequences apart"):
            model(**arguments)
    assert model(**batch.for_transformers(within_documents=False)).loss.isfinite()
    with pytest.raises(tl.TokenloomError, match="a row for each document"):
        check_documents_stay_apart(model)


def test_a_batch_with_no_target_has_a_loss_of_zero(folder):
    batch = next(iter(tl.Loader(tl.load(folder).samples(96), 2)))
    batch.targets[:] = -100
    assert tiny_llama()(**batch.for_transformers()).loss.item() == 0


def test_a_model_that_ignores_the_bounds_is_found():
    model = tiny_llama().requires_grad_(False)
    model.gradient_checkpointing_enable()
    check_documents_stay_apart(model)
    assert model.training and all(each.grad is None for each in model.parameters())
    for leaking in (tiny("bloom"), tiny("mamba")):
        with pytest.raises(tl.TokenloomError, match="changes the logits of the next"):
            check_documents_stay_apart(leaking)


@pytest.mark.slow
def test_the_example_stopped_on_two_ranks_and_resumed_on_one_equals_an_unbroken_run(tmp_path, capsys):
    folder = prepared(tmp_path / "texts", some_texts(150, longest=30))
    # torchrun's TCP store would listen on every interface, so both stores are files and gloo is kept to loopback.
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "OMP_NUM_THREADS": "1",
    }
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'rendezvous'}"]

    def losses(launcher, *options):
        command = [str(EXAMPLE), str(folder), "--steps=12", f"--validation={folder}", *options]
        if launcher:
            done = subprocess.run(
                [sys.executable, *launcher, *command], env=environment, capture_output=True, text=True, timeout=600
            )
            assert done.returncode == 0, done.stderr
        else:
            with mock.patch.object(sys, "argv", command):
                runpy.run_path(str(EXAMPLE), run_name="__main__")
        printed = done.stdout if launcher else capsys.readouterr().out
        bits.append(float(printed.partition("validation bits per byte")[2]))
        steps = re.findall(r"step (\d+) loss (\S+) \(texts (\S+)\)", printed)
        assert all(float(loss) == pytest.approx(float(of_source), abs=1e-3) for _, loss, of_source in steps)
        return {int(step): float(loss) for step, loss, _ in steps}

    bits = []
    checkpoint = f"--checkpoint={tmp_path / 'run.pt'}"
    before = losses(torchrun, checkpoint, "--stop-at=5", f"--init-method={(tmp_path / 'ranks').as_uri()}")
    after, unbroken = losses([], checkpoint), losses([])
    assert [*before, *after] == list(range(12)) and len(before) == 5
    assert before | after == pytest.approx(unbroken, abs=1e-4)
    assert unbroken[11] < unbroken[0] - 1
    # One token is one byte here, so the score is near the last loss, in bits.
    assert bits[0] > bits[1] == pytest.approx(bits[2], abs=1e-4) and bits[2] == pytest.approx(
        unbroken[11] / np.log(2), rel=0.15
    )
