"""Fine-tune a pretrained text encoder with LoRA and an unchanged Hugging Face Trainer, on the task of finetune.py.

    paramserver run --workers 2 examples/trainer_lora.py

Across machines, start the server, then paste the command that it prints on each of the others:

    paramserver server examples/trainer_lora.py

Every machine needs `pip install transformers accelerate peft`. Only the server needs the model and the data: Debian's
package wordnet-base, or its data.noun in `--data DIR`. The encoder is sent once, and then only the adapter travels.
"""

import argparse
from pathlib import Path

from finetune import CLASSES, DATA, MODEL, TEST_SAMPLES, definitions, tokenize
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

import paramserver


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--data", type=Path, default=DATA, metavar="DIR")
    parser.add_argument("--samples", type=int, default=3200, help="train on this many definitions")
    parser.add_argument("--test-samples", type=int, default=TEST_SAMPLES)
    parser.add_argument("--output", default="runs/lora", metavar="DIR")
    parser.add_argument("--resume", action="store_true", help="from the latest checkpoint in --output")
    args = parser.parse_args()

    set_seed(0)
    pairs, tokenizer = definitions(args.data), AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForSequenceClassification.from_pretrained(args.model, id2label=dict(enumerate(CLASSES.values())))
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=32))
    model = paramserver.parallel(model)

    arguments = TrainingArguments(
        args.output,
        num_train_epochs=1,
        learning_rate=3e-3,
        per_device_train_batch_size=32,
        per_device_eval_batch_size=32,
        save_steps=20,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=tokenize(tokenizer, pairs[TEST_SAMPLES:][: args.samples]),
        eval_dataset=tokenize(tokenizer, pairs[:TEST_SAMPLES][: args.test_samples]),
        processing_class=tokenizer,
        compute_metrics=lambda result: {"accuracy": (result.predictions.argmax(1) == result.label_ids).mean()},
    )
    trainer.train(resume_from_checkpoint=args.resume)
    trainer.save_model()
    print(f"Test accuracy: {trainer.evaluate()['eval_accuracy']:.2%}")


if __name__ == "__main__":
    main()
