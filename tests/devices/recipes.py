"""What people do on a GPU, each trained plainly and with `parallel`: recipes.py DEVICE, as the script of a real run.

It records how far apart the two came, and how many calls were spread. RECIPES is a pattern that chooses among them.
"""

import contextlib
import json
import os
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import paramserver
from benchmarks import models
from tests.parallel.comparing import plain, reports, seeded

DEVICE, STEPS = sys.argv[1], 6
EXACT, SINGLE, HALF = 1e-9, 1e-2, 5e-2
"""Of the change in the weights: in float64, in float32 with TF32 allowed, and in 16 bits."""
recipes = {}


def recipe(tolerance):
    return lambda run: recipes.setdefault(run.__name__, (run, tolerance))


def weights(model):
    return torch.cat([each.detach().double().flatten().cpu() for each in model.state_dict().values()])


def change(parallel, model, batch, loss=None, optimizer=None, autocast=None):
    """Of the weights, after a few steps. `batch` makes one on the CPU."""
    before, batches = weights(model), [batch() for _ in range(STEPS)]
    model = parallel(model.to(DEVICE))
    optimizer = (optimizer or (lambda each: torch.optim.SGD(each, 0.01)))(model.parameters())
    scaler = torch.amp.GradScaler(DEVICE, 256.0, enabled=autocast is torch.float16)
    for each in batches:
        *inputs, labels = (tensor.to(DEVICE) for tensor in each)
        with torch.autocast(DEVICE, autocast, enabled=bool(autocast)):
            value = loss(model, *inputs, labels) if loss else F.cross_entropy(model(*inputs), labels)
        scaler.scale(value).backward()
        scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    return weights(model) - before


def samples(*shape, dtype=torch.float32):
    return lambda: (torch.randn(32, *shape).to(dtype), torch.randint(10, (32,)))


def mlp():
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 10))


def convolutions():
    layers = [each for size in (3, 16) for each in (nn.Conv2d(size, 16, 3), nn.BatchNorm2d(16), nn.GELU())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 12 * 12, 10))


def gpt():
    import transformers

    none = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=200, n_positions=32, n_embd=64, n_layer=2, n_head=2, **none)
    return transformers.GPT2LMHeadModel(config)


def passages():
    return [torch.randint(200, (16, 32))]


