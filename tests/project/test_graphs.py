"""--cuda-graphs against eager passes: with a tape in the place of CUDA's capture, and on a GPU if there is one."""

import copy
import gc
import itertools
import random
import shutil
import weakref
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tape import TapeRecorder
from torch import nn
from torch.utils.checkpoint import checkpoint

from harness import HAS_SHIPPED_TASK, ROOT, assert_same_run, import_file
from log_utils import Collect, Max, Mean, Statistic, Sum
from plumbing.job.seeds import seed_all
from plumbing.step.graphs import checks as graph_checks
from plumbing.step.graphs import replay as graphs

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
OFF = "warning: --cuda-graphs is off from here on: "


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return torch.zeros((), device=request.param).device


def wrap(net, device):
    return graphs.graphed(net, device) if device.type == "cuda" else graphs.Graphed(net, TapeRecorder(device))


@dataclass
class Settings:
    gain: float = 1.0


@dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Net(nn.Module):
    """`quirk(net, batch, hidden)` may change the hidden values, and do whatever else a model does."""

    def __init__(self, quirk=None):
        super().__init__()
        self.quirk = quirk
        self.settings = Settings()
        self.first = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.twice, self.tied, self.unused = (nn.Linear(8, 8) for _ in range(3))
        self.tied.weight = self.twice.weight
        self.teacher = nn.Parameter(torch.zeros(8), requires_grad=False)
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("earlier", torch.zeros(()))
        self.calls = 0
        self.recent = deque(maxlen=3)

    def forward(self, batch):
        hidden = self.first(batch["x"])
        hidden = self.quirk(self, batch, hidden) if self.quirk else hidden
        errors = self.tied(self.twice(hidden).tanh()).float().square().mean(1) * self.settings.gain
        loss = errors.mean()
        return {
            "same": loss,
            "loss": loss,
            "weight": (batch["x"] > 0).sum(),
            "spread": errors.std(),
            "rows": len(errors),
            "items": Sum(len(errors)),
            "worst": Max(errors.max()),
            "mean": Mean(errors[0], batch["x"].abs().sum()),
            "median": Collect(torch.median, errors),
        }


def batch_of(number, rows=6):
    return {"x": torch.randn(rows, 4, generator=torch.Generator().manual_seed(number))}


