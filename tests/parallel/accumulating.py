"""Scripts whose gradients may wait on workers, or be computed early, and whose outputs may stay behind."""

import copy
import io
import pickle

import torch
from torch import nn
from torch.nn import functional as F

from tests.parallel.comparing import Table, batches, mlp, sgd

case = Table()
WHOLE = "fewer than two samples"


class WithLoss(nn.Module):
    """As Hugging Face's models are. With `classes` in the thousands, its logits are too large to bring unasked."""

    def __init__(self, classes=3):
        super().__init__()
        self.net = mlp(classes)

    def forward(self, x, y):
        logits = self.net(x)
        return {"loss": F.cross_entropy(logits, y), "logits": logits}


def gradients(model):
    return [None if each.grad is None else each.grad.clone() for each in model.parameters()]


def accumulate(model, between=lambda step, call: None, *, calls=(3,) * 5, size=12, loss=lambda out: out["loss"]):
    """`between` runs after each backward, and what it returns is compared."""
    optimizer, seen = sgd(model), []
    for step, count in enumerate(calls):
        for call, batch in enumerate(batches(count, size)):
            (value := loss(model(*batch)) / count).backward()
            seen += [value.detach(), between(step, call)]
        optimizer.step()
        optimizer.zero_grad()
    return seen, dict(model.state_dict())


def habit(*, replays=False):
    """A case with batches that are cut, and one with batches of one. It acts once the calls' pattern is known."""

    def add(act):
        for name, size, stays in ((act.__name__, 12, None), (f"{act.__name__}_with_batches_of_one", 1, WHOLE)):

            def run(parallel, size=size):
                model, kept = parallel(WithLoss()), {}
                late = lambda step, call: act(model, kept) if step >= 2 and call == step % 3 else None  # noqa: E731
                return accumulate(model, late, size=size)

            run.__name__ = name
            case(run, stays=stays, spreads=True, replays=replays)
        return act

    return add


@habit()
def nothing_between_calls(model, kept):
    return None


@habit()
def reading_gradients(model, kept):
    return gradients(model)


@habit()
def clipping_gradients(model, kept):
    return nn.utils.clip_grad_norm_(model.parameters(), 0.05)


@habit()
def setting_a_gradient(model, kept):
    model.net[0].bias.grad = torch.ones(16)


@habit()
def deleting_a_gradient(model, kept):
    del model.net[0].bias.grad


@habit()
def dropping_gradients(model, kept):
    model.zero_grad()


@habit()
def zeroing_gradients(model, kept):
    model.zero_grad(set_to_none=False)


@habit()
def changing_weights(model, kept):
    with torch.no_grad():
        model.net[0].weight.mul_(0.9)
    model.net[2].weight.data.add_(0.01)


@habit()
def freezing_a_layer(model, kept):
    model.net[0].requires_grad_(not model.net[0].weight.requires_grad)


@habit()
def copying_the_model(model, kept):
    return gradients(copy.deepcopy(model)), gradients(pickle.loads(pickle.dumps(model)))


@habit()
def saving_the_model(model, kept):
    torch.save(model, file := io.BytesIO())
    return dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict()), gradients(model)


@habit()
def a_penalty_outside_the_target(model, kept):
    model.net[0].weight.square().sum().backward()


@habit()
def autograd_grad_between_calls(model, kept):
    return torch.autograd.grad(model(*batches(1)[0])["loss"], list(model.parameters()))


@habit()
def backward_to_some_parameters(model, kept):
    model(*batches(1)[0])["loss"].backward(inputs=[model.net[0].weight])


@habit()
def a_call_with_no_backward(model, kept):
    return model(*batches(1)[0])["loss"].detach()


@habit()
def evaluating_between_calls(model, kept):
    with torch.no_grad():
        return model(*batches(1)[0])


@habit()
def loading_weights_by_swapping(model, kept):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.load_state_dict({name: 0.9 * each for name, each in model.state_dict().items()})
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def both_sizes(run):
    def of_one(parallel):
        return run(parallel, 1)

    of_one.__name__ = f"{run.__name__}_with_batches_of_one"
    case(of_one, stays=WHOLE, spreads=True)
    return case(run)


@both_sizes
def a_changing_number_of_calls(parallel, size=12):
    return accumulate(parallel(WithLoss()), calls=(4, 4, 4, 2, 4, 1, 7, 4, 1, 1, 1, 3), size=size)


