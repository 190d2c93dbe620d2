"""Hugging Face's Trainer and Lightning's, each unchanged but for one call of `parallel`."""

import tempfile

import lightning
import peft
import psutil
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, default_collate
from transformers import Trainer, TrainerCallback, TrainingArguments

from tests.parallel.comparing import Table, mlp, plain, toy, train

case = Table()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def texts(count):
    """Of different lengths, so that each share has another number of tokens."""
    tokens, mask = torch.randint(1, 50, (count, 8)), torch.arange(8) < torch.randint(3, 9, (count, 1))
    return [
        {"input_ids": each * kept, "attention_mask": kept.long(), "labels": each.where(kept, -100)}
        for each, kept in zip(tokens, mask, strict=True)
    ]


def classified(count):
    return [each | {"labels": each["input_ids"][0] % 2} for each in texts(count)]


def gpt(words=50):
    none = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=words, n_positions=16, n_embd=16, n_layer=1, n_head=2, **none)
    return transformers.GPT2LMHeadModel(config)


def bert():
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    none = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=1, **sizes, **none))


def trainer(model, folder, training, evaluation=None, callbacks=(), **arguments):
    usual = {"max_steps": 4, "per_device_train_batch_size": 8, "learning_rate": 1e-2, "save_strategy": "no"}
    arguments = TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **usual | arguments)
    return Trainer(model, arguments, train_dataset=training, eval_dataset=evaluation, callbacks=list(callbacks))


def accumulate_evaluate_and_resume(make, data, **more):
    """`make` gives a new model. Its loss may be in float32, so the predictions are compared."""
    training, evaluation = data(64), data(16)
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2}
    with tempfile.TemporaryDirectory() as folder:
        trainers = []
        for checkpoint in (None, f"{folder}/checkpoint-2"):
            torch.manual_seed(0)
            trainers.append(trainer(make(), folder, training, evaluation, save_steps=2, **options, **more))
            trainers[-1].train(resume_from_checkpoint=checkpoint)
        unbroken, resumed = (each.model.state_dict() for each in trainers)
        return unbroken, resumed, trainers[1].predict(evaluation).predictions


@case
def trainer_with_a_mean_loss(parallel):
    return accumulate_evaluate_and_resume(lambda: parallel(bert()), classified)


@case
def trainer_with_a_language_model(parallel):
    return accumulate_evaluate_and_resume(lambda: parallel(gpt(), keep="loss"), texts)


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True))


@case
def trainer_with_lora(parallel):
    return accumulate_evaluate_and_resume(lambda: parallel(with_lora(gpt()), keep="loss"), texts)


@case
def only_the_adapter_travels(parallel):
    moved = []

    class Counting(TrainerCallback):
        def on_step_end(self, *_, **__):
            counters = psutil.net_io_counters(pernic=True)["eth0"]
            moved.append(counters.bytes_sent + counters.bytes_recv)

    model = parallel(with_lora(gpt(words=10_000)), keep="loss")
    with tempfile.TemporaryDirectory() as folder:
        trainer(model, folder, texts(64), callbacks=[Counting()], max_steps=8).train()
    adapter, backbone = (sum(p.nbytes for p in model.parameters() if p.requires_grad == is_) for is_ in (True, False))
    if parallel is not plain:
        assert 2 * adapter < (moved[-1] - moved[0]) / 7 < 2 * adapter + 10_000 < backbone / 50, (moved, adapter)
    return model.state_dict()


@case
def trainer_with_checkpointing(parallel):
    results = []
    for reentrant in (False, True):
        model, options = parallel(bert()), {"use_reentrant": reentrant}
        with tempfile.TemporaryDirectory() as folder:
            more = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": options, "max_steps": 2}
            trainer(model, folder, classified(16), **more).train()
        results.append(model.state_dict())
    return results


@case(stays="it changes .*_forward_hooks", spreads=True, exchanges=True)
def hidden_states_and_generation(parallel):
    """The first call for hidden states installs hooks, which stay."""
    model, ids = parallel(gpt()), torch.randint(1, 50, (8, 4))
    data = [[ids], [ids.flip(1)]]
    trained = train(model, lambda x: model(x, output_hidden_states=True, use_cache=False).hidden_states[1].std(), data)
    after = train(model, lambda x: model(x, use_cache=False).logits.square().mean(), data)
    generate = parallel(lambda ids: model.generate(ids, min_new_tokens=3, max_new_tokens=3, pad_token_id=0))
    model.eval()
    return trained, after, generate(ids), generate(ids.flip(1))


def padded_models():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    t5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": 0}
    yield gpt(), texts
    yield bert(), classified
    yield transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=50, dropout_rate=0.0, **t5)), texts
    yield transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **sizes)), texts
    vit = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **sizes))
    yield (
        vit,
        lambda count: [{"pixel_values": torch.randn(3, 8, 8), "labels": torch.tensor(n % 2)} for n in range(count)],
    )


