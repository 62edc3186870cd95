"""Short runs under real trainers. Each is stopped on two processes and goes on with one.

A run takes its folder, rank and world size, and returns the rows of each step. `on_two_ranks` starts this file.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import tokenloom as tl

SIZE, STOP, STEPS, SEQ_LEN = 4, 7, 12, 16
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def write_data(folder):
    """A blend whose second stage begins before the stop."""
    for name in "ab":
        tl.prepare([{"text": f"{name}{n} " * (n % 9 + 1)} for n in range(60)], folder / name, tokenizer="bytes")
    members = [{"type": "file", "path": name} for name in "ab"]
    stage = {"from_tokens": 5 * SIZE * SEQ_LEN, "weights": [0, 1]}
    config = {"type": "blended", "datasets": members, "weights": [3, 1], "stages": [stage]}
    (folder / "mix.json").write_text(json.dumps(config))
    return folder


def samples_of(folder):
    return tl.load(folder / "mix.json").samples(SEQ_LEN, num_samples=SIZE * STEPS)


def unbroken(folder):
    return samples_of(folder)[:][:, :-1].reshape(STEPS, SIZE, SEQ_LEN).tolist()


def on_two_ranks(folder, *runs):
    """What each run returns on each rank. The ranks meet through a file, and talk over loopback."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    names = [run.__name__ for run in runs]
    commands = [[sys.executable, __file__, folder, str(rank), *names] for rank in range(2)]
    ranks = [subprocess.Popen(command, env=environment | {"OMP_NUM_THREADS": "1"}) for command in commands]
    try:
        assert [each.wait(500) for each in ranks] == [0, 0]
    finally:
        for each in ranks:
            each.kill()
    results = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(2)]
    return {run: [each[run.__name__] for each in results] for run in runs}


def joined(by_rank):
    return [first + second for first, second in zip(*by_rank, strict=True)]


def first_steps(batches, world_size):
    """All that is left on one process, and the steps up to the stop on two."""
    batches = iter(batches)
    return [next(batches) for _ in range(STEPS - STOP if world_size == 1 else STOP)]


def refusal_of(action):
    try:
        action()
    except tl.TokenloomError as error:
        return str(error)
    return ""


def distributed_checkpoint(folder, rank, world_size):
    """Nothing but the process group says which rank this is."""
    import torch.distributed.checkpoint as checkpoint
    from torchdata.stateful_dataloader import StatefulDataLoader

    from tokenloom.integrations.torch import BatchDataset

    batches = StatefulDataLoader(BatchDataset(tl.Loader(samples_of(folder), SIZE)), batch_size=None)
    if world_size == 1:
        checkpoint.load({"data": batches}, checkpoint_id=folder / "dcp")
    seen = [batch["input_ids"].tolist() for batch in first_steps(batches, world_size)]
    if world_size > 1:
        checkpoint.save({"data": batches}, checkpoint_id=folder / "dcp")
    return seen


def _accelerator(rank, world_size, **options):
    from accelerate import Accelerator

    if world_size > 1:
        os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        os.environ |= {"MASTER_ADDR": "127.0.0.1"}
    return Accelerator(cpu=True, **options)


def accelerate(folder, rank, world_size):
    from tokenloom.integrations.accelerate import prepare_loader

    accelerator = _accelerator(rank, world_size)
    assert accelerator.num_processes == world_size
    loader = prepare_loader(accelerator, samples_of(folder), SIZE)
    _, loader = accelerator.prepare(torch.nn.Embedding(257, 2), loader)
    if world_size == 1:
        accelerator.load_state(folder / "accelerate")
    seen = [batch["input_ids"].tolist() for batch in first_steps(loader, world_size)]
    if world_size > 1:
        accelerator.save_state(folder / "accelerate")
    return seen


def accelerate_by_default(folder, rank, world_size):
    from tokenloom.integrations.torch import BatchDataset

    accelerator, refusals = _accelerator(rank, world_size), []
    for dispatch in (None, False):
        accelerator.dataloader_config.dispatch_batches = dispatch
        loader = torch.utils.data.DataLoader(BatchDataset(tl.Loader(samples_of(folder), SIZE)), batch_size=None)
        refusals.append(refusal_of(lambda loader=loader: list(accelerator.prepare(loader))))
    return refusals