@both_sizes
def two_targets(parallel, size=12):
    first, second = parallel(WithLoss()), parallel(WithLoss())
    second.net[0] = first.net[0]
    optimizer = sgd(both := nn.ModuleList([first, second]))
    for _ in range(4):
        for batch in batches(3, size):
            first(*batch)["loss"].backward()
            second(*batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return dict(both.state_dict())


@both_sizes
def an_alias_of_a_gradient(parallel, size=12):
    model, kept = parallel(WithLoss()), {}

    def between(step, call):
        if step >= 2 and call == 0:
            kept["alias"] = [lambda g: g, lambda g: g[:2], lambda g: g.detach().numpy()][step - 2](
                model.net[0].bias.grad
            )
        return torch.tensor(kept["alias"].tolist()) if kept else None

    return accumulate(model, between, size=size)


@both_sizes
def hooks_on_parameters(parallel, size=12):
    model, seen, handles = parallel(WithLoss()), [], []
    weight = model.net[0].weight
    node = weight.view_as(weight).grad_fn.next_functions[0][0]
    hooks = {
        2: lambda: weight.register_hook(lambda gradient: seen.append(gradient.clone()) or gradient.clamp(-0.01, 0.01)),
        3: lambda: weight.register_post_accumulate_grad_hook(lambda each: seen.append(each.grad.clone())),
        4: lambda: node.register_hook(lambda *_: seen.append(weight.grad.clone())),
    }

    def between(step, call):
        if call == 0 and step in hooks:
            handles.append(hooks[step]())
        if call == 2 and handles:
            handles.pop().remove()

    return accumulate(model, between, size=size), seen


@both_sizes
def an_optimizer_written_by_hand(parallel, size=12):
    model = parallel(WithLoss())
    for _ in range(5):
        for batch in batches(3, size):
            model(*batch)["loss"].backward()
        for each in model.parameters():
            each.data -= 0.1 * each.grad
            each.grad = None
    return dict(model.state_dict())


@case
def a_batch_that_is_overwritten(parallel, size=12):
    model, (x, y) = parallel(WithLoss()), batches(1, size)[0]
    optimizer = sgd(model)
    for _ in range(5):
        for new_x, new_y in batches(3, size):
            model(x.copy_(new_x), y.copy_(new_y))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.state_dict())


@case(stays=WHOLE, spreads=True, replays=True)
def a_batch_of_one_that_is_overwritten(parallel):
    return a_batch_that_is_overwritten(parallel, 1)


@both_sizes
def a_loss_whose_scale_changes(parallel, size=12):
    scales = iter([1, 1, 1, 2, 2, -3, 0, 1, 1e-9, 1e-9, 1, 7, 7, 7, 7])
    return accumulate(parallel(WithLoss()), size=size, loss=lambda out: out["loss"] * next(scales))


@both_sizes
def a_squared_loss(parallel, size=12):
    return accumulate(parallel(WithLoss()), size=size, loss=lambda out: out["loss"].square() / 4)


@both_sizes
def a_loss_that_another_joins_later(parallel, size=12):
    calls = iter(range(15))
    loss = lambda out: out["loss"] + out["logits"].square().mean() if next(calls) % 5 == 4 else out["loss"]  # noqa: E731
    return accumulate(parallel(WithLoss()), size=size, loss=loss)


@both_sizes
def two_backwards_of_one_loss(parallel, size=12):
    def loss(out):
        out["loss"].backward(retain_graph=True)
        return out["loss"] * 0.5

    return accumulate(parallel(WithLoss()), size=size, loss=loss)


@case(replays=True)
def a_loss_that_is_differentiated_twice(parallel):
    model, calls = parallel(WithLoss()), iter(range(15))

    def loss(out):
        if next(calls) % 5 != 4:
            return out["loss"]
        slopes = torch.autograd.grad(out["loss"], list(model.parameters()), create_graph=True)
        return out["loss"] + sum(each.square().sum() for each in slopes)

    return accumulate(model, loss=loss)


class Clipping(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-0.01, 0.01)


@case
def a_backward_that_is_not_linear(parallel):
    model, scales = WithLoss(), iter([1, 1, 1, 1, 5, 5, 0.1, 1, 1, 1, 9, 9, 9, 1, 1])
    model.net[1].register_forward_hook(lambda _, __, output: Clipping.apply(output))
    return accumulate(parallel(model, max_share=3), loss=lambda out: out["loss"] * next(scales))


class Reversing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, model):
        ctx.model = model
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.model.factor, None


class Reversed(WithLoss):
    def forward(self, x, y):
        return {"loss": F.cross_entropy(Reversing.apply(self.net(x), self), y)}


def _annealing(size, first):
    def run(parallel):
        model, calls = Reversed(), iter(range(15))
        model.factor = first()

        def loss(out):
            if next(calls) >= 10:
                model.factor += 0.1
            return out["loss"]

        return accumulate(parallel(model), size=size, loss=loss)

    return run


for name, size, first in (("number", 12, float), ("tensor", 12, lambda: torch.ones(())), ("number_of_one", 1, float)):
    annealing = _annealing(size, first)
    annealing.__name__ = f"a_{name}_that_backward_reads_changes_after_forward"
    case(annealing, stays=f"{WHOLE}|between a call and a backward", spreads=True, replays=True)


