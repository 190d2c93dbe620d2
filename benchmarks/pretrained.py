"""Workloads from Hugging Face. They are loaded before the fork, since the LAN's hosts cannot reach the hub."""

import copy
import importlib.util
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks.workloads import Workload
from testbed import Unavailable

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def need(package: str) -> None:
    if not importlib.util.find_spec(package):
        raise Unavailable(f"needs {package}")


def _loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return model(input_ids=batch[0], attention_mask=batch[1], labels=batch[2]).loss


def _workload(model: nn.Module, samples: TensorDataset, batch_size: int) -> Workload:
    held_out, rest = samples[:64], TensorDataset(*samples[64:])
    optimizer = partial(torch.optim.AdamW, lr=2e-4, fused=True)
    evaluate = torch.no_grad()(lambda trained: _loss(trained, held_out).item())
    return Workload(lambda: copy.deepcopy(model).train(), lambda: rest, evaluate, optimizer, batch_size, _loss)


def finetune() -> Workload:
    """The task of examples/finetune.py, without dropout, so that exact contenders must end on one loss."""
    need("transformers")
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

    from examples import finetune as example

    if not example.DATA.is_dir():
        raise Unavailable("needs Debian's wordnet-base")
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    texts, labels = zip(*example.definitions(example.DATA)[:3200], strict=True)
    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=example.TOKENS, return_tensors="pt")
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(
        ENCODER, num_labels=len(example.CLASSES), hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    return _workload(model, TensorDataset(tokens["input_ids"], tokens["attention_mask"], torch.tensor(labels)), 32)


def narrow_distilbert() -> Workload:
    """All of DistilBERT's modules and tensors, so narrow that computing and moving them takes next to nothing."""
    need("transformers")
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    torch.manual_seed(0)
    model = DistilBertForSequenceClassification(DistilBertConfig(vocab_size=100, dim=12, hidden_dim=12))
    tokens = torch.randint(100, (1024, 4))
    return _workload(model, TensorDataset(tokens, torch.ones_like(tokens), tokens[:, 0] % 2), 8)
