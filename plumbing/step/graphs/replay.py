"""Replays the model's passes as CUDA graphs, which run none of its Python, while they agree with eager passes."""

import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from plumbing.job.console import briefly, say, say_from_any_rank
from plumbing.job.nested import is_dense, leaves, map_leaves, tensors_in
from plumbing.job.ranks import RANK, WORLD_SIZE
from plumbing.step.graphs import checks
from plumbing.step.graphs.checks import NoGraph, buffers_in_place, gradients_of, map_results, trial, undoing

MOST_GRAPHS = 8
FIRST_CHECKS = (2, 3, 10, 100)  # the uses of a graph that are compared with an eager pass, after its first
CHECK_EVERY = 1000
RECOMPILED_SLACK = 0.03  # at a second shape, torch.compile swaps the kernels that the first graph holds


def graphed(net: Any, device: torch.device) -> Any:
    if device.type != "cuda":
        say("--cuda-graphs does nothing without a GPU")
        return net
    return Graphed(net, Recorder(device))


class Recorder:
    """All that touches CUDA. The graphs share their memory, so a backward pass must follow its own forward pass."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Lets libraries prepare for the stream. A wait for the GPU raises here, where it cannot spoil a capture."""
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.synchronize()
        with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.synchronize()

    @contextmanager
    def recording(self) -> Iterator[Any]:
        graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[self.device.index]
        spare = generator.clone_state()
        # In the default mode, a call from the thread that pins batches or watches NCCL would spoil the capture.
        capture = torch.cuda.graph(graph, pool=self.pool, stream=self.stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.stream(self.stream), capture:
                yield graph
        except Exception:  # torch may leave the stream, the generator and the allocator in mid-capture
            generator.graphsafe_set_state(spare)
            with suppress(Exception):
                torch._C._cuda_endAllocateToPool(self.device.index, self.pool)
            raise


class Graphed(nn.Module):
    """Stands in for `net`. It uses no collectives, so each rank may turn to eager passes on its own."""

    def __init__(self, net: nn.Module, recorder: Recorder) -> None:
        super().__init__()
        self.net = net
        self.recorder = recorder
        self.device = recorder.device
        self.graphs: list[Graph] = []  # the newest first
        self.is_on = True
        self.has_said_full = False
        self.just_changed_itself = False
        self.last_replay: Callable[[], Any] = lambda: None  # a weak reference to its node in autograd's graph

    def forward(self, batch: Any) -> Any:
        awaits_backward = getattr(self.last_replay(), "graph", None)
        if not self.is_on or awaits_backward or not torch.is_grad_enabled():
            return self.net(batch)
        try:
            graph = self.checked_graph(batch)
        except Exception as error:  # if it is the model's own, the eager pass raises it again
            warn_here(f"--cuda-graphs is off from here on: {explain(error)}")
            self.is_on = False
            self.graphs.clear()  # a failed capture leaves the others with a stale generator
            graph = None
        if graph is None:
            return self.net(batch)
        output = graph(batch)
        self.last_replay = weakref.ref(output["loss"].grad_fn)
        return output

    def checked_graph(self, batch: Any) -> "Graph | None":
        described = map_leaves(self.describe, batch)
        precision = torch.is_autocast_enabled(self.device.type) and torch.get_autocast_dtype(self.device.type)
        form = repr(described), leaves(described), precision  # a repr has the keys in order, but may hide a field
        change: str | None = "the shape of the batch, or a Python value in it,"
        for graph in self.graphs:
            if graph.form == form and not (change := graph.snapshot.first_change()):
                graph.uses += 1
                if graph.uses in FIRST_CHECKS or graph.uses % CHECK_EVERY == 0:
                    self.check(graph, batch, trial(self.net, self.net, batch, self.device))
                return graph
        if len(self.graphs) < MOST_GRAPHS:
            return self.new_graph(form, batch)
        if not self.has_said_full:
            warn_here(f"--cuda-graphs has its {MOST_GRAPHS} graphs, but {change} still varies; the rest run eagerly")
        self.has_said_full = True
        return None

    def describe(self, leaf: Any) -> str:
        if isinstance(leaf, Tensor) and is_dense(leaf) and leaf.device == self.device and not leaf.requires_grad:
            return f"{leaf.shape} {leaf.stride()} {leaf.dtype}"
        if isinstance(leaf, checks.PLAIN):
            return repr(leaf)
        raise NoGraph(f"the batch holds a {type(leaf).__name__} that a graph cannot take in")

    def new_graph(self, form: Any, batch: Any) -> "Graph | None":
        for name, parameter in self.net.named_parameters():
            if not is_dense(parameter):
                raise NoGraph(f"{name} is a {type(parameter).__name__}, not an ordinary parameter")
        if any(isinstance(module, nn.RNNBase) for module in self.net.modules()):
            raise NoGraph("an nn.LSTM, nn.GRU or nn.RNN would move its weights during the capture")
        try:
            if WORLD_SIZE > 1:
                with torch.compiler.set_stance("force_eager"), NoCollectives():
                    trial(self.net, self.net, batch, self.device)
            expected = trial(self.net, self.net, batch, self.device)  # compiling must be over before the capture
        except checks.ChangesItself:
            if self.just_changed_itself:
                raise
            self.just_changed_itself = True  # it may only be filling a cache, which one eager pass settles
            return None
        self.just_changed_itself = False
        graph = Graph(self.net, self.recorder, form, batch)
        self.check(graph, batch, expected)
        self.graphs.insert(0, graph)
        return graph

    def check(self, graph: "Graph", batch: Any, expected: dict[str, Any]) -> None:
        slack = RECOMPILED_SLACK if hasattr(self.net, "_orig_mod") and len(self.graphs) > 1 else 0
        name = checks.first_difference(expected, trial(graph, self.net, batch, self.device), slack)
        if name:
            unchecked = graph.uses - graph.last_checked - 1
            doubt = f"; the {unchecked} replays since the last check may have been wrong too" if unchecked else ""
            raise NoGraph(f"{name} differs from an eager pass's, as if it depends on Python that a graph skips{doubt}")
        graph.last_checked = graph.uses


class Graph:
    """The forward and backward passes for one form of batch and one state of the model, as a function of the batch."""

    def __init__(self, net: nn.Module, recorder: Recorder, form: Any, batch: Any) -> None:
        self.form = form
        self.snapshot = checks.Snapshot(net, recorder.device)
        self.uses = 1
        self.last_checked = 0
        batch = map_results(Tensor.clone, batch)
        self.inputs = tensors_in(batch)
        # New parameters on the same memory. DDP ties the real ones to the default stream, which spoils a capture.
        reals = net.named_parameters()
        aliases: dict[str, Tensor] = {name: nn.Parameter(real.detach(), real.requires_grad) for name, real in reals}

        with undoing(net, recorder.device), recorder.warming_up(), buffers_in_place(net):
            gradients_of(aliases, torch.func.functional_call(net, aliases, (batch,))["loss"])

        with undoing(net, recorder.device):
            with recorder.recording() as self.forward_graph, buffers_in_place(net):
                self.output = torch.func.functional_call(net, aliases, (batch,))
            self.upstream = torch.ones_like(self.output["loss"])
            with recorder.recording() as self.backward_graph:
                gradients = gradients_of(aliases, self.output["loss"], self.upstream)

        self.parameters = [net.get_parameter(name) for name in gradients]
        self.gradients = list(gradients.values())
        parts = checks.parts_of([self.output["loss"], self.output])
        self.outputs = {id(part): part for part in parts if isinstance(part, Tensor)}  # each once, the loss first

    def __call__(self, batch: Any) -> Any:
        for own, given in zip(self.inputs, tensors_in(batch), strict=True):
            own.copy_(given)
        copy_of = dict(zip(self.outputs, Replay.apply(self, *self.parameters), strict=True))
        return map_results(lambda tensor: copy_of[id(tensor)], self.output)


class Replay(torch.autograd.Function):
    """Hands out copies: the next replay overwrites the graph's own outputs and gradients."""

    @staticmethod
    def forward(ctx: Any, graph: Graph, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.graph = graph
        ctx.set_materialize_grads(False)
        graph.forward_graph.replay()
        pairs = [(tensor, tensor.clone()) for tensor in graph.outputs.values()]
        ctx.mark_non_differentiable(*[copy for tensor, copy in pairs if not tensor.requires_grad])
        return tuple(copy for _, copy in pairs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        graph = ctx.graph
        ctx.graph = None
        if graph is None or torch.is_grad_enabled() or any(other is not None for other in others):
            raise RuntimeError(
                '--cuda-graphs allows one plain backward pass for each call of the model, through its "loss" alone;'
                " move the other terms into the model's loss, or leave the flag out"
            )
        graph.upstream.copy_(upstream)
        graph.backward_graph.replay()
        return None, *torch._foreach_mul(graph.gradients, 1)  # copies them all in a kernel or two


class NoCollectives(TorchDispatchMode):
    """Raises before one starts: the other ranks do not run this rank's extra passes."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise NoGraph(f"the model talks to other ranks, with {func}")
        return func(*args, **(kwargs or {}))


def explain(error: BaseException) -> str:
    """The cause, and the last of the fork's own lines that led to it."""
    while "capture" in str(error) and error.__context__:  # the end of a spoilt capture hides what spoilt it
        error = error.__context__
    cause = str(error) if isinstance(error, NoGraph) else briefly(error)
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).parent == Path(__file__).parents[3]:
            return f"{cause} (at {Path(frame.filename).name}:{frame.lineno})"
    return cause


def warn_here(message: str) -> None:
    where = f"on rank {RANK}, " if WORLD_SIZE > 1 else ""
    say_from_any_rank(f"warning: {where}{message}".replace("_orig_mod.", ""))
