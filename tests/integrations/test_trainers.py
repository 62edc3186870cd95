"""The adapters on the real libraries. Those that need other versions of them are in `pinned_trainers_check.py`."""

import copy
import itertools
import json
import os
import pickle
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as checkpoint
import trainer_runs as runs
import transformers
from flash_attention import loss_error
from helpers import EOS, prepared
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import tokenloom as tl
from tokenloom.integrations.accelerate import prepare_loader
from tokenloom.integrations.grain import SampleSource
from tokenloom.integrations.lightning import DataModule
from tokenloom.integrations.megatron import MegatronDataset
from tokenloom.integrations.torch import BatchDataset, SampleDataset
from tokenloom.integrations.transformers import TrainerDataset, collate_documents

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "ignore::DeprecationWarning")

# The first runs before any other has set $RANK.
RESUMED = [runs.distributed_checkpoint, runs.megatron, runs.grain, runs.fabric, runs.lightning, runs.accelerate]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return runs.write_data(tmp_path_factory.mktemp("trainers"))


@pytest.fixture(scope="module")
def on_two(folder):
    others = [runs.accelerate_by_default, runs.accelerate_with_a_scheduler, runs.lightning_by_default]
    return runs.on_two_ranks(folder, *RESUMED, *others, runs.lightning_validation, runs.fabric_sharded)


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    records = [{"p": f"{n}?", "c": "yes " * (n % 4)} for n in range(50)]
    return tl.load(
        prepared(tmp_path_factory.mktemp("masked") / "data", records, prompt_field="p", completion_field="c")
    )


@pytest.mark.parametrize("run", RESUMED, ids=lambda run: run.__name__)
def test_stopped_on_two_processes_and_resumed_on_one(folder, on_two, run):
    steps, expected = runs.joined(on_two[run]) + run(folder, 0, 1), runs.unbroken(folder)
    if run is runs.grain:  # its ranks take turns within a step
        steps, expected = list(map(sorted, steps)), list(map(sorted, expected))
    assert steps == expected


def test_defaults_that_would_train_wrongly_are_refused(on_two):
    assert all("prepare_loader" in refusal for refusals in on_two[runs.accelerate_by_default] for refusal in refusals)
    assert all("lightning.DataModule" in refusal for refusal in on_two[runs.lightning_by_default])


def test_a_scheduler_under_accelerate_ends_with_the_loader(on_two):
    for refusal, rates in on_two[runs.accelerate_with_a_scheduler]:
        assert "split_batches=True" in refusal and rates == pytest.approx(range(runs.STEPS)[::-1])


def test_fabric_resumes_from_a_sharded_checkpoint(folder, on_two):
    assert runs.joined(on_two[runs.fabric_sharded]) == runs.unbroken(folder)


def test_a_rank_with_no_row_left_does_not_spoil_lightnings_validation(on_two):
    assert on_two[runs.lightning_validation] == pytest.approx([np.log(257)] * 2)


@pytest.mark.parametrize(("size", "world_size"), [(4, 2), (8, 8), (12, 3), (48, 4)])
def test_each_rank_has_targets_in_each_validation_batch_and_each_counts_once(masked, size, world_size):
    samples = masked.samples(24, num_samples=13)
    modules = [DataModule(samples, size, validation=samples, rank=n, world_size=world_size) for n in range(world_size)]
    batches = [batch for module in modules for batch in module.val_dataloader()]

    def targets(indices, targets):
        return [(int(indices[row]), column) for row, column in np.argwhere(np.asarray(targets) != -100).tolist()]

    served = [targets(batch["indices"], batch["targets"]) for batch in batches]
    (whole,) = tl.Loader(samples, 13)
    assert all(served) and sorted(itertools.chain(*served)) == targets(whole.indices, whole.targets)


