"""A loader's processes where they are not forked: on Windows, on macOS, and from Python 3.14."""

import pytest
import torch

SCRIPT = """
    import os, torch, paramserver
    from torch.utils.data import DataLoader, Dataset, get_worker_info

    class Rows(Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            return torch.tensor([index / 12, 1], dtype=torch.float64), get_worker_info() is not None

    model = torch.nn.Linear(2, 1, bias=False).double()
    torch.nn.init.ones_(model.weight)
    loader = DataLoader(Rows(), 4, num_workers=1, multiprocessing_context="spawn", {loader})
    run = paramserver.join(model, torch.optim.SGD(model.parameters(), lr=0.1), run_dir="run")
    if {guard}:
        for x, apart in run.batches(loader):
            loss = model(x).square().mean()
            loss.backward()
            run.step(loss, apart=apart.double().mean())
        torch.save((model.weight.data, run.metrics["apart"]), "result.pt")
"""


def script(lab, *, guarded, loader=""):
    return lab.script(SCRIPT.format(guard='__name__ == "__main__"' if guarded else "run", loader=loader))


def assert_trained(lab, *, apart):
    weight = torch.ones(1, 2, dtype=torch.float64)
    for x in torch.tensor([[index / 12, 1] for index in range(12)], dtype=torch.float64).split(4):
        weight -= 0.1 * 2 * ((x @ weight.T) * x).mean(0)
    ours, loaded_apart = torch.load(lab.folder / "result.pt")
    torch.testing.assert_close(ours, weight, rtol=0, atol=1e-9)
    assert loaded_apart == apart


def test_spawned_processes_load_the_data_and_leave_the_run_directory_alone(lab):
    """They call `join` too, as they import the script."""
    lab.train(script(lab, guarded=True), workers=1)
    assert_trained(lab, apart=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_script_with_no_guard_trains_without_them_and_says_so(lab, workers):
    name = script(lab, guarded=False)
    process = lab.train(name, workers=1)[1][0] if workers else lab.start("python", name)
    assert process.finish().count('under `if __name__ == "__main__":`') == 1
    assert_trained(lab, apart=False)


def test_it_is_refused_if_the_processes_would_have_been_set_up(lab):
    output = lab.start("python", script(lab, guarded=False, loader="worker_init_fn=print")).fail()
    assert "Add that line, or set num_workers=0" in output
