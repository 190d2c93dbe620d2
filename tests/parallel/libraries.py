"""TRL, sentence-transformers, diffusers, a detector, Lightning and Seq2SeqTrainer, each with one call of `parallel`.

With REAL_SIZE set, the models are large enough for a second machine to pay, so that the planner uses it by itself.
"""

import os
import random
import tempfile

import datasets
import diffusers
import lightning
import peft
import sentence_transformers as st
import tokenizers
import torch
import transformers
import trl
from torch import nn
from torch.nn import functional as F

from tests.parallel.comparing import Table, sgd, train

case = Table()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
datasets.disable_progress_bars()

REAL_SIZE = bool(os.environ.get("REAL_SIZE"))
WIDTH, LAYERS, LENGTH, STEPS, BATCH = (256, 4, 128, 40, 32) if REAL_SIZE else (16, 2, 6, 16, 8)
WORDS = [f"w{number}" for number in range(60)]
SIZES = {"vocab_size": len(WORDS) + 2, "hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": 2}
TOLERANCE = 1e-5
"""These libraries take their losses in float32."""


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(["<pad>", "<end>", *WORDS])}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def sentences(*columns):
    def sentence():
        return f" {' '.join(random.choices(WORDS, k=random.randint(LENGTH // 2, LENGTH)))} "

    return datasets.Dataset.from_dict({column: [sentence() for _ in range(64)] for column in columns})


def arguments(folder, batch, **more):
    quiet = {"output_dir": folder, "use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    steps = {"max_steps": STEPS, "logging_steps": 1, "per_device_train_batch_size": batch}
    return quiet | steps | {"optim": "sgd", "learning_rate": 0.05, "bf16": False} | more


def trained(trainer):
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return [each["loss"] for each in trainer.state.log_history if "loss" in each], dict(trainer.model.state_dict())


def with_trl(parallel, trainer, config, columns, batch, *, adapter_before):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=4 * WIDTH, **SIZES))
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8)
    model = parallel(peft.get_peft_model(model, lora) if adapter_before else model)
    with tempfile.TemporaryDirectory() as folder:
        calls = 2 if batch > 1 else 4
        options = config(**arguments(folder, batch, gradient_accumulation_steps=calls, gradient_checkpointing=True))
        given = {"train_dataset": sentences(*columns), "peft_config": None if adapter_before else lora}
        return trained(trainer(model, args=options, processing_class=tokenizer(), **given))


def add_trl(name, trainer, config, columns, batch, adapter_before):
    def run(parallel):
        return with_trl(parallel, trainer, config, columns, batch, adapter_before=adapter_before)

    run.__name__ = f"{name}_with_batches_of_{batch}_and_the_adapter_made_{'before' if adapter_before else 'by_it'}"
    case(run, tolerance=TOLERANCE, exchanges=None, most=True)


for before in (True, False):
    for size in (4, 1):
        add_trl("sft", trl.SFTTrainer, trl.SFTConfig, ["text"], size, before)
        add_trl("dpo", trl.DPOTrainer, trl.DPOConfig, ["prompt", "chosen", "rejected"], size, before)


@case(tolerance=TOLERANCE, exchanges=None, most=True)
def sentence_transformer_with_a_contrastive_loss(parallel):
    none = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.BertConfig(intermediate_size=4 * WIDTH, **SIZES, **none)
        transformers.BertModel(config).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
        model = parallel(st.SentenceTransformer(folder, device="cpu"))
        options = st.SentenceTransformerTrainingArguments(**arguments(folder, BATCH))
        loss = st.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
        result = trained(st.SentenceTransformerTrainer(model, options, sentences("anchor", "positive"), loss=loss))
    return result, model.encode(sentences("text")["text"][:12], convert_to_tensor=True)


@case(tolerance=TOLERANCE, exchanges=None, most=True)
def unet(parallel):
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    width, side = (32, 24) if REAL_SIZE else (8, 8)
    sizes = {"block_out_channels": (width, 2 * width), "layers_per_block": 1, "norm_num_groups": 4}
    model, scheduler = parallel(diffusers.UNet2DModel(side, **blocks, **sizes)), diffusers.DDPMScheduler()

    def loss(images):
        noise, times = torch.randn_like(images), torch.randint(1000, (len(images),))
        return F.mse_loss(model(scheduler.add_noise(images, noise, times), times).sample, noise)

    return train(model, loss, [[each] for each in torch.randn(2 * STEPS, 8, 3, side, side)], sgd(model, 1e-3))


@case(tolerance=TOLERANCE, exchanges=None, most=True)
def detector_whose_loss_matches_boxes(parallel):
    sizes = SIZES | {"intermediate_size": 4 * WIDTH, "num_hidden_layers": 2, "num_detection_tokens": 5}
    side = 96 if REAL_SIZE else 16
    config = transformers.YolosConfig(image_size=[side, side], patch_size=8, num_labels=3, **sizes)
    model = parallel(transformers.YolosForObjectDetection(config))

    def scenes():
        counts = random.choices(range(1, 5), k=BATCH)
        labels = [{"class_labels": torch.randint(3, (n,)), "boxes": 0.2 + torch.rand(n, 4) / 2} for n in counts]
        return torch.randn(BATCH, 3, side, side), labels

    data = [scenes() for _ in range(2 * STEPS)]
    return train(model, lambda images, labels: model(images, labels=labels).loss, data, sgd(model, 1e-3))


class Lit(lightning.LightningModule):
    def __init__(self, call):
        super().__init__()
        layers = [nn.Conv2d(3, WIDTH // 4, 3), nn.Tanh(), nn.Conv2d(WIDTH // 4, WIDTH // 4, 3), nn.AdaptiveAvgPool2d(1)]
        self.net, self.call = nn.Sequential(*layers, nn.Flatten()), call

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return F.cross_entropy(self.call(self, batch), batch[:, :, 0, 0].argmax(1))

    def configure_optimizers(self):
        return sgd(self)


def add_lightning(name, call):
    def run(parallel):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
        model, side = parallel(Lit(call)), (20 if REAL_SIZE else 6)
        images = torch.utils.data.DataLoader(torch.randn(STEPS * 32, 3, side, side), 32)
        lightning.Trainer(max_epochs=2, accelerator="cpu", precision="64-true", **quiet).fit(model, images)
        return model.state_dict()

    run.__name__ = f"lightning_step_that_calls_{name}"
    case(run, exchanges=None, most=True)


add_lightning("the_module", lambda self, x: self(x))
add_lightning("its_forward", lambda self, x: self.forward(x))
add_lightning("a_child", lambda self, x: self.net(x))


@case(tolerance=TOLERANCE, exchanges=None, most=True)
def seq2seq_trainer_that_predicts_by_generating(parallel):
    sizes = {"d_model": WIDTH // 2, "d_kv": 8, "d_ff": 2 * WIDTH, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=len(WORDS) + 2, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    model, words = parallel(transformers.T5ForConditionalGeneration(config)), tokenizer()
    pairs = sentences("source", "target").map(lambda pair: words(pair["source"], text_target=pair["target"]))
    with tempfile.TemporaryDirectory() as folder:
        more = {"predict_with_generate": True, "generation_max_length": 8, "max_steps": 2 * STEPS}
        options = transformers.Seq2SeqTrainingArguments(**arguments(folder, BATCH, **more))
        trainer = transformers.Seq2SeqTrainer(model, options, transformers.DataCollatorForSeq2Seq(words), pairs)
        return trained(trainer), trainer.predict(pairs).predictions