def test_validation_has_no_batch_that_exclusions_have_emptied(folder, tmp_path):
    tl.select(folder / "a", tmp_path / "most", where="document > 0")
    stages = [{"from_tokens": 0, "exclude": [str(tmp_path / "most")]}]
    samples = tl.load({"type": "file", "path": str(folder / "a"), "stages": stages}).samples(16)
    modules = [DataModule(samples, 2, validation=samples, rank=rank, world_size=2) for rank in range(2)]
    counts = np.array([[int((each["targets"] != -100).sum()) for each in one.val_dataloader()] for one in modules])
    expected = [int((batch.targets != -100).sum()) for batch in tl.Loader(samples, 2, evaluate=True)]
    assert 0 in expected and counts.all()
    assert counts.sum(axis=0).tolist() == [max(count, 2) for count in expected if count]


def test_only_a_shuffle_of_stages_is_refused(folder):
    dataset, plain = SampleDataset(runs.samples_of(folder)), SampleDataset(tl.load(folder / "a").samples(16))
    for rank in [0, 1, 2, 3, 4] * 3:
        assert len(list(DataLoader(dataset, sampler=DistributedSampler(dataset, 5, rank, shuffle=False)))) == 10
    with pytest.raises(tl.TokenloomError, match="allow_shuffle=True"):
        list(DataLoader(SampleDataset(runs.samples_of(folder)), shuffle=True, generator=torch.manual_seed(0)))
    for allowed in (plain, SampleDataset(runs.samples_of(folder), allow_shuffle=True)):
        assert len(list(DataLoader(allowed, shuffle=True))) == len(allowed)


def test_a_process_group_that_starts_after_the_loader_is_used(folder, monkeypatch):
    samples = runs.samples_of(folder)
    early = tl.Loader(samples, 4)
    for name, value in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert next(iter(BatchDataset(early)))["indices"].tolist() == next(iter(early)).indices.tolist() == [2, 3]
    assert len(next(iter(tl.Loader(samples, 4, world_size=1)))) == 4
    with pytest.raises(tl.TokenloomError, match="no rank is known"):
        tl.Loader(samples, 4, world_size=4)


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_distributed_checkpoint_restores_a_run_in_its_second_stage_twice(folder, tmp_path, workers):
    steps = []
    for leg, count in enumerate([6, 3, 2]):
        loader = tl.Loader(runs.samples_of(folder), {0: 2, 64: 4})
        if workers is not None:
            loader = StatefulDataLoader(BatchDataset(loader), batch_size=None, num_workers=workers)
        if leg:
            checkpoint.load({"data": loader}, checkpoint_id=tmp_path / str(leg - 1))
        batches = iter(loader)
        steps += [next(batches).step if workers is None else next(batches)["step"] for _ in range(count)]
        checkpoint.save({"data": loader}, checkpoint_id=tmp_path / str(leg))
    assert steps == list(range(11))


def test_a_distributed_checkpoint_of_version_1_loads_partially(tmp_path):
    stored = Path(__file__).parents[1] / "data/formats/v1"
    state = json.loads((stored / "batch-dataset-state.json").read_text())["origin"] | {"position": 4, "step": 1}
    checkpoint.save({"data": state}, checkpoint_id=tmp_path)
    loader = tl.Loader(tl.load(stored / "staged.yaml").samples(8, seed=1, num_samples=100, packing="concat"), 4)
    checkpoint.load(
        {"data": loader}, checkpoint_id=tmp_path, planner=checkpoint.DefaultLoadPlanner(allow_partial_load=True)
    )
    assert next(iter(loader)).indices.tolist() == [4, 5, 6, 7]