def train(model, net, device, steps=3, make=batch_of, dtype=None, before_step=None, set_to_none=True):
    """Two micro-batches in a step. Returns all that there is to see, read only at the end, as a log would be."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    outputs, draws = [], []
    for step in range(steps):
        if before_step:
            before_step(model, step)
        optimizer.zero_grad(set_to_none)
        for number in (2 * step, 2 * step + 1):
            batch = {key: value.to(device) if key == "x" else value for key, value in make(number).items()}
            seed_all(0, number, 1)
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                outputs.append(net(batch))
            penalty = 0.01 * next(model.parameters()).square().sum()
            ((outputs[-1]["loss"] + penalty) * (number + 1) / 8).backward()
            draws.append([torch.rand((), device=device), random.random(), np.random.rand()])
        optimizer.step()
    numbers = [{k: float(v) if isinstance(v, Statistic) else v for k, v in output.items()} for output in outputs]
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return {"outputs": numbers, "draws": draws, "state": model.state_dict(), "gradients": gradients}


def race(model, device, **options):
    """Trains a copy eagerly, and the model with graphs, to the same bits. Returns how many calls ran no Python."""
    twin = copy.deepcopy(model.to(device))
    net = wrap(model, device)
    events = []
    net.register_forward_pre_hook(lambda *_: events.append("call"))
    model.register_forward_pre_hook(lambda *_: events.append("python"))
    torch.testing.assert_close(
        train(model, net, device, **options), train(twin, twin, device, **options), rtol=0, atol=0, equal_nan=True
    )
    return list(itertools.pairwise([*events, "call"])).count(("call", "call"))


def test_without_a_gpu_it_says_so_and_does_nothing(capsys):
    net = Net()
    assert graphs.graphed(net, torch.device("cpu")) is net
    assert capsys.readouterr().out == "--cuda-graphs does nothing without a GPU\n"


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_replays_train_as_eager_passes_do(device, dtype, capsys):
    assert race(Net(), device, steps=6, dtype=dtype) == 8  # all but the checks, at uses 1, 2, 3 and 10
    assert not capsys.readouterr().out


def test_gradients_may_be_zeroed_in_place(device):
    assert race(Net(), device, set_to_none=False) == 3


def test_outputs_are_freed_without_the_collector(device):
    model = Net().to(device)
    model.register_forward_hook(lambda _, args, output: output | {"logits": args[0]["x"] * 2})
    net = wrap(model, device)
    copies = []
    gc.disable()
    try:
        for number in range(12):
            output = net({"x": batch_of(number)["x"].to(device)})
            output["loss"].backward()
            copies.append(weakref.ref(output["logits"]))
        assert [held() is not None for held in copies] == [False] * 11 + [True]
    finally:
        gc.enable()
    assert [graph.uses for graph in net.graphs] == [12]


@pytest.mark.skipif(not HAS_SHIPPED_TASK, reason="the shipped model has been replaced")
def test_the_shipped_model_is_replayed(device, capsys):
    shipped = import_file(ROOT / "model.py")
    info = {"image_size": 8, "channels": 3, "classes": "ab"}
    model = shipped.build_model(shipped.ModelConfig(width=16, depth=1), info)
    forward = type(model).forward
    type(model).forward = lambda self, batch: forward(
        self, {"image": batch["x"], "label": batch["x"][:, 0, 0, 0].long()}
    )
    assert race(model, device, make=lambda n: {"x": torch.full((4, 3, 8, 8), n / 4)}) == 3
    assert not capsys.readouterr().out


def replace_buffers(net, batch, hidden):
    net.earlier = net.total
    net.total = net.total + hidden.detach().mean()
    return hidden + net.earlier - net.total


def move_the_teacher(net, batch, hidden):
    net.teacher.lerp_(net.twice.bias.detach(), 0.5)
    return hidden + net.teacher


def recompute(net, batch, hidden):
    return checkpoint(net.twice, hidden, use_reentrant=False, preserve_rng_state=False)


def fill_a_cache(net, batch, hidden):
    if not hasattr(net, "table"):
        net.table = torch.arange(8, device=hidden.device)
    return hidden + net.table


@pytest.mark.parametrize(
    ("quirk", "replays"), [(replace_buffers, 5), (move_the_teacher, 5), (recompute, 5), (fill_a_cache, 4)]
)
def test_what_a_graph_can_repeat_is_replayed(device, quirk, replays, capsys):
    assert race(Net(quirk), device, steps=4) == replays
    assert not capsys.readouterr().out


def count_calls(net, batch, hidden):
    net.calls += 1
    return hidden * net.calls


def count_in_settings(net, batch, hidden):
    net.settings.gain *= 0.9
    return hidden


def keep_a_queue(net, batch, hidden):
    net.recent.append(hidden.detach().mean())
    return hidden + sum(net.recent)


def grow_a_buffer(net, batch, hidden):
    net.total = torch.cat([net.total.flatten(), hidden.detach()[0]])
    return hidden + net.total.mean()


def replace_the_teacher(net, batch, hidden):
    net.teacher.data = net.teacher.lerp(net.twice.bias.detach(), 0.5)
    return hidden + net.teacher


def hide_a_parameter(net, batch, hidden):
    return hidden + net.hidden[0]


def fail_in_capture(net, batch, hidden):
    if hidden.is_cuda and torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()  # spoils the capture for CUDA itself
    if torch.utils._python_dispatch.is_in_torch_dispatch_mode():
        raise RuntimeError("operation not permitted when stream is capturing")
    return hidden


@pytest.mark.parametrize(
    ("quirk", "cause"),
    [
        (lambda net, batch, hidden: hidden * random.random(), "draws from random on the CPU"),
        (lambda net, batch, hidden: hidden * np.random.rand(), "draws from numpy on the CPU"),
        (lambda net, batch, hidden: hidden if hidden.sum() > 0 else -hidden, "synchronizing"),
        (count_calls, "a pass sets model.calls"),
        (count_in_settings, "a pass sets model.settings.gain"),
        (keep_a_queue, "a pass sets model.recent"),
        (grow_a_buffer, "a pass sets model.total"),
        (replace_the_teacher, "a pass sets model.teacher"),
        (hide_a_parameter, "the gradient of unused.bias differs"),
        (fail_in_capture, "capturing"),
    ],
)
def test_what_it_cannot_repeat_is_named_and_runs_eagerly(device, quirk, cause, capsys):
    model = Net(quirk)
    model.hidden = [model.unused.bias]
    assert race(model, device) == 0
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith(OFF) and cause in line


@NEEDS_GPU
def test_a_draw_from_torch_on_the_cpu_is_named(capsys):
    assert race(Net(lambda net, batch, hidden: hidden * torch.rand(())), torch.device("cuda", 0)) == 0
    assert "draws from torch on the CPU" in capsys.readouterr().out


def test_an_object_in_the_batch_is_named(device, capsys):
    model = Net(lambda net, batch, hidden: hidden * float(batch["gain"][0]))
    assert race(model, device, make=lambda n: batch_of(n) | {"gain": np.array([n])}) == 0
    assert "the batch holds a ndarray" in capsys.readouterr().out


def test_an_object_in_the_output_is_named(device, capsys):
    model = Net().to(device)
    model.register_forward_hook(lambda _, args, output: output | {"pieces": iter([output["loss"]])})
    output = wrap(model, device)({"x": batch_of(0)["x"].to(device)})
    assert next(output["pieces"]) is output["loss"]
    assert "holds a list_iterator" in capsys.readouterr().out


def test_a_parameter_of_a_special_class_is_named(device, capsys):
    class Sharded(nn.Parameter):
        pass

    model = Net()
    model.teacher = Sharded(torch.zeros(8), requires_grad=False)
    assert race(model, device) == 0
    assert "teacher is a Sharded" in capsys.readouterr().out


def test_a_recurrent_layer_is_named(device, capsys):
    model = Net(lambda net, batch, hidden: net.memory(hidden)[0])
    model.memory = nn.GRU(8, 8)
    assert race(model, device) == 0
    assert "nn.GRU" in capsys.readouterr().out


def test_a_number_that_is_kept_in_a_tensor_on_the_host_is_watched():
    model = Net()
    model.temperature = torch.tensor(1.0)  # model.to() leaves it where it is
    snapshot = graph_checks.Snapshot(model, torch.device("cuda"))
    assert snapshot.first_change() is None
    model.temperature *= 0.5
    assert snapshot.first_change() == "model.temperature"


def test_a_cache_may_grow_with_each_shape(device, capsys):
    def quirk(net, batch, hidden):
        if len(net.table) < len(hidden):
            net.table = torch.arange(len(hidden), device=hidden.device)
        return hidden + net.table[: len(hidden), None]

    model = Net(quirk)
    model.table = []
    assert race(model, device, steps=6, make=lambda n: batch_of(n, 4 + n // 6)) == 4  # uses 4 and 5 of two graphs
    assert not capsys.readouterr().out


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values, gain):
        ctx.gain = gain
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.gain, None


@pytest.mark.parametrize("part", ["loss", "gradient", "tensor", "number", "statistic", "buffer"])
def test_a_value_from_outside_the_model_is_caught_at_the_next_check(device, part, capsys):
    outside = SimpleNamespace(**dict.fromkeys(["loss", "gradient", "tensor", "number", "statistic", "buffer"], 1.0))

    def quirk(net, batch, hidden):
        net.total += outside.buffer
        return ScaleGradient.apply(hidden, outside.gradient)

    def add_outputs(_, args, output):
        loss = output["loss"]
        extras = {"tensor": loss * outside.tensor, "number": outside.number, "statistic": Max(loss * outside.statistic)}
        return output | extras | {"loss": loss + outside.loss}

    model = Net(quirk)
    model.register_forward_hook(add_outputs)
    race(model, device, before_step=lambda _, step: setattr(outside, part, 1.1 if step else 1.0))
    name = {"gradient": "the gradient of first.0.weight", "buffer": "the new value of model.total"}
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith(OFF + name.get(part, f"the output {part!r}")) and "replays" not in line


@pytest.mark.parametrize(("change", "caught", "doubtful"), [(5, 10, 6), (11, 100, 89), (1001, 2000, 999)])
def test_a_late_change_is_caught_late_and_says_so(device, change, caught, doubtful, capsys):
    uses = [0]
    model = nn.Linear(1, 1, device=device)
    model.register_forward_hook(lambda _, args, output: {"loss": output.sum() + (uses[0] >= change)})
    net = wrap(model, device)
    while not (printed := capsys.readouterr().out) and uses[0] <= caught:
        uses[0] += 1
        net(torch.ones(1, device=device))["loss"].backward()
    assert uses[0] == caught and f"the {doubtful} replays since the last check may have been wrong" in printed


def test_rounding_and_overflow_raise_no_alarm():
    gradient = torch.tensor([1.0, torch.inf, torch.nan])
    eager = {"the gradient of a": gradient, "the gradient of b": torch.tensor(1e-8)}
    rounded = {"the gradient of a": gradient * 1.004, "the gradient of b": torch.tensor(-1e-8)}
    assert graph_checks.first_difference(eager, rounded) is None
    finite = eager | {"the gradient of a": gradient.nan_to_num(0, 0)}
    assert graph_checks.first_difference(eager, finite) == "the gradient of a"


def test_each_shape_and_python_value_gets_its_graph(device, capsys):
    model = Net(lambda net, batch, hidden: hidden * batch["gain"])
    assert race(model, device, steps=8, make=lambda n: batch_of(n, 5 + n % 2) | {"gain": n // 2 % 2}) == 4
    assert not capsys.readouterr().out


def test_tensors_of_one_shape_are_told_apart_by_their_keys(device, capsys):
    model = nn.Linear(1, 1, device=device)
    model.forward = lambda batch: {"loss": model.weight.sum() * 0 + batch["a"].sum() - batch["b"].sum()}
    net = wrap(model, device)
    one, three = torch.ones(1, device=device), torch.full((1,), 3.0, device=device)
    for batch in [{"a": three, "b": one}] * 4 + [{"b": one, "a": three}]:
        loss = net(batch)["loss"]
        loss.backward()
        assert loss == 2
    assert not capsys.readouterr().out


@pytest.mark.parametrize(("dtype", "uses_autocast"), [(torch.float64, False), (torch.float32, True)])
def test_another_type_or_precision_gets_its_graph(device, dtype, uses_autocast, capsys):
    model = nn.Linear(1, 1, device=device)
    model.forward = lambda x: {"loss": (x.float() @ model.weight).sum(), "same": x + 0}
    net = wrap(model, device)
    thirds = torch.full((1, 1), 1 / 3, dtype=dtype, device=device)
    for _ in range(4):  # so that no check is due
        net(thirds.float())["loss"].backward()
    with torch.autocast(device.type, torch.bfloat16, enabled=uses_autocast):
        torch.testing.assert_close(net(thirds), model(thirds), rtol=0, atol=0)
    assert not capsys.readouterr().out


def test_further_shapes_run_eagerly_with_one_warning(device, capsys):
    assert race(Net(), device, steps=20, make=lambda n: batch_of(n, 2 + n % 10)) == 8  # the fourth use of eight
    (line,) = capsys.readouterr().out.splitlines()
    assert "has its 8 graphs, but the shape of the batch" in line


def test_an_attribute_that_never_settles_is_named(device, capsys):
    race(Net(), device, steps=10, before_step=lambda model, step: setattr(model.settings, "gain", 1 / (1 + step)))
    assert "model.settings.gain still varies" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "replays"),
    [
        (lambda model: model.twice.bias.requires_grad_(), 6),
        (lambda model: model.first.requires_grad_(False), 6),
        (lambda model: model.first.eval(), 6),
        (lambda model: setattr(model.first[2], "p", 0.6), 6),
        (lambda model: setattr(model.settings, "gain", 0.5), 6),
        (lambda model: model.twice.register_forward_hook(lambda _, args, output: output * 2), 6),
        (lambda model: model.gains.fill(0.5), 6),
        (lambda model: model.options["gains"].__setitem__(0, 0.5), 6),
        (lambda model: model.chosen.symmetric_difference_update({1, 2}), 6),
        (lambda model: setattr(model.slotted, "gain", 0.5), 6),
        (lambda model: model.first.__setitem__(2, nn.Tanh()), 6),
        (lambda model: model.offsets.unsqueeze_(1), 6),
        (lambda model: setattr(model, "options", {"gains": [0.5]}), 6),
        (lambda model: setattr(model.first[2], "p", float("0.3")), 8),  # another object of the same value
        (lambda model: setattr(model, "total", model.total + 1), 6),
        (lambda model: setattr(model.tied.bias, "data", model.tied.bias + 1), 6),
        (lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}), 8),
    ],
)
def test_a_change_to_the_model_between_steps_takes_effect_at_once(device, change, replays, capsys):
    def quirk(net, batch, hidden):
        gain = net.gains[0] * net.options["gains"][0] * min(net.chosen) * net.slotted.gain * net.offsets.ndim
        return replace_buffers(net, batch, hidden) * gain

    model = Net(quirk)
    model.gains = np.ones(1)
    model.options = {"gains": [1.0]}
    model.chosen = {1}
    model.slotted = Slotted()
    model.register_buffer("offsets", torch.zeros(2))
    model.twice.bias.requires_grad_(False)
    assert race(model, device, steps=6, before_step=lambda model, step: step == 3 and change(model)) == replays
    assert not capsys.readouterr().out


def test_two_calls_may_share_a_backward_pass(device):
    model = Net().to(device)
    twin = copy.deepcopy(model)
    for net in (wrap(model, device), twin):
        seed_all(0, 0, 1)
        losses = [net({"x": batch_of(number)["x"].to(device)})["loss"] for number in range(2)]
        (losses[0] + 2 * losses[1]).backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])


@pytest.mark.parametrize(
    "use",
    [
        lambda output, _: (output["loss"] + output["spread"]).backward(),
        lambda output, _: [output["loss"].backward(retain_graph=True) for _ in range(2)],
        lambda output, weight: torch.autograd.grad(output["loss"], weight, create_graph=True),
    ],
)
def test_a_backward_pass_that_was_not_captured_raises(device, use):
    model = Net().to(device)
    output = wrap(model, device)({"x": batch_of(0)["x"].to(device)})
    with pytest.raises(RuntimeError, match="one plain backward pass"):
        use(output, model.twice.weight)


@pytest.mark.slow
def test_a_compiled_model_is_compiled_once_and_replayed(device, capsys):
    compilations = []

    def backend(graph, inputs):
        compilations.append(graph)
        return torch._dynamo.lookup_backend("inductor" if device.type == "cuda" else "aot_eager")(graph, inputs)

    torch.compiler.reset()
    model = Net().to(device)
    twin = copy.deepcopy(model)
    expected = train(twin, torch.compile(twin, backend=backend), device)
    needed = len(compilations)
    net = wrap(torch.compile(model, backend=backend), device)
    torch.testing.assert_close(train(model, net, device), expected, rtol=0, atol=0)
    assert len(compilations) == needed
    assert [graph.uses for graph in net.graphs] == [6]
    assert not capsys.readouterr().out


def test_a_recompiled_model_may_round_differently(device, capsys):
    def backend(graph, inputs):
        gain = next(gains)  # stands for the rounding of other kernels
        return lambda *args: [output * gain for output in graph(*args)]

    class Tiny(nn.Linear):
        def forward(self, batch):
            return {"loss": (batch @ self.weight.T).sum()}

    gains = iter([1.0, 1.004])
    torch.compiler.reset()
    net = wrap(torch.compile(Tiny(2, 1, device=device), backend=backend), device)
    for rows in (3, 4, 3, 4):
        net(torch.ones(rows, 2, device=device))["loss"].backward()
    assert [graph.uses for graph in net.graphs] == [2, 2]
    assert not capsys.readouterr().out


def test_a_fork_may_delete_the_graphs(fork, unbroken):
    shutil.rmtree(fork.folder / "plumbing/step/graphs")
    fork.train()
    assert_same_run(fork, unbroken())
