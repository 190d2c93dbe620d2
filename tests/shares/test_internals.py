"""Torch's private names do what we rely on, and only `internals` uses them."""

import ast
import copy
import re
import subprocess
import sys
import traceback
import warnings

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from paramserver.protocol.tensors import internals
from paramserver.shares.following import layers, rules
from tests.harness import ROOT

INTERNALS = ROOT / "protocol/tensors/internals.py"
NOT_TORCHS = {
    *("_replace", "_make", "_fields", "_asdict", "_getframe", "_exit", "_slotnames", "_lru_cache_wrapper", "_inst"),
    *("_abc_impl", "_inheriting", "_rand", "_make_skeleton", "_CAN_RECORD_REGISTRY", "_can_record_outputs"),
    "_loss",
    "_signal",
    "_Environ",
    "_scaled_dot_product",
    "_collections_abc",
}


OPERATIONS = {*rules.RULES, *rules.VIEWS, *layers.RULES}
"""The tables name these, and a test here says when torch drops one."""


def private_names(tree):
    """In attributes of other objects, in imports from torch, and in strings that may be given to `getattr`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            names = [node.attr]
        elif isinstance(node, ast.Import | ast.ImportFrom) and re.search(r"\btorch\b", ast.unparse(node)):
            names = re.findall(r"\w+", ast.unparse(node))
        elif isinstance(node, ast.Constant) and re.fullmatch(r"_[a-z]\w+|torch\.[\w.]+", str(node.value)):
            names = node.value.split(".")
        else:
            continue
        yield from (name for name in names if re.match(r"_[A-Za-z]", name))


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


def test_no_other_module_uses_a_private_name_of_torch():
    paths = {
        path.resolve() for folder in ("paramserver", "protocol", "worker") for path in (ROOT / folder).rglob("*.py")
    }
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in paths}
    torchs = set(private_names(trees.pop(INTERNALS.resolve())))
    ours = {name for tree in trees.values() for name in defined(tree)} - torchs
    found = {
        (path.relative_to(ROOT.resolve()).as_posix(), name)
        for path, tree in trees.items()
        for name in set(private_names(tree)) - ours - NOT_TORCHS - OPERATIONS
    }
    assert not found, f"Give each of {found} a name in {INTERNALS.name}."


def test_each_name_is_tested_here():
    tested = set(re.findall(r"internals\.(\w+)", (ROOT / "tests/shares/test_internals.py").read_text()))
    own = [node for node in ast.parse(INTERNALS.read_text()).body if not isinstance(node, ast.Import | ast.ImportFrom)]
    names = {node.name for node in own if hasattr(node, "name")}
    names |= {
        each.id
        for node in own
        for target in getattr(node, "targets", [getattr(node, "target", ast.Pass())])
        for each in ast.walk(target)
        if isinstance(each, ast.Name)
    }
    assert not {name for name in names if name[0] != "_"} - tested


class Calling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_forward, in_backward):
        ctx.in_backward = in_backward
        in_forward()
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.in_backward(gradient)
        return gradient, None, None


def calling(in_backward=lambda gradient: None, in_forward=lambda: None):
    return Calling.apply(torch.ones(2, requires_grad=True), in_forward, in_backward)


class Functions(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


def operations(base):
    class Operations(base):
        seen = ()

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.seen += (func.overloadpacket.__name__,)
            return func(*args, **(kwargs or {}))

    return Operations()


def test_tensors():
    x = torch.zeros(4)
    before = internals.version(x)
    x[1:].add_(1)
    x.data.add_(1)
    assert internals.version(x) == before + 1
    assert internals.storage_of(x[1:]) == internals.identity(x.untyped_storage()) != internals.storage_of(x.clone())
    assert internals.identity(torch.default_generator) != internals.identity(torch.Generator())
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=False)
    assert internals.sparse_values(sparse).tolist() == [2, 3] and internals.sparse_indices(sparse).tolist() == [[1, 1]]
    assert internals.has_storage(x) and not internals.has_storage(sparse)


@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_tensors_hooks(register):
    x = torch.zeros(1, requires_grad=True)
    x.register_hook(print).remove()
    table = internals.backward_hooks(x)
    assert not internals.gradient_hooks(x)
    getattr(x, register)(print)
    assert [list(each.values()) for each in internals.gradient_hooks(x)] == [[print]]
    assert bool(table) == (register == "register_hook")


def test_who_uses_a_tensors_memory():
    x = torch.zeros(4)
    assert internals.is_sole_user_of_memory(x) and internals.base(x) is None
    view, identity, kept = x[1:], internals.storage_of(x), internals.weak_storage(x)
    assert not internals.is_sole_user_of_memory(x) and internals.base(view) is x
    del x, view
    assert kept.expired() and identity not in [internals.storage_of(torch.zeros(4)) for _ in range(20)]


def test_a_backward_that_function_modes_see():
    output = calling(lambda gradient: gradient.sin())
    leaf = output.grad_fn.next_functions[0][0].variable
    assert issubclass(internals.function_of(output.grad_fn), torch.autograd.Function)
    with Functions() as mode:
        [gradient] = internals.run_backward([output], [torch.ones(2)], True, False, [leaf])
    assert "sin" in mode.seen and leaf.grad is None
    internals.run_backward([output], [torch.ones(2)], False)
    assert leaf.grad.equal(gradient)


def test_the_operations_that_have_rules_exist():
    assert {name for name in OPERATIONS if not any(hasattr(torch.ops.aten, name + end) for end in ("", "_"))} == set()


def test_the_order_of_backward():
    order, place = [], internals.next_place_in_graph()
    first, second = calling(lambda _: order.append("first")), calling(lambda _: order.append("second"))
    internals.set_place_in_graph(second.grad_fn, max(place - 1, 0))
    internals.set_place_in_graph(first.grad_fn, place + 1)
    assert internals.next_place_in_graph() == place + 2 == internals.place_in_graph(first.grad_fn) + 1
    (first + second).sum().backward()
    assert order == ["first", "second"]


def test_what_backward_knows():
    seen, other = [], calling()

    def look(gradient):
        run = internals.will_run(other.grad_fn)
        seen.append((internals.in_backward(), internals.retains_graph(), run, internals.is_batched(gradient)))

    output = calling(look)
    (output + other).sum().backward(retain_graph=True)
    torch.autograd.grad(output, output.grad_fn.next_functions[0][0].variable, torch.eye(2), is_grads_batched=True)
    assert seen == [(True, True, True, False), (True, False, False, True)] and not internals.in_backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_what_a_call_is_under():
    seen, x = [], torch.ones(2, requires_grad=True)

    def look(x=x):
        assert internals.under_transform() or not internals.transform()
        under = internals.under_transform(), internals.is_wrapped_by_transform(x), internals.is_tracing()
        seen.append([*under, internals.in_autograd_function(), internals.under_saved_tensor_hooks()])
        return x + 1

    look()
    with torch.inference_mode():
        look()
    torch.func.vmap(look)(x)
    with forward_ad.dual_level():
        look()
    torch.jit.trace(look, x, check_trace=False)
    calling(in_forward=look)
    checkpoint(look, x, use_reentrant=False)
    assert [[at for at, each in enumerate(row) if each] for row in seen] == [[], [], [0, 1], [0], [2], [3], [4]]


def test_modules():
    norm = nn.BatchNorm2d(2)
    norm.inner = nn.Identity()
    norm.register_buffer("cache", torch.ones(1), persistent=False)
    members = [list(vars(norm)[each]) for each in (internals.MODULES, internals.PARAMETERS, internals.BUFFERS)]
    assert members == [["inner"], ["weight", "bias"], [name for name, _ in norm.named_buffers()]]
    assert internals.unsaved_buffers(norm) == {"cache"}
    vars(norm.inner)[internals.CALL] = lambda x: -x
    assert (norm.inner(1), internals.plain_call(norm.inner)(1), copy.deepcopy(norm.inner)(1)) == (-1, 1, 1)


def test_what_converts_a_module():
    stacks = []

    class Stacks(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            stacks.extend(frame.f_code for frame, _ in traceback.walk_stack(None))
            return func(*args, **(kwargs or {}))

    layer = nn.Linear(1, 1)
    with Stacks():
        layer.double()
    assert internals.MODULE_TO in stacks


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_a_modules_hooks(kind, monkeypatch):
    layer = nn.Identity()
    getattr(layer, f"register_{kind}_hook")(print)
    assert internals.has_backward_hooks(layer) == ("backward" in kind)
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert any(internals.GLOBAL_MODULE_HOOKS)
    assert not any(internals.GLOBAL_MODULE_HOOKS)


def test_the_compiler():
    """In a process of its own, since it cannot be unloaded."""
    script = """if True:
        import sys, torch
        from paramserver.protocol.tensors import internals
        class Mode(internals.UncompiledDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                return func(*args, **(kwargs or {}))
        with Mode():
            x = torch.ones(2)
        assert internals.COMPILER not in sys.modules
        function, layer = lambda x: x + 1, torch.nn.Linear(2, 2)
        compiled = torch.compile(function, backend="eager")
        assert internals.COMPILER in sys.modules
        assert internals.uncompiled_function(compiled) is function and not internals.uncompiled_function(function)
        assert internals.uncompiled_module(torch.compile(layer, backend="eager")) is layer
        compiled(x), torch.compile(layer, backend="eager")(x)
        assert all(name.startswith(internals.COMPILERS_NOTES) for name in [*vars(x), *vars(layer.weight)])
    """
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, timeout=300)


@pytest.mark.parametrize("base", [internals.DispatchMode, internals.UncompiledDispatchMode])
def test_operations(base):
    one = torch.ones(2)
    with operations(base) as mode:
        one.cos()
        with internals.no_dispatch_modes():
            one.sin()
    assert mode.seen == ("cos",)
    draw = torch.ops.aten.bernoulli_
    assert internals.defaults(draw.float) == {"self": None, "p": 0.5, "generator": None}
    assert internals.mutates(draw.float) and not internals.mutates(torch.ops.aten.sin.default)
    assert internals.is_composite(torch.ops.aten.linear.default) and not internals.is_composite(draw.float)
    assert isinstance(draw, internals.OPERATIONS) and isinstance(draw.float, internals.OPERATIONS)
    assert internals.autocast_switches(torch.autocast("cpu", enabled=True, cache_enabled=False)) == (True, False)


def test_function_modes():
    mode = Functions()
    internals.push_function_mode(mode)
    try:
        stack = internals.function_modes()
        with internals.no_function_modes():
            x = torch.ones(1)
        x.sin()
    finally:
        assert internals.pop_function_mode() is mode
    assert stack[-1] is mode and mode.seen == ["sin"]
    torch.set_default_device("cpu")
    try:
        assert internals.function_modes()[0] is internals.default_device_mode()
    finally:
        torch.set_default_device(None)


def test_bookkeeping():
    layer = nn.Linear(1, 1)
    with Functions() as mode, torch.profiler.record_function("moving"):
        layer.to("cpu")
    assert all(any(name.startswith(start) for name in mode.seen) for start in internals.BOOKKEEPING)


def test_the_nested_fast_path():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 1).eval()
    with torch.no_grad(), Functions() as mode:
        encoder(torch.ones(2, 3, 4), src_key_padding_mask=torch.zeros(2, 3, dtype=torch.bool))
    assert internals.NESTED_FAST_PATH in mode.seen


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs MPS")
def test_the_generator_of_mps():
    torch.mps.manual_seed(7)
    assert internals.mps_generator().initial_seed() == 7


def test_optimizers_and_schedulers():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.5)
    optimizer.register_step_pre_hook(print), optimizer.register_step_post_hook(repr)
    hooks = [list(vars(optimizer)[each].values()) for each in (internals.HOOKS_BEFORE_STEP, internals.HOOKS_AFTER_STEP)]
    assert hooks == [[print], [repr]]
    with register_optimizer_step_pre_hook(print), register_optimizer_step_post_hook(repr):
        assert (
            print in internals.GLOBAL_HOOKS_BEFORE_STEP.values() and repr in internals.GLOBAL_HOOKS_AFTER_STEP.values()
        )
    inner = lr_scheduler.StepLR(optimizer, 1, 0.5)
    chained = lr_scheduler.ChainedScheduler([inner])
    internals.mark_as_stepped([optimizer])
    with warnings.catch_warnings(action="error"):
        chained.step()
    assert list(getattr(chained, internals.INNER_SCHEDULERS)) == [inner]
    assert chained.state_dict()[internals.INNER_SCHEDULERS][0][internals.LAST_RATES] == [0.25]
    scaler = torch.amp.GradScaler("cpu")
    assert not internals.has_scaled(scaler)
    scaler.scale(torch.ones(1))
    assert internals.has_scaled(scaler)


def test_loaders():
    loader = DataLoader([1], num_workers=1, persistent_workers=True)
    assert vars(loader)[internals.RUNNING_ITERATOR] is None
    made = vars(loader)[internals.MAKES_ITERATOR] = lambda: running
    running = iter([])
    assert iter(loader) is made() is vars(loader)[internals.RUNNING_ITERATOR]

    class Batch:
        def pin_memory(self):
            return "pinned"

    assert internals.pin_memory({"x": [Batch()]}) == {"x": ["pinned"]}


def test_a_callback_runs_once_backward_has_ended():
    weight, seen = torch.ones(1, requires_grad=True), []
    output = weight * 2
    output.register_hook(lambda _: internals.after_backward(lambda: seen.append(weight.grad.item())))
    output.backward()
    assert seen == [2]


def test_the_functions_that_pack_sequences():
    names = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names.append(func.__name__)
            return func(*args, **kwargs or {})

    with Noting():
        torch.nn.utils.rnn.pad_packed_sequence(torch.nn.utils.rnn.pack_padded_sequence(torch.ones(2, 2), [2, 1]))
    assert {internals.PACK, internals.PAD_PACKED} <= set(names)


def test_a_gradient_is_reached_around_the_attributes_of_a_subclass():
    class Hiding(nn.Parameter):
        grad = _grad = property(lambda self: pytest.fail("read"), lambda self, _: pytest.fail("set"))

    internals.set_gradient(hiding := Hiding(torch.zeros(2)), gradient := torch.ones(2))
    assert internals.gradient(hiding) is gradient
    plain = torch.zeros(2, requires_grad=True)
    plain.grad = gradient
    assert all(getattr(plain, name) is gradient for name in internals.GRADIENT)


@pytest.mark.parametrize("alias", [lambda g: g, lambda g: g[1:], lambda g: g.detach(), lambda g: g.numpy()])
def test_an_alias_of_a_gradient_shows(alias):
    (x := torch.zeros(2, requires_grad=True)).square().sum().backward()
    assert not internals.shares_its_gradient(x)
    held = alias(x.grad)
    assert internals.shares_its_gradient(x)
    del held
    assert not internals.shares_its_gradient(x)


def test_a_plain_backward_is_told_from_the_others():
    seen, x = [], torch.ones(2, requires_grad=True)
    loss = Calling.apply(x, lambda: None, lambda _: seen.append(internals.accumulates_everywhere())).sum()
    loss.backward(retain_graph=True)
    loss.backward(retain_graph=True, inputs=[x])
    torch.autograd.grad(loss, x)
    assert seen == [True, False, False]


def test_a_tensor_with_no_memory():
    class Hollow(torch.Tensor):
        __torch_function__ = classmethod(lambda *_, **__: "ours")
        __torch_dispatch__ = classmethod(
            lambda _, func, *__, **___: func is internals.DEVICE_OF and torch.device("cpu")
        )

    hollow, plain = internals.hollow(Hollow, (1 << 40, 2), torch.float64), torch.zeros(1)
    assert hollow.dim() == "ours"
    with internals.no_subclass_functions():
        assert hollow.shape == (1 << 40, 2) and hollow.is_cpu and not hollow.is_meta
        assert [getattr(hollow, name) for name in internals.HOOK_TABLES] == [None, None]
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        plain.data = hollow
    plain.data = internals.subclass_on(Hollow, torch.ones(2))
    assert plain.tolist() == [1, 1]


def test_hooks_show_in_a_modules_tables():
    module = nn.SyncBatchNorm(2)
    assert isinstance(module, internals.BATCH_NORM) and not internals.has_hooks(module)
    module.register_forward_pre_hook(print), module.register_forward_hook(repr)
    assert [list(table.values()) for table in internals.forward_hook_tables(module)] == [[print], [repr]]
    assert internals.has_hooks(module)


def test_the_hook_is_called_from_a_frame_that_has_the_module():
    module = nn.Identity()
    vars(module)[internals.CALL] = lambda: (sys._getframe(1).f_code, sys._getframe(1).f_locals["self"])
    assert module() == (internals.MODULE_CALL, module)


def test_a_mode_sees_a_condition_with_its_branches():
    seen = []

    class Seeing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.extend([args[1:3]] * (func is internals.COND))
            return func(*args, **kwargs or {})

    with torch.compiler.set_stance("force_eager"), Seeing():
        torch.cond(torch.tensor(True), torch.sin, torch.cos, (torch.ones(2),))
    assert seen == [(torch.sin, torch.cos)]


def test_a_swap_shows_beforehand():
    class Watched(nn.Parameter):
        pass

    setattr(Watched, internals.ASKED_BEFORE_A_SWAP, property(lambda _: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        torch.utils.swap_tensors(Watched(), nn.Parameter())


def test_function_modes_can_be_turned_on_again():
    class Doubling(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return 2 * func(*args, **(kwargs or {}))

    with Doubling(), internals.no_function_modes():
        off = torch.ones(())
        with internals.function_modes_again():
            on = torch.ones(())
    assert (off.item(), on.item()) == (1, 2)