def test_lightnings_epochs_go_on_and_each_validation_is_whole(folder):
    samples, validation = tl.load(folder / "a").samples(64), tl.load(folder / "b").samples(64)
    trainer, model = runs.lightning_trainer(folder, 0, 1, max_epochs=3, reload_dataloaders_every_n_epochs=1)
    trainer.fit(model, DataModule(samples, 4, validation=validation))
    rows = tl.load(folder / "a").samples(64, num_samples=3 * (len(samples) // 4) * 4)[:][:, :-1]
    assert model.trained == rows.reshape(-1, 4, 64).tolist()
    assert model.validated == [0, 1, *list(range(len(tl.Loader(validation, 4, evaluate=True)))) * 3]


@pytest.mark.parametrize("every", [{"every_n_train_steps": 2}, {"every_n_epochs": 1}])
def test_lightning_resumes_from_its_own_checkpoints_within_and_between_epochs(folder, tmp_path, every):
    from lightning.pytorch.callbacks import ModelCheckpoint

    def train(path, *callbacks):
        trainer, model = runs.lightning_trainer(tmp_path, 0, 1, max_epochs=3)
        trainer.callbacks += callbacks
        samples = tl.load(folder / "a").samples(16, num_samples=9)
        trainer.fit(model, DataModule(samples, 2, validation=samples), ckpt_path=path)
        return model.trained

    unbroken = train(None, ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **every))
    for step in (4, 6, 8) if "every_n_train_steps" in every else (4, 8):
        assert train(tmp_path / f"step={step}.ckpt") == unbroken[step:] and len(unbroken) == 12


def test_what_litgpt_would_train_wrongly_is_refused(folder, masked):
    plain = tl.load(folder / "a").samples(16)
    for train, validation, message in [
        (plain, None, "always validates"),
        (tl.load(folder / "a").samples(8), plain, r"samples\(seq_len=16\)"),
        (masked.samples(16, packing="concat"), plain, "loss on every token"),
        (plain, tl.load(folder / "a").samples(16, packing="best_fit"), "loss on every token"),
    ]:
        with pytest.raises(tl.TokenloomError, match=message):
            DataModule(train, validation=validation).connect(batch_size=2, max_seq_length=16)


@pytest.mark.parametrize("reset", [False, True])
def test_megatrons_own_dataset_gives_the_same_items(folder, tmp_path, reset):
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    prefix = str(next((folder / "a").glob("*.idx")).with_suffix(""))
    tokenizer = SimpleNamespace(eod=EOS, vocab_size=257, unique_identifiers={"class": "bytes"})
    flags = dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), reset)
    config = GPTDatasetConfig(0, 32, tokenizer=tokenizer, path_to_cache=str(tmp_path), **flags)
    theirs = GPTDataset(IndexedDataset(prefix), prefix, np.arange(60, dtype=np.int32), None, Split.train, config)
    documents = tl.load(folder / "a").select(theirs.document_index)
    ours = MegatronDataset(
        documents.samples(32, shuffle=False), within_documents=reset, loss_across_documents=not reset
    )
    assert len(ours) == len(theirs)
    for index, row in enumerate(theirs.shuffle_index):
        expected = theirs[index]
        expected["labels"] = torch.where(expected["loss_mask"] > 0, expected["labels"], 0)
        item = ours[int(row)]
        if reset:  # megatron-core gives these two only in later versions, in place of the mask
            starts = np.flatnonzero(expected["position_ids"] == 0).tolist()
            bounds, longest = item.pop("cu_seqlens"), item.pop("max_seqlen")
            assert bounds.tolist() == starts + [32] * (33 - len(starts)) and longest == max(np.diff([*starts, 32]))
            assert (bounds.dtype, longest.dtype, longest.shape) == (torch.int32, torch.int32, ())
        torch.testing.assert_close(item, expected)


def test_the_manuals_provider_for_megatron(folder):
    from megatron.core.datasets.utils import Split

    manual = (Path(__file__).parents[2] / "docs/integrations.md").read_text()
    (code,) = [each for each in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "datasets_provider" in each]
    names = {"tl": tl}
    exec(re.sub(r"data/\w+", str(folder / "a"), code).replace("2048", "16"), names)
    train, validation, test = names["datasets_provider"]([500, None, 0])  # with --full-validation
    assert (len(train), len(validation), test) == (500, len(tl.load(folder / "a").samples(16)), None)
    assert (train.index_split, validation.index_split) == (Split.train, Split.valid)
    with pytest.raises(tl.TokenloomError, match="split must be"):
        MegatronDataset(tl.load(folder / "a").samples(16), split="valid")


