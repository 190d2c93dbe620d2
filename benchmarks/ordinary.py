"""Ordinary models with random weights. They have no dropout, so that exact contenders must agree on the loss."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import data, models
from benchmarks.pretrained import need
from benchmarks.workloads import MakeOptimizer, cross_entropy, sgd


@dataclass(frozen=True)
class Ordinary:
    build: Callable[[], nn.Module]
    samples: Callable[[Tensor], Sequence[Tensor]]  # By their numbers.
    loss: Callable[[nn.Module, Sequence[Tensor]], Tensor]
    optimizer: MakeOptimizer
    call_size: int
    calls: int = 1  # In a step.
    trains: bool = True
    batch_norm: str = "whole"
    power_sgd: int | None = None  # That hook's rank for DDP. paramserver then has `--compress auto`.

    @lru_cache(maxsize=1)  # noqa: B019
    def original(self) -> nn.Module:
        """Built before the fork, so that no process spends time on it."""
        self.batch(0)
        torch.manual_seed(0)
        return self.build().train(self.trains)

    def copy(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        model = copy.deepcopy(self.original())
        return model, self.optimizer([each for each in model.parameters() if each.requires_grad])

    def trained_bytes(self) -> int:
        return sum(each.nbytes for each in self.original().parameters() if each.requires_grad) * self.trains

    def whole_batch(self, step: int) -> Sequence[Tensor]:
        return [torch.cat(parts) for parts in zip(*self.batch(step), strict=True)]

    def batch(self, step: int, machine: int = 0, machines: int = 1) -> list[Sequence[Tensor]]:
        """The calls of one machine's even part of a step."""
        size = self.calls * self.call_size
        numbers = torch.arange(step * size, (step + 1) * size).chunk(machines)[machine]
        return [self.samples(call) for call in numbers.split(self.call_size)]


def _images(numbers: Tensor) -> Sequence[Tensor]:
    images = data.images("train")
    return images[numbers % len(images)]


def _colour_images(numbers: Tensor) -> Sequence[Tensor]:
    """Of CIFAR's shape."""
    images, labels = _images(numbers)
    return F.pad(images, (2, 2, 2, 2), "replicate").repeat(1, 3, 1, 1), labels


def _passages(length: int, symbols: int, numbers: Tensor) -> Sequence[Tensor]:
    every = data.tokens().unfold(0, length, length)
    return [every[numbers % len(every)] % symbols]


def _next_token_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return model(input_ids=batch[0], labels=batch[0]).loss


def _image_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return model(pixel_values=batch[0], labels=batch[1]).loss


def _class_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return model(input_ids=batch[0], labels=batch[0][:, 0] % 2).loss


def _gpt(**sizes: int) -> nn.Module:
    need("transformers")
    from transformers import GPT2Config, GPT2LMHeadModel

    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"n_layer": 6} | sizes
    return GPT2LMHeadModel(GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **no_dropout, **sizes))


def lora(**sizes: int) -> nn.Module:
    need("peft")
    from peft import LoraConfig, get_peft_model

    return get_peft_model(_gpt(**sizes), LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))


def _minilm() -> nn.Module:
    need("transformers")
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    return BertForSequenceClassification(BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **sizes))


def _vit() -> nn.Module:
    need("transformers")
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 192, "num_hidden_layers": 6, "num_attention_heads": 3, "intermediate_size": 768}
    return ViTForImageClassification(ViTConfig(image_size=32, patch_size=4, num_labels=10, **sizes))


def _llama() -> nn.Module:
    need("transformers")
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 688}
    return LlamaForCausalLM(LlamaConfig(vocab_size=models.VOCABULARY, **sizes))


_RESNET_20 = Ordinary(models.resnet20, _colour_images, cross_entropy, sgd(0.01), 128)
_RESNET_18 = Ordinary(models.resnet18, _colour_images, cross_entropy, sgd(0.01), 32)
_ADAMW = partial(torch.optim.AdamW, lr=2e-4)
_SMALL_GPT = partial(_gpt, n_embd=384, n_head=6, vocab_size=65, n_positions=128)
_MINILM = partial(Ordinary, _minilm, partial(_passages, 64, models.VOCABULARY), _class_loss, _ADAMW)
_LORA = partial(Ordinary, lora, partial(_passages, 32, models.VOCABULARY), _next_token_loss, _ADAMW)

WORKLOADS = {
    "mnist": Ordinary(models.mnist_net, _images, cross_entropy, _ADAMW, 64),
    "resnet-20": _RESNET_20,
    "resnet-20-share": replace(_RESNET_20, batch_norm="share"),
    "resnet-18": _RESNET_18,
    "resnet-18-compressed": replace(_RESNET_18, power_sgd=4),
    "gpt": Ordinary(_SMALL_GPT, partial(_passages, 128, 65), _next_token_loss, _ADAMW, 8),
    "minilm": _MINILM(16),
    "minilm-accumulating": _MINILM(8, calls=4),
    "minilm-evaluating": _MINILM(32, trains=False),
    "lora": _LORA(8),
    "lora-one": _LORA(1, calls=8),
    "vit": Ordinary(_vit, _colour_images, _image_loss, _ADAMW, 32),
    "llama-accumulating": Ordinary(_llama, partial(_passages, 128, models.VOCABULARY), _next_token_loss, _ADAMW, 4, 4),
}
