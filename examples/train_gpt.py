"""Train a tiny GPT on CPU. Stop it, go on with another number of ranks, and the losses are those of an unbroken run.

tokenloom prepare corpus.jsonl --out data/bytes --tokenizer bytes
torchrun --nproc-per-node 2 examples/train_gpt.py data/bytes --checkpoint run.pt --stop-at 50
python examples/train_gpt.py data/bytes --checkpoint run.pt
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import tokenloom as tl

WIDTH, HEADS, LAYERS = 64, 4, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, visible):
        query, key, value = self.attend(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(
            functional.scaled_dot_product_attention(query, key, value, visible).transpose(1, 2).flatten(2)
        )
        return x + self.feed(x)


class GPT(nn.Module):
    def __init__(self, vocab_size, seq_len):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, WIDTH), nn.Embedding(seq_len, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocab_size))

    def forward(self, input_ids, position_ids):
        documents = (position_ids == 0).cumsum(1)
        visible = (documents[:, :, None] == documents[:, None, :]).tril()[:, None]  # earlier, in the same document
        x = self.tokens(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            x = block(x, visible)
        return self.head(x)


def sum_over_ranks(tensor):
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def train_step(model, optimizer, batch):
    """The mean loss over the global batch's targets, so that it does not matter how ranks share the rows."""
    input_ids, position_ids, targets = map(torch.from_numpy, (batch.input_ids, batch.position_ids, batch.targets))
    count = sum_over_ranks((targets != -100).sum()).clamp(min=1)
    loss = functional.cross_entropy(model(input_ids, position_ids).flatten(0, 1), targets.flatten(), reduction="sum")
    optimizer.zero_grad()
    (loss / count).backward()
    for parameter in model.parameters():
        sum_over_ranks(parameter.grad)
    optimizer.step()
    return float(sum_over_ranks(loss.detach()) / count)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a prepared folder or a config")
    parser.add_argument("--checkpoint", type=Path, help="read at the start if it is there, and written at the end")
    parser.add_argument("--steps", type=int, default=100, help="of the whole run")
    parser.add_argument("--stop-at", type=int, help="stop when so many steps are done")
    parser.add_argument("--seq-len", type=int, default=64)
    parser.add_argument("--global-batch-size", type=int, default=8)
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other")
    options = parser.parse_args()

    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world_size > 1:
        dist.init_process_group("gloo", options.init_method, rank=rank, world_size=world_size)
    dataset = tl.load(options.data)
    samples = dataset.samples(options.seq_len, seed=0, num_samples=options.steps * options.global_batch_size)
    loader = tl.Loader(samples, options.global_batch_size)  # it reads RANK and WORLD_SIZE too

    torch.manual_seed(0)
    model = GPT(tl.info(dataset)["tokenizer"]["vocab_size"], options.seq_len)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if options.checkpoint and options.checkpoint.exists():
        for name, state in torch.load(options.checkpoint, weights_only=True).items():
            parts[name].load_state_dict(state)

    for batch in loader:
        loss = train_step(model, optimizer, batch)
        if rank == 0:
            print(f"step {batch.step} loss {loss:.6f}", flush=True)
        if batch.step + 1 == options.stop_at:
            break

    if options.checkpoint and rank == 0:  # every rank has the same state
        unfinished = options.checkpoint.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
        unfinished.replace(options.checkpoint)
    if world_size > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