def test_megatrons_loss_is_ours_on_masked_data(masked, tmp_path, monkeypatch):
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import vocab_parallel_cross_entropy

    samples = masked.samples(24, packing="best_fit")
    batch, ours = next(iter(DataLoader(MegatronDataset(samples), 4))), next(iter(tl.Loader(samples, 4)))
    logits = torch.randn(4, 24, 257, generator=torch.manual_seed(0))
    expected = torch.nn.functional.cross_entropy(
        logits.transpose(1, 2), torch.from_numpy(ours.targets), reduction="sum"
    )
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", runs.LOOPBACK)
    torch.distributed.init_process_group("gloo", (tmp_path / "meeting").as_uri(), rank=0, world_size=1)
    try:
        monkeypatch.setattr(parallel_state, "_TENSOR_MODEL_PARALLEL_GROUP", torch.distributed.group.WORLD)
        losses = vocab_parallel_cross_entropy(logits, batch["labels"])
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close((losses * batch["loss_mask"]).sum(), expected)
    assert batch["labels"].min() == 0 and np.array_equal(batch["position_ids"], ours.position_ids)


def test_grains_items_have_masks(masked):
    import grain

    samples = masked.samples(24, packing="best_fit")
    batch, ours = grain.MapDataset.source(SampleSource(samples)).batch(4)[0], next(iter(tl.Loader(samples, 4)))
    assert np.array_equal(np.where(batch["loss_mask"], batch["targets"], -100), ours.targets)
    starts = np.diff(batch["segment_ids"], prepend=0).ravel()
    assert np.flatnonzero(starts).tolist() == ours.cu_seqlens[:-1].tolist() and batch["targets"].min() == 0


def test_grain_takes_a_checkpoint_of_the_same_data_and_no_other(folder, tmp_path):
    import grain

    def iterator(path, seed=0):
        source = SampleSource(tl.load(path).samples(16, seed=seed))
        sampler = grain.samplers.IndexSampler(40, grain.sharding.NoSharding(), num_epochs=1)
        return iter(grain.DataLoader(data_source=source, sampler=sampler))

    first, moved = iterator(folder / "a"), iterator(shutil.copytree(folder / "a", tmp_path / "moved"))
    next(first)
    moved.set_state(first.get_state())
    assert next(moved)["indices"] == 1
    for other in (iterator(folder / "b"), iterator(folder / "a", seed=1)):
        with pytest.raises(ValueError, match="DataSource in checkpoint does not match"):
            other.set_state(first.get_state())


def test_the_collator_keeps_attention_within_documents(tmp_path):
    assert loss_error(tmp_path, "sdpa", collate_documents) < 1e-4
    assert loss_error(tmp_path, "on_cpu", collate_documents) < 1e-4
    assert loss_error(tmp_path, "on_cpu", transformers.default_data_collator, within_documents=False) > 0.01


def test_a_collator_may_change_the_items_before_default_collation(tmp_path):
    records = [{"p": f"{n}?", "c": "yes", "r": "no"} for n in range(30)]
    folder = prepared(tmp_path / "pairs", records, prompt_field="p", chosen_field="c", rejected_field="r")
    samples = tl.load(folder).samples(32, packing="best_fit")
    dataset = SampleDataset(samples)
    with pytest.raises(tl.TokenloomError, match="would train on the rejected answers"):
        MegatronDataset(samples)
    with pytest.raises(tl.TokenloomError, match="would train on the rejected answers"):
        TrainerDataset(samples)
    for batch in (next(iter(tl.Loader(samples, 4))), next(iter(DataLoader(dataset, 4)))):
        assert not {"labels", "shift_labels"} & batch.for_transformers().keys()
    apart, whole = default_collate([dataset[n] for n in range(4)]), next(iter(DataLoader(dataset, 4)))
    torch.testing.assert_close(apart, whole)
    assert (
        np.array_equal(whole["pair_ids"], next(iter(tl.Loader(samples, 4))).pair_ids) and whole["pair_ids"].max() == 7
    )
    for place, expected in enumerate([[9, 1], [0, 9]]):
        items = dataset.__getitems__([0, 1])
        items[place]["indices"] = torch.tensor(9)
        assert default_collate(items)["indices"].tolist() == expected and isinstance(items, list)
    for same in (items + [], [] + items, items[:], items.copy(), copy.copy(items), pickle.loads(pickle.dumps(items))):  # noqa: RUF005
        assert type(same) is list and default_collate(same)["indices"].tolist() == [0, 9]
    items = dataset.__getitems__([0, 1])
    items.reverse()
    assert default_collate(items)["indices"].tolist() == [1, 0]