def own_loss(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


@recipe(EXACT)
def resnet(parallel):
    return change(parallel, models.resnet20().double(), samples(3, 32, 32, dtype=torch.float64))


@recipe(SINGLE)
def cudnn_with_channels_last(parallel):
    return change(parallel, convolutions().to(memory_format=torch.channels_last), samples(3, 16, 16))


@recipe(HALF)
def batch_norm_in_float16_with_a_scaler(parallel):
    return change(parallel, convolutions(), samples(3, 16, 16), autocast=torch.float16)


@recipe(HALF)
def a_language_model_in_bfloat16(parallel):
    return change(parallel, gpt(), passages, own_loss, autocast=torch.bfloat16)


@recipe(SINGLE)
def a_language_model_with_checkpointing(parallel):
    (model := gpt()).gradient_checkpointing_enable()
    return change(parallel, model, passages, own_loss)


@recipe(EXACT)
def a_fused_optimizer(parallel):
    fused = lambda each: torch.optim.AdamW(each, 0.01, fused=True)  # noqa: E731
    return change(parallel, mlp().double(), samples(64, dtype=torch.float64), optimizer=fused)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers, self.head = kind(8, 32, 2, batch_first=True, bidirectional=True), nn.Linear(64, 10)

    def forward(self, x):
        self.layers.flatten_parameters()
        return self.head(self.layers(x)[0][:, -1])


@recipe(EXACT)
def an_lstm(parallel):
    return change(parallel, Recurrent(nn.LSTM).double(), samples(5, 8, dtype=torch.float64))


@recipe(HALF)
def a_gru_in_float16(parallel):
    return change(parallel, Recurrent(nn.GRU), samples(5, 8), autocast=torch.float16)


class ReadsTheSwitches(nn.Linear):
    """As Hugging Face's speech models do around their loss, and as the compiler does."""

    def forward(self, x):
        torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32
        with torch.backends.cudnn.flags(enabled=False):
            return super().forward(x)


@contextlib.contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@recipe(SINGLE)
def tf32_whose_switches_the_model_reads(parallel):
    with tf32():
        return change(parallel, ReadsTheSwitches(64, 10), samples(64))


class Dropping(nn.Module):
    """Its output is proportional to `values`, whichever masks are drawn."""

    def __init__(self):
        super().__init__()
        self.values, self.keys = nn.Linear(64, 64, bias=False), nn.Linear(64, 64)

    def attend(self, x):
        keys, values = self.keys(x)[:, None], self.values(x)[:, None]
        return F.dropout(F.scaled_dot_product_attention(keys, keys, values, dropout_p=0.3)).relu()

    def forward(self, x):
        return checkpoint(self.attend, x, use_reentrant=False)


def with_the_masks_of_forward(parallel, dtype):
    """By Euler's theorem each is 1, if backward had the masks that forward drew."""
    model, ratios = parallel(Dropping().to(DEVICE, dtype)), []
    for _ in range(STEPS):
        (total := model(torch.randn(32, 16, 64).to(DEVICE, dtype)).double().sum()).backward()
        ratios.append((model.values.weight.double() * model.values.weight.grad).sum().item() / total.item())
        model.zero_grad()
    return torch.tensor(ratios, dtype=torch.float64)


@recipe(EXACT)
def dropout_under_checkpointing(parallel):
    return with_the_masks_of_forward(parallel, torch.float64)


@recipe(HALF)
def flash_attention_with_dropout(parallel):
    return with_the_masks_of_forward(parallel, torch.bfloat16)


def hold_up_the_queue(*_):
    if DEVICE == "cuda":
        torch.cuda._sleep(50_000_000)


@recipe(EXACT)
def a_pinned_loader_and_a_stream_of_its_own(parallel):
    before, on_gpu = weights(model := mlp().double()), DEVICE == "cuda"
    data = TensorDataset(torch.randn(32 * STEPS, 64).double(), torch.randint(10, (32 * STEPS,)))
    optimizer = torch.optim.SGD(parallel(model.to(DEVICE)).parameters(), 0.1)
    with torch.cuda.stream(torch.cuda.Stream() if on_gpu else None):
        for x, y in DataLoader(data, 32, pin_memory=on_gpu):
            F.cross_entropy(model(x.to(DEVICE, non_blocking=True)), y.to(DEVICE, non_blocking=True)).backward()
            # The step is still in the queue when the next call begins.
            hold_up_the_queue()
            optimizer.step(), optimizer.zero_grad()
        return weights(model) - before


@recipe(EXACT)
def a_backward_that_is_still_in_the_queue(parallel):
    model = mlp().double()

    def slow_loss(model, x, y):
        (scores := model(x)).register_hook(hold_up_the_queue)
        return F.cross_entropy(scores, y)

    return change(parallel, model, samples(64, dtype=torch.float64), slow_loss)


@recipe(SINGLE)
def compiled(parallel):
    (model := mlp()).compile(backend="inductor" if DEVICE == "cuda" else "aot_eager")
    return change(parallel, model, samples(64))


@recipe(HALF)
def the_trainer_with_lora_in_bfloat16(parallel):
    import peft
    import transformers

    model = peft.get_peft_model(gpt(), peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True))
    before, data = weights(model), [{"input_ids": each, "labels": each} for each in torch.randint(200, (96, 32))]
    options = {"optim": "sgd", "learning_rate": 0.1, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    with tempfile.TemporaryDirectory() as folder:
        options |= {"bf16": True, "use_cpu": DEVICE == "cpu", "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, save_strategy="no", **options)
        transformers.Trainer(parallel(model), arguments, train_dataset=data).train()
    return weights(model) - before


@recipe(HALF)
def lightning_in_mixed_precision(parallel):
    import lightning

    class Net(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = convolutions()

        def training_step(self, batch, _):
            self.log("loss", loss := F.cross_entropy(self.net(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    before = weights(model := Net())
    data = TensorDataset(torch.randn(32 * STEPS, 3, 16, 16), torch.randint(10, (32 * STEPS,)))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(accelerator=DEVICE, devices=1, max_epochs=1, precision="bf16-mixed", **quiet)
    trainer.fit(parallel(model), DataLoader(data, 32))
    return weights(model) - before


def compared(run, tolerance):
    expected = seeded(run, plain)
    with reports() as made:
        found = seeded(run, paramserver.parallel)
    error = float((found - expected).norm() / expected.norm())
    stayed = [f"{each.name}: {why}" for each in made for why in each.whole]
    return {"error": error, "tolerance": tolerance, "spread": max(each.spread for each in made), "stayed": stayed}


if __name__ == "__main__":
    results = {}
    for name, (run, tolerance) in recipes.items():
        if re.search(os.environ.get("RECIPES", ""), name):
            began = time.perf_counter()
            try:
                results[name] = compared(run, tolerance)
            except Exception:
                results[name] = {"raised": traceback.format_exc()}
            print(f"{name}, {time.perf_counter() - began:.1f} s: {results[name]}")
    Path("results.json").write_text(json.dumps(results))
