"""Whether documents attend to each other under `Trainer`, on either major version of transformers."""

import contextlib
import itertools
from unittest import mock

import torch
import transformers
from transformers import modeling_flash_attention_utils as flash
from transformers.integrations.flash_attention import flash_attention_forward

import tokenloom as tl
from tokenloom.integrations.transformers import TrainerDataset


def _kernel(query, key, value, **unused):
    """FlashAttention's result, on a CPU. The code in transformers that chooses and feeds a kernel is the real one."""
    heads_first = (each.transpose(-2, -3) for each in (query, key, value))
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(-2, -3)


def _kernel_with_bounds(query, key, value, cu_seqlens_q, **unused):
    bounds = itertools.pairwise(cu_seqlens_q.tolist())
    return torch.cat([_kernel(query[begin:end], key[begin:end], value[begin:end]) for begin, end in bounds])


@contextlib.contextmanager
def _kernels_on_cpu():
    def no_options(*arguments, **options):
        return {}

    kernels = (_kernel, _kernel_with_bounds, None, None)
    found = (kernels, no_options) if transformers.__version__ < "5" else ((*kernels, None), (no_options, no_options))
    transformers.AttentionInterface.register("on_cpu", flash_attention_forward)
    with mock.patch.object(flash, "lazy_import_flash_attention", return_value=found):
        yield


def _llama(attention):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=257, initializer_range=0.3, **sizes))
    model.config._attn_implementation = attention
    return model


def loss_error(folder, attention, collator, **options):
    """How far the loss of a step of several packed rows is from that of its documents run one by one."""
    texts = [{"text": f"{n} words " * (n % 3 + 1)} for n in range(10)]
    tl.prepare(texts, folder / "short", tokenizer="bytes")
    dataset = tl.load(folder / "short")
    samples, model = dataset.samples(64, packing="best_fit"), _llama("sdpa")
    documents = [torch.from_numpy(dataset.document(n))[None] for n in range(10)]
    with torch.no_grad():
        total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
    quiet = {"use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), max_steps=1, per_device_train_batch_size=4, **quiet)
    assert 1 < len(samples) <= 4
    with _kernels_on_cpu():
        trainer = transformers.Trainer(_llama(attention), arguments, collator, TrainerDataset(samples, **options))
        return abs(trainer.train().training_loss - total / (dataset.num_tokens - 10))
