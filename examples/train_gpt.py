"""Train a tiny Llama on CPU. Stop it, go on with another number of ranks, and the losses are as in an unbroken run.

pip install torch transformers
tokenloom prepare corpus.jsonl --out data/bytes --tokenizer bytes --splits train=0.99,validation=0.01
torchrun --nproc-per-node 2 examples/train_gpt.py data/bytes --checkpoint run.pt --stop-at 50
python examples/train_gpt.py data/bytes --checkpoint run.pt
"""

import argparse
import math
import os
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.nn import functional

import tokenloom as tl

SIZES = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}


def sum_over_ranks(tensor):
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def losses_of(model, batch):
    """Each target's loss, 0 where none is taken, and the targets."""
    arguments = batch.for_transformers(model.device)
    logits, targets = model(**arguments | {"labels": None}).logits, arguments["shift_labels"]
    return functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none"), targets


def train_step(model, optimizer, batch, source_names):
    """The mean loss over the global batch's targets, so that it does not matter how ranks share the rows.

    Returns that, and the same for each source in the batch.
    """
    losses, targets = losses_of(model, batch)
    by_row = torch.stack([losses.detach().sum(1), (targets != -100).sum(1)], 1)
    by_source = torch.zeros(len(source_names), 2).index_add(0, torch.from_numpy(batch.sources), by_row)
    total, count = sum_over_ranks(by_source).sum(0)
    optimizer.zero_grad()
    (losses.sum() / count.clamp(min=1)).backward()
    for parameter in model.parameters():
        sum_over_ranks(parameter.grad)
    optimizer.step()
    rows = zip(source_names, by_source.tolist(), strict=True)
    return float(total / count.clamp(min=1)), {name: loss / size for name, (loss, size) in rows if size}


@torch.no_grad()
def bits_per_byte(model, dataset, seq_len, global_batch_size):
    """Unlike the loss per token, this compares between tokenizers. Markers such as EOS do not count."""
    token_bytes, sums = torch.tensor(dataset.token_bytes), torch.zeros(2, dtype=torch.float64)
    for batch in tl.Loader(dataset.samples(seq_len), global_batch_size, evaluate=True):
        losses, targets = losses_of(model, batch)
        sizes = torch.where(targets == -100, 0, token_bytes[targets.clamp(min=0)])
        sums += torch.stack([losses[sizes > 0].sum(), sizes.sum()])
    nats, size = sum_over_ranks(sums).tolist()
    return nats / math.log(2) / size


def validation_data(options, rank):
    if options.validation:
        return tl.load(options.validation)
    try:
        return tl.load(options.data, split="validation")
    except tl.TokenloomError as error:
        if rank == 0:
            print(f"No validation: {error}")
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a prepared folder or a config")
    parser.add_argument("--validation", help="data to score at the end; by default the split of that name, if any")
    parser.add_argument("--checkpoint", type=Path, help="read at the start if it is there, and written at the end")
    parser.add_argument("--steps", type=int, default=100, help="of the whole run")
    parser.add_argument("--stop-at", type=int, help="stop when so many steps are done")
    parser.add_argument("--seq-len", type=int, default=64)
    parser.add_argument("--global-batch-size", type=int, default=8)
    parser.add_argument("--seed", type=int, default=0, help="of the order of the samples, and of the first weights")
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other")
    options = parser.parse_args()

    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1:
        dist.init_process_group("gloo", options.init_method, rank=rank, world_size=world_size)
    dataset = tl.load(options.data)
    num_samples = options.steps * options.global_batch_size
    samples = dataset.samples(options.seq_len, seed=options.seed, num_samples=num_samples)
    loader = tl.Loader(samples, options.global_batch_size)  # it reads RANK and WORLD_SIZE too
    validation = validation_data(options, rank)

    torch.manual_seed(options.seed)
    vocab_size = tl.info(dataset)["tokenizer"]["vocab_size"]
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocab_size, **SIZES))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if options.checkpoint and options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    for batch in loader:
        loss, by_source = train_step(model, optimizer, batch, samples.source_names)
        if rank == 0:
            sources = ", ".join(f"{name} {each:.3f}" for name, each in by_source.items())
            print(f"step {batch.step} loss {loss:.6f} ({sources})", flush=True)
        if batch.step + 1 == options.stop_at:
            break

    if options.checkpoint and rank == 0:  # every rank has the same state
        unfinished = options.checkpoint.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
        unfinished.replace(options.checkpoint)
    if validation:
        score = bits_per_byte(model, validation, options.seq_len, options.global_batch_size)
        if rank == 0:
            print(f"validation bits per byte {score:.6f}")
    if world_size > 1:
        dist.barrier()  # so that no rank exits while its last sum is still being cleared away
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
