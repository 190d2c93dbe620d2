"""A user's script for any Case: `train_case.py MODULE:CLASS`. It leaves result.pt."""

import pkgutil
import sys
from pathlib import Path

import torch

import paramserver

sys.path.append(str(Path(__file__).parent.parent))
case = pkgutil.resolve_name(sys.argv[1])()
losses = []

run = case.run = paramserver.join(
    case.model,
    case.optimizers,
    step_scheduler=case.scheduler,
    clip_norm=case.clip_norm,
    state={"losses": losses},
    **case.settings,
)
for epoch in run.epochs(case.epochs):
    case.before_epoch(epoch)
    for batch in run.batches(case.loader, max_share=case.max_share):
        run.step(**case.backward(batch))
    if run.is_server:
        losses.append(run.loss)
        case.after_epoch(epoch)
        print("epoch", epoch, "version", run.version)
torch.save({"weights": case.model.state_dict(), "losses": losses, "version": run.version}, "result.pt")