def accelerate_with_a_scheduler(folder, rank, world_size):
    """The refusal under the defaults, and with its advice, the learning rate after each step."""
    from accelerate import DataLoaderConfiguration

    from tokenloom.integrations.accelerate import prepare_loader

    def rates(**options):
        accelerator = _accelerator(rank, world_size, **options)
        loader = prepare_loader(accelerator, samples_of(folder), SIZE)
        optimizer = torch.optim.SGD(torch.nn.Embedding(257, 2).parameters(), lr=len(loader))
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / len(loader))
        optimizer, scheduler = accelerator.prepare(optimizer, scheduler)
        seen = []
        for _ in loader:
            optimizer.step()
            scheduler.step()
            seen += scheduler.get_last_lr()
        return seen

    return refusal_of(rates), rates(dataloader_config=DataLoaderConfiguration(split_batches=True))


def lightning_trainer(folder, rank, world_size, **options):
    """A trainer, and a model that notes the rows that it is given."""
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.embedding, self.trained, self.validated = torch.nn.Embedding(257, 2), [], []

        def training_step(self, batch):
            self.trained.append(batch["input_ids"].tolist())
            return self.embedding(batch["input_ids"]).sum()

        def validation_step(self, batch):
            self.validated.append(batch["step"])
            logits = torch.zeros(batch["targets"].numel(), 257)
            self.log("loss", torch.nn.functional.cross_entropy(logits, batch["targets"].flatten()), sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    if world_size > 1:
        os.environ |= {"LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        options["strategy"] = "ddp"
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    return lightning.Trainer(
        accelerator="cpu", devices=world_size, default_root_dir=folder, **quiet, **options
    ), Model()


def lightning(folder, rank, world_size):
    from tokenloom.integrations.lightning import DataModule

    trainer, model = lightning_trainer(folder, rank, world_size, max_steps=STEPS if world_size == 1 else STOP)
    data, path = DataModule(samples_of(folder), SIZE), folder / "lightning.ckpt"
    trainer.fit(model, data, ckpt_path=path if world_size == 1 else None)
    if world_size > 1:
        trainer.save_checkpoint(path)
    return model.trained


def lightning_by_default(folder, rank, world_size):
    from tokenloom.integrations.torch import SampleDataset

    trainer, model = lightning_trainer(folder, rank, world_size, max_steps=STEPS, limit_val_batches=0)
    loader = torch.utils.data.DataLoader(SampleDataset(samples_of(folder)), batch_size=16)
    return refusal_of(lambda: trainer.fit(model, loader))


def lightning_validation(folder, rank, world_size):
    """The second rank has no row of the last batch."""
    from tokenloom.integrations.lightning import DataModule

    trainer, model = lightning_trainer(folder, rank, world_size)
    data = DataModule(samples_of(folder), SIZE, validation=tl.load(folder / "a").samples(SEQ_LEN, num_samples=SIZE + 1))
    return trainer.validate(model, data, verbose=False)[0]["loss"]


def fabric_sharded(folder, rank, world_size):
    """Stopped and resumed on the same ranks."""
    import lightning
    from lightning.fabric.strategies import ModelParallelStrategy
    from torch.distributed.fsdp import fully_shard

    from tokenloom.integrations.lightning import DataModule

    def sharded(model, mesh):
        return fully_shard(model, mesh=mesh["data_parallel"])

    def started():
        loader = fabric.setup_dataloaders(DataModule(samples_of(folder), SIZE).train_dataloader())
        return {"model": fabric.setup(torch.nn.Embedding(258, 2)), "data": loader}

    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=ModelParallelStrategy(sharded, 2, 1))
    fabric.launch()
    before, after = started(), started()
    seen = first_steps(before["data"], world_size)
    fabric.save(folder / "sharded", before)
    assert (folder / "sharded").is_dir()
    fabric.load(folder / "sharded", after)
    return [batch["input_ids"].tolist() for batch in [*seen, *after["data"]]]


def fabric(folder, rank, world_size):
    """The calls that litgpt makes."""
    import lightning

    from tokenloom.integrations.lightning import DataModule

    if world_size > 1:
        os.environ |= {"LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    fabric = lightning.Fabric(accelerator="cpu", devices=world_size, strategy="ddp" if world_size > 1 else "auto")
    fabric.launch()
    data = DataModule(samples_of(folder), validation=tl.load(folder / "a").samples(SEQ_LEN))
    data.connect(tokenizer=None, batch_size=SIZE // world_size, max_seq_length=SEQ_LEN)
    loader = fabric.setup_dataloaders(data.train_dataloader())
    if world_size == 1:
        fabric.load(folder / "fabric.ckpt", {"data": loader})
    seen = [rows[:, :-1].tolist() for rows in first_steps(loader, world_size)]
    if world_size > 1:
        fabric.save(folder / "fabric.ckpt", {"data": loader})
    return seen


def megatron(folder, rank, world_size):
    """Megatron keeps a count of samples, and deals out those that follow. That sampler is not in megatron-core."""
    from tokenloom.integrations.megatron import MegatronDataset

    consumed, share = STOP * SIZE if world_size == 1 else 0, SIZE // world_size
    sampler = [range(first, first + share) for first in range(consumed + rank * share, STEPS * SIZE, SIZE)]
    loader = torch.utils.data.DataLoader(MegatronDataset(samples_of(folder)), batch_sampler=sampler)
    return [batch["tokens"].tolist() for batch in first_steps(loader, world_size)]


def grain(folder, rank, world_size):
    import grain

    from tokenloom.integrations.grain import SampleSource

    ours = grain.MapDataset.source(SampleSource(samples_of(folder)))[rank::world_size]
    batches = iter(ours.batch(SIZE // world_size, drop_remainder=True).to_iter_dataset())
    if world_size == 1:
        batches.set_state(json.loads((folder / "grain-0.json").read_text()))
    seen = [batch["input_ids"].tolist() for batch in first_steps(batches, world_size)]
    if world_size > 1:
        (folder / f"grain-{rank}.json").write_text(json.dumps(batches.get_state()))
    return seen


def let_torchtitan_import():
    """torchtitan 0.4 wants a newer torch for its pipelined experts, which nothing here uses."""
    from torch.distributed import pipelining

    for name in ("analyze_pipeline_activation_liveness", "PipelineStageInfo"):
        vars(pipelining).setdefault(name, None)


def torchtitan(folder, rank, world_size):
    """Its trainer needs a GPU, so this builds the loader and the checkpoints as that does."""
    let_torchtitan_import()
    from torchtitan.components.checkpointer import DATALOADER, CheckpointManager

    from tokenloom.integrations.torchtitan import DataLoader

    sizes = {"max_context_length": SEQ_LEN, "num_tokens_per_microbatch": SIZE // world_size * SEQ_LEN}
    config = DataLoader.Config(dataset_path=str(folder / "mix.json"))
    loader = config.build(dp_world_size=world_size, dp_rank=rank, tokenizer=None, **sizes)
    model = torch.nn.Embedding(257, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    checkpoints = CheckpointManager.Config(interval=STOP, keep_latest_k=0).build(
        model_parts=[model],
        optimizers=optimizer,
        lr_schedulers=torch.optim.lr_scheduler.ConstantLR(optimizer),
        ema=None,
        extra_states={DATALOADER: loader},
        sd_adapter=None,
        base_folder=str(folder / "titan"),
    )
    assert checkpoints.load() == (world_size == 1)
    batches = first_steps(loader, world_size)
    if world_size > 1:
        checkpoints.save(STOP)
    loader.close()
    return [batch.input.view(-1, SEQ_LEN).tolist() for batch in batches]


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), int(sys.argv[2])
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=2)
    results = {}
    for name in sys.argv[3:]:
        results[name] = globals()[name](folder, rank, 2)
        dist.barrier()
    (folder / f"rank-{rank}.json").write_text(json.dumps(results))
    dist.destroy_process_group()