@case
def pieces_whose_loss_changes_its_scale(parallel):
    scales = iter([1, 1, 1, 2, 2, -3, 0, 1, 1e-9, 1e-9, 1, 7, 7, 7, 7])
    return accumulate(parallel(WithLoss(), max_share=2), loss=lambda out: out["loss"] * next(scales))


@case(exchanges=True)
def accumulating_with_batch_norm(parallel):
    model = WithLoss()
    model.net.insert(1, nn.BatchNorm1d(16))
    return accumulate(parallel(model))


@case(stays=WHOLE, spreads=True)
def whole_calls_draw_and_count_as_one_process_does(parallel):
    model = WithLoss()
    model.net.insert(1, nn.Sequential(nn.Unflatten(1, (2, 8)), nn.BatchNorm1d(2), nn.Dropout(), nn.Flatten()))
    return accumulate(parallel(model), size=1), torch.rand(3)


class Contrastive(WithLoss):
    def forward(self, x, y):
        features = self.net(x)
        return {"loss": F.cross_entropy(features @ features.T, torch.arange(len(x)))}


@case(stays="mixes|across", spreads=True)
def a_target_that_mixes_samples(parallel):
    return accumulate(parallel(Contrastive()))


class WithWords(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(3000, 16), nn.Linear(16, 3)

    def forward(self, x, y):
        return {"loss": F.cross_entropy(self.head(self.words((x.abs() * 100).long()).mean(1)), y)}


@both_sizes
def a_word_table_of_which_few_rows_are_used(parallel, size=12):
    return accumulate(parallel(WithWords()), size=size)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


READINGS = {
    "a method": lambda logits: logits.argmax(1),
    "a list of tensors": lambda logits: torch.cat([logits, logits]).detach(),
    "numpy": lambda logits: torch.tensor(logits.detach().numpy()),
    "data": lambda logits: logits.data + 0,
    "a copy": lambda logits: copy.deepcopy(logits.detach()),
    "a pickle": lambda logits: pickle.loads(pickle.dumps(logits)).detach(),
    "text": lambda logits: len(str(logits.detach())),
    "a Function": lambda logits: Double.apply(logits).detach(),
    "a parameter": lambda logits: nn.Parameter(logits).sum().detach(),
    "assigning data": lambda logits: setattr(other := torch.zeros(1), "data", logits.detach()) or other,
    "a new shape": lambda logits: (logits.unsqueeze_(0).shape, logits.detach_().requires_grad, logits.sum()),
    "new data": lambda logits: (setattr(logits, "data", torch.ones(3)), len(logits), logits.sum().detach()),
    "in place": lambda logits: logits.detach().mul_(2),
}


def _reading(read, size, when):
    def run(parallel):
        model, outputs = parallel(WithLoss(9000)), []

        def loss(out):
            outputs[:] = [out, *outputs[:1]]
            return out["loss"]

        # At a step's first call, the one before has had its weights changed.
        return accumulate(model, lambda *at: read(outputs[1]["logits"]) if at == when else None, size=size, loss=loss)

    return run


for number, (name, read) in enumerate(READINGS.items()):
    reading = _reading(read, 1 if number % 3 == 2 else 12, (3, number % 2))
    reading.__name__ = f"an_output_first_read_by_{name.replace(' ', '_')}"
    case(reading, stays=WHOLE if number % 3 == 2 else None, spreads=True)


@case
def an_output_first_read_at_step_50(parallel):
    model, calls = parallel(WithLoss(2000)), iter(range(52))
    loss = lambda out: out["loss"] + out["logits"].square().mean() if next(calls) >= 50 else out["loss"]  # noqa: E731
    return accumulate(model, calls=[1] * 52, loss=loss)


@case
def outputs_that_are_all_read_at_the_end(parallel):
    outputs = []
    result = accumulate(parallel(WithLoss(2000)), loss=lambda out: outputs.append(out) or out["loss"])
    return result, [each["logits"].detach() for each in outputs]


class Cache:
    def __init__(self, hidden):
        self.hidden = {hidden}


class WithCache(WithLoss):
    def forward(self, x, y):
        return super().forward(x, y) | {"cache": Cache(self.net[0](x))}


@case
def an_output_that_cannot_be_joined_and_is_never_read(parallel):
    return accumulate(parallel(WithCache()))


@case(stays="Cache", spreads=True)
def an_output_that_cannot_be_joined_and_is_read_late(parallel):
    outputs = []

    def between(step, call):
        return [each.detach() for each in outputs[-2]["cache"].hidden] if step >= 3 else None

    def loss(out):
        outputs[:] = [*outputs[-1:], out]
        return out["loss"]

    return accumulate(parallel(WithCache()), between, loss=loss)