def test_lightning_refuses_a_batch_size_that_would_move_the_end_of_its_epochs(folder, tmp_path):
    samples = tl.load(folder / "a").samples(16, num_samples=48)
    trainer, model = runs.lightning_trainer(tmp_path, 0, 1, max_steps=3)
    trainer.fit(model, DataModule(samples, 8))
    trainer.save_checkpoint(tmp_path / "three.ckpt")
    trainer, model = runs.lightning_trainer(tmp_path, 0, 1, max_epochs=1)
    with pytest.raises(tl.TokenloomError, match="Pass max_steps"):
        trainer.fit(model, DataModule(samples, 4), ckpt_path=tmp_path / "three.ckpt")
    trainer, model = runs.lightning_trainer(tmp_path, 0, 1, max_steps=9)
    trainer.fit(model, DataModule(samples, 4), ckpt_path=tmp_path / "three.ckpt")
    assert model.trained == samples[24:][:, :-1].reshape(-1, 4, 16).tolist()


def accelerator_of_four(deepspeed_config=None, **sizes):
    """What the third process sees. These layouts need GPUs, but their configs are Accelerate's own."""
    from accelerate import DeepSpeedPlugin, ParallelismConfig

    return SimpleNamespace(
        parallelism_config=ParallelismConfig(**sizes) if sizes else None,
        deepspeed_plugin=deepspeed_config and DeepSpeedPlugin(hf_ds_config=deepspeed_config),
        register_for_checkpointing=lambda loader: None,
        process_index=2,
        num_processes=4,
        device="cpu",
    )


def test_accelerates_own_way_to_resume_is_refused(folder):
    from accelerate import skip_first_batches

    with pytest.raises(tl.TokenloomError, match="Leave out skip_first_batches"):
        skip_first_batches(prepare_loader(accelerator_of_four(), tl.load(folder / "a").samples(16), 4), 2)


def test_processes_that_share_rows_under_accelerate_get_the_same(folder, masked, monkeypatch):
    def first_rows(accelerator, samples, **options):
        return next(iter(prepare_loader(accelerator, samples, 4, evaluate=True, **options)))["indices"].tolist()

    monkeypatch.setattr(os, "environ", os.environ.copy())  # the plugin writes its settings there
    plain, packed = tl.load(folder / "a").samples(16), masked.samples(24)
    by_deepspeed = accelerator_of_four({"zero_optimization": {"stage": 1}, "tensor_parallel": {"autotp_size": 2}})
    assert first_rows(accelerator_of_four(), plain) == [2]
    for accelerator in (by_deepspeed, accelerator_of_four(tp_size=2), accelerator_of_four(cp_size=2)):
        assert first_rows(accelerator, plain) == [2, 3]
    with pytest.raises(tl.TokenloomError, match="allow_attention_across_documents=True"):
        first_rows(accelerator_of_four(cp_size=2), packed)
    assert first_rows(accelerator_of_four(cp_size=2), packed, allow_attention_across_documents=True) == [2, 3]
    with pytest.raises(tl.TokenloomError, match="sp_size above 1"):
        first_rows(accelerator_of_four(sp_size=2), plain)


def test_the_collator_refuses_layouts_that_would_lose_the_bounds(masked, monkeypatch):
    packed, joined = ([TrainerDataset(masked.samples(24), within_documents=each)[0]] for each in (True, False))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(tl.TokenloomError, match="torchrun"):
        collate_documents(packed)
    assert "cu_seq_lens_q" not in collate_documents(joined)
    monkeypatch.setenv("LOCAL_RANK", "0")
    assert "cu_seq_lens_q" in collate_documents(packed)
    monkeypatch.setattr("tokenloom.integrations.transformers.accelerate_state", lambda: accelerator_of_four(cp_size=2))
    with pytest.raises(tl.TokenloomError, match="cp_size above 1"):
        collate_documents(packed)
