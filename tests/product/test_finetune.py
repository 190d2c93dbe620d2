"""A real pretrained model from Hugging Face, fine-tuned across hosts."""

import re
from contextlib import closing
from functools import cache
from pathlib import Path
from statistics import mean

import huggingface_hub
import pytest
from safetensors.torch import load_file

from tests.harness import ROOT, Lab, require

EXAMPLE = ROOT / "examples" / "finetune.py"
PATIENCE = 1800


@pytest.fixture(scope="module")
def pretrained():
    """Its folder, since the private hosts cannot reach the hub."""
    require(Path("/usr/share/wordnet/data.noun").exists(), "needs Debian's wordnet-base")
    files = ["*.json", "model.safetensors", "vocab.txt"]
    try:
        return Path(huggingface_hub.snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files))
    except OSError as error:
        require(False, f"needs the Hugging Face hub: {error}")


def accuracy(process):
    return float(re.search(r"Test accuracy: ([\d.]+)%", process.output)[1])


def test_a_frozen_backbone_never_travels(lab, lan, pretrained):
    network, steps = lan(2, "1gbit"), 20
    argv = [EXAMPLE, "--model", pretrained, "--frozen", "--samples", 32 * steps, "--test-samples", 100]
    server, _ = lab.train(*argv, workers=1, lan=network)

    before, after = (load_file(folder / "model.safetensors") for folder in (pretrained, lab.folder / "runs/finetuned"))
    changed = [name for name, value in after.items() if not value.equal(before.get(name[5:], value + 1))]
    assert {name.rpartition(".")[0] for name in changed} == {"bert.pooler.dense", "classifier"}
    trained_bytes = sum(after[name].nbytes for name in changed)
    # A single copy of the backbone is several times the upper bound.
    for count in network.hosts[1].bytes():
        # Packing makes them smaller, by less than this.
        assert steps * trained_bytes / 3 < count < 1.15 * steps * trained_bytes
    assert accuracy(server) > 50, "guessing gives 12.5"


@pytest.mark.slow
@pytest.mark.timeout(PATIENCE)
def test_trainer_with_lora_learns_and_spreads_every_call(lab, lan, pretrained):
    argv = [EXAMPLE.with_name("trainer_lora.py"), "--model", pretrained, "--samples", 1280, "--test-samples", 320]
    server, _ = lab.spread(*argv, workers=1, lan=lan(2, "1gbit"), timeout=PATIENCE)
    print(server.output)
    assert "50 of 50 calls spread, and workers computed 50%" in server.output
    assert accuracy(server) > 60, "guessing gives 12.5"


IN_FLOAT64 = """
    import copy, os, runpy, sys
    import torch, transformers
    from torch.utils.data import DataLoader
    import paramserver

    example, folder = runpy.run_path(sys.argv[1]), sys.argv[2]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    samples = example["tokenize"](tokenizer, example["definitions"](example["DATA"])[:22])
    loader = DataLoader(samples, 8, collate_fn=transformers.DataCollatorWithPadding(tokenizer))
    small = {"num_hidden_layers": 1, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, num_labels=8, **small).double()
    model.bert.embeddings.requires_grad_(False)
    if os.environ.get("DIFFERS"):
        model.bert.embeddings.position_embeddings.weight.neg_()

    def prepare(model):
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-4)
        return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 2, 6)

    start = copy.deepcopy(model)
    optimizer, schedule = prepare(model)
    run = paramserver.join(model, optimizer, step_scheduler=schedule)
    for epoch in run.epochs(2):
        for batch in run.batches(loader):
            loss = model(**batch).loss
            loss.backward()
            run.step(loss)

    plain = copy.deepcopy(start)
    optimizer, schedule = prepare(plain)
    for batch in [*loader, *loader]:
        plain(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-9)
    assert not model.classifier.weight.equal(start.classifier.weight)
"""


@pytest.mark.slow
def test_padded_dicts_match_plain_pytorch_even_if_a_workers_frozen_weights_differ(lab, lan, pretrained):
    hosts, argv = lan(3).hosts, [lab.script(IN_FLOAT64), EXAMPLE, pretrained]
    server = lab.server(*argv, options=["--min-workers", 2], host=hosts[0])
    for host, differs in zip(hosts[1:], [None, 1], strict=True):
        lab.worker(f"{hosts[0].ip}:5555", *argv, host=host, env={"DIFFERS": differs})
    server.finish(timeout=200)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, pretrained):
    @cache
    def trained(seed):
        with closing(Lab(tmp_path_factory.mktemp("alone"))) as lab:
            process = lab.start("python", EXAMPLE, "--model", pretrained, "--seed", seed)
            process.finish(PATIENCE)
            return accuracy(process)

    return trained


# Dropout alone moves one run by over half a point, so what a lossy mode costs shows only in a mean.
@pytest.mark.slow
@pytest.mark.timeout(2 * PATIENCE)
@pytest.mark.parametrize(
    ("options", "seeds"), [("--compress none", 1), ("--mode local --local-steps 10", 3), ("--compress lowrank", 3)]
)
def test_the_fine_tune_reaches_the_accuracy_of_one_process(lab, lan, pretrained, one_process, options, seeds):
    ours, alone = [], []
    for seed in range(seeds):
        argv = [EXAMPLE, "--model", pretrained, "--seed", seed]
        server, _ = lab.train(*argv, options=options.split(), lan=lan(3, "1gbit"), timeout=PATIENCE)
        ours.append(accuracy(server))
        alone.append(one_process(seed))
    print(f"{options}: {ours}, one process: {alone}")
    assert min(alone) > 80
    assert mean(ours) >= mean(alone) - 1
