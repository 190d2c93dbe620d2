"""The one file that holds every published figure: by case, then by contender."""

import json
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).parents[1]
PUBLISHED = ROOT / "benchmarks" / "results.json"
FIRST_STEPS = 20
LINKS = {"1gbit": 1000, "125mbit": 125}
"""The rates at which the ordinary models are measured, in Mbit."""
DELAYS = {"no-delay": 0.0, "5ms": 0.005}
"""In seconds, each way."""
ORDINARY = {
    "mnist": "MNIST net",
    "resnet-20": "ResNet-20",
    "resnet-20-share": 'ResNet-20, `batch_norm="share"`',
    "resnet-18": "ResNet-18",
    "resnet-18-compressed": "ResNet-18, `--compress auto` and PowerSGD",
    "gpt": "small GPT",
    "minilm": "MiniLM",
    "minilm-accumulating": "MiniLM, accumulating",
    "minilm-evaluating": "MiniLM, evaluating",
    "lora": "LoRA",
    "lora-one": "LoRA, batch of one",
    "vit": "small ViT",
    "llama-accumulating": "small Llama, accumulating",
}

Figures = dict[str, Any]
"""What one contender did in one case. `ms` has a step's time in each window or launch."""
Results = dict[str, dict[str, Figures]]


def load(path: Path = PUBLISHED) -> Results:
    return json.loads(path.read_text()) if path.exists() else {}


def merge(path: Path, case: str, contender: str, figures: Figures | None) -> None:
    """None removes the entry, so that a contender which has failed leaves no old figure beside new ones."""
    results = load(path)
    if figures is None:
        results.get(case, {}).pop(contender, None)
    else:
        rounded = json.loads(json.dumps(figures), parse_float=lambda text: float(f"{float(text):.7g}"))
        results.setdefault(case, {})[contender] = rounded
    # A line for each contender keeps the file short, and its history readable.
    cases = [
        f" {json.dumps(name)}: {{\n"
        + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in each.items())
        + "\n }"
        for name, each in sorted(results.items())
        if each
    ]
    draft = path.with_suffix(".draft")
    draft.write_text("{\n" + ",\n".join(cases) + "\n}\n")
    draft.replace(path)


def ms(figures: Figures, key: str = "ms") -> float:
    return float(median(figures[key]))


def over(figures: Figures, above: str, below: str) -> float:
    """The median of the rounds' ratios. A contender that took fewer turns is compared in those that it took."""
    return float(median(a / b for a, b in zip(figures[above], figures[below], strict=False)))