@case(tolerance=1e-6)
def padded_batches_need_no_exchange(parallel):
    """Some of these take a softmax, a norm or their loss in float32. The first rows have no padding."""
    results = []
    for model, samples in padded_models():
        data = [[default_collate(samples(12))] for _ in range(3)]
        for [batch] in data:
            batch.get("attention_mask", torch.empty(0))[:6] = 1
        parallel(model, keep="loss", strict=True)
        results.append(train(model, lambda batch, model=model: model(**batch).loss, data))
    return results


@case(stays="it changes .*_forward_hooks", spreads=True, exchanges=True, tolerance=1e-6)
def experts_with_a_balance_loss_under_strict(parallel):
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "experts_implementation": "eager"}
    config = transformers.Qwen3MoeConfig(
        vocab_size=50, num_hidden_layers=2, output_router_logits=True, **sizes, **experts
    )
    model = parallel(transformers.Qwen3MoeForCausalLM(config), keep="loss", strict=True)
    return train(model, lambda batch: model(**batch).loss, [[default_collate(texts(12))] for _ in range(4)])


@case(exchanges=True)
def generation_whose_rows_end_at_different_lengths(parallel):
    model = gpt(words=4).eval().apply(lambda each: nn.init.normal_(each.weight) if hasattr(each, "weight") else None)
    parallel(model)
    return [model.generate(ids, max_new_tokens=8, pad_token_id=0) for ids in torch.randint(1, 4, (4, 9, 3))]


@case(tolerance=1e-6, most=True)
def seq2seq_trainer_that_predicts_by_generating(parallel):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    config = transformers.T5Config(vocab_size=50, dropout_rate=0.0, **sizes)
    model = parallel(transformers.T5ForConditionalGeneration(config))
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
        generating = {"predict_with_generate": True, "generation_max_length": 6}
        arguments = transformers.Seq2SeqTrainingArguments(folder, max_steps=8, optim="sgd", **quiet, **generating)
        training = transformers.Seq2SeqTrainer(model, arguments, train_dataset=texts(64))
        training.train()
        predicted = training.predict(texts(32))
    return model.state_dict(), predicted.predictions, predicted.metrics["test_loss"]


@case
def a_generation_cache_that_is_not_read(parallel):
    model = parallel(gpt())
    return model(torch.randint(50, (8, 4))).logits.detach()


@case(tolerance=2e-3)
def trainer_in_bfloat16(parallel):
    torch.set_default_dtype(torch.float32)
    model = parallel(bert())
    with tempfile.TemporaryDirectory() as folder:
        trainer(model, folder, classified(32), bf16=True, optim="sgd", learning_rate=0.3).train()
    torch.set_default_dtype(torch.float64)
    return model.state_dict()


class Classifier(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(mlp(width), nn.Linear(width, 3))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        self.log("loss", loss := F.cross_entropy(self(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch):
        self.log("validation", F.cross_entropy(self(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def fit(model, epochs, folder, checkpoint=None):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "precision": "64-true"}
    fitting = lightning.Trainer(max_epochs=epochs, default_root_dir=folder, **quiet, **options)
    loaders = [DataLoader(TensorDataset(*toy(size)), 12, shuffle=size > 24) for size in (48, 24)]
    fitting.fit(model, *loaders, ckpt_path=checkpoint)
    return fitting


@case
def lightning_trainer(parallel):
    with tempfile.TemporaryDirectory() as folder:
        first = fit(parallel(Classifier(5)), 2, folder)
        resumed = fit(parallel(Classifier(5)), 3, folder, first.checkpoint_callback.best_model_path)
    return resumed.lightning_module.state_dict(), resumed.callback_metrics


class CallsItsChild(Classifier):
    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])


class CallsItsForward(Classifier):
    def training_step(self, batch):
        return F.cross_entropy(self.forward(batch[0]), batch[1])


@case(most=True)
def lightning_step_that_calls_a_child(parallel):
    with tempfile.TemporaryDirectory() as folder:
        return fit(parallel(CallsItsChild(5)), 3, folder).lightning_module.state_dict()


@case(most=True)
def lightning_step_that_calls_forward(parallel):
    with tempfile.TemporaryDirectory() as folder:
        return fit(parallel(CallsItsForward(5)), 3, folder).lightning_module.state_dict()


class Scheduled(Classifier):
    def forward(self, x):
        return self.net(x) * (1 + self.current_epoch)


@case(stays=r"\._trainer, which pickling leaves out")
def lightning_forward_that_reads_the_trainer(parallel):
    with tempfile.TemporaryDirectory() as folder:
        return fit(parallel(Scheduled(5)), 2, folder).lightning_module.state_dict()
