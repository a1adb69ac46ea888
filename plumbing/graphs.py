"""--cuda-graphs: replays the model's passes as CUDA graphs, for as long as they agree with eager ones.

A graph repeats the kernels of one pass, at the same addresses, and runs none of its Python.
"""

import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from log_utils import Statistic
from plumbing.console import briefly, say, say_from_any_rank
from plumbing.nested import field_names, fingerprint, is_dense, leaves, map_leaves, tensors_in
from plumbing.ranks import RANK, WORLD_SIZE
from plumbing.seeds import host_generators, keeping_generators

MOST_GRAPHS = 8
FIRST_CHECKS, CHECK_EVERY = (2, 3, 10, 100), 1000  # in uses of one graph, besides its first
TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 1e-2  # some kernels add up in no fixed order, mostly in the backward pass
LONGEST_WATCHED = 100  # going through a vocabulary at each pass would cost more than the graph saves
PLAIN = (int, float, str, type(None), bytes, np.generic)
TORCHS_OWN = set(vars(nn.Module())) - {"training"}


def graphed(net: Any, device: torch.device) -> Any:
    if device.type != "cuda":
        say("--cuda-graphs does nothing without a GPU")
        return net
    return Graphed(net, Recorder(device))


class NoGraph(Exception):
    """Says why the model cannot be replayed."""


class ChangesItself(NoGraph):
    """A pass sets something in a module, which a replay would not."""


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
        capture = torch.cuda.graph(graph, self.pool, self.stream, "thread_local")  # other threads pin and save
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
        self.net, self.recorder, self.device = net, recorder, recorder.device
        self.graphs: dict[Any, Graph] = {}
        self.is_on, self.is_full, self.has_failed = True, False, False

    def forward(self, batch: Any) -> Any:
        is_busy = any(graph.awaits_backward() for graph in self.graphs.values())
        if not self.is_on or is_busy or not torch.is_grad_enabled():
            return self.net(batch)
        graph = None
        try:
            graph = self.checked_graph(batch)
        except Exception as error:  # if it is the model's own, the eager pass raises it again
            if self.has_failed or not isinstance(error, ChangesItself):  # one eager pass may fill a cache
                warn_here(f"--cuda-graphs is off from here on: {explain(error)}")
                self.is_on = False
                self.graphs.clear()
            self.has_failed = True
        return graph(batch) if graph else self.net(batch)

    def checked_graph(self, batch: Any) -> "Graph | None":
        precision = torch.is_autocast_enabled(self.device.type) and torch.get_autocast_dtype(self.device.type)
        frozen = {"the batch": describe(batch, stays=False), "autocast": precision} | describe_model(self.net)
        key = tuple(frozen.items())
        graph = self.graphs.get(key)
        if graph is None and len(self.graphs) == MOST_GRAPHS:
            if not self.is_full:
                cause = first_change(dict(list(self.graphs)[-1]), frozen)
                warn_here(
                    f"--cuda-graphs has its {MOST_GRAPHS} graphs, but {cause} still varies; new forms run eagerly"
                )
            self.is_full = True
            return None
        if graph is None:
            self.screen(batch)
            expected = self.trial(self.net, batch)  # first, so that compiling is over before the capture
            graph = self.graphs[key] = Graph(self.net, self.recorder, batch)
            compare(expected, self.trial(graph, batch), unchecked=0)
        graph.uses += 1
        if graph.uses in FIRST_CHECKS or graph.uses % CHECK_EVERY == 0:
            compare(self.trial(self.net, batch), self.trial(graph, batch), graph.uses - graph.checked - 1)
            graph.checked = graph.uses
        return graph

    def screen(self, batch: Any) -> None:
        for leaf in leaves(batch):
            is_input = isinstance(leaf, Tensor) and is_dense(leaf) and leaf.device == self.device
            if not isinstance(leaf, PLAIN) and (not is_input or leaf.requires_grad):
                raise NoGraph(f"the batch holds a {type(leaf).__name__} that a graph cannot take in")
        if WORLD_SIZE > 1:
            with torch.compiler.set_stance("force_eager"), NoCollectives():
                self.trial(self.net, batch)

    def trial(self, run: Callable[[Any], Any], batch: Any) -> dict[str, Any]:
        """All that a pass gives and changes, by name. The real pass finds everything as it was."""
        with undoing(self.net, self.device) as memory:
            with buffers_in_place(self.net):
                output = run(map_results(Tensor.clone, batch))
                gradients = gradients_of(self.net, output["loss"])
            results = {f"the output {key!r}": map_results(Tensor.clone, value) for key, value in output.items()}
            results |= {f"the gradient of {name}": gradient for name, gradient in gradients.items()}
            for name, (tensor, _, old) in memory.items():
                if not torch.equal(tensor, old):
                    results[f"the new value of {name}"] = tensor.detach().clone()
        return results


class Graph:
    """The forward and backward passes for one form of batch and model, as a function of the batch."""

    def __init__(self, net: nn.Module, recorder: Recorder, batch: Any) -> None:
        self.uses, self.checked = 0, 1
        self.node: Callable[[], Any] = lambda: None  # a weak reference to the last replay, in autograd's graph
        self.kept = contents_of(net)  # no address or id in the key may be given to something else
        batch = map_results(Tensor.clone, batch)
        self.inputs = tensors_in(batch)
        with undoing(net, recorder.device, aliased=True), recorder.warming_up():
            with buffers_in_place(net):
                loss = net(batch)["loss"]
            gradients_of(net, loss)
        with undoing(net, recorder.device, aliased=True):
            with recorder.recording() as self.forward_graph, buffers_in_place(net):
                self.output = net(batch)
            self.upstream = torch.ones_like(self.output["loss"])
            with recorder.recording() as self.backward_graph:
                self.gradients = gradients_of(net, self.output["loss"], self.upstream)
        self.parameters = [net.get_parameter(name) for name in self.gradients]
        parts = parts_of([self.output["loss"], self.output])
        self.outputs = {id(part): part for part in parts if isinstance(part, Tensor)}  # each once, the loss first

    def __call__(self, batch: Any) -> Any:
        for own, given in zip(self.inputs, tensors_in(batch), strict=True):
            own.copy_(given)
        copies = Replay.apply(self, *self.parameters)
        self.node = weakref.ref(copies[0].grad_fn)
        copy_of = dict(zip(self.outputs, copies, strict=True))
        return map_results(lambda tensor: copy_of[id(tensor)], self.output)

    def awaits_backward(self) -> bool:
        return getattr(self.node(), "graph", None) is not None


class Replay(torch.autograd.Function):
    """Hands out copies: the next replay overwrites the graph's own outputs and gradients."""

    @staticmethod
    def forward(ctx: Any, graph: Graph, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.graph = graph
        ctx.set_materialize_grads(False)
        graph.forward_graph.replay()
        pairs = [(tensor.clone(), tensor.requires_grad) for tensor in graph.outputs.values()]
        ctx.mark_non_differentiable(*[copy for copy, has_gradient in pairs if not has_gradient])
        return tuple(copy for copy, _ in pairs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *others: Tensor | None) -> tuple[Tensor | None, ...]:
        graph, ctx.graph = ctx.graph, None
        if graph is None or torch.is_grad_enabled() or any(other is not None for other in others):
            raise RuntimeError(
                '--cuda-graphs allows one plain backward pass for each call of the model, through its "loss" alone;'
                " move the other terms into the model's loss, or leave the flag out"
            )
        graph.upstream.copy_(upstream)
        graph.backward_graph.replay()
        return None, *torch._foreach_mul(list(graph.gradients.values()), 1)  # copies them all in a kernel or two


class NoCollectives(TorchDispatchMode):
    """Raises before one starts: the other ranks do not run this rank's extra passes."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise NoGraph(f"the model talks to other ranks, with {func}")
        return func(*args, **(kwargs or {}))


def gradients_of(net: nn.Module, loss: Tensor, upstream: Tensor | None = None) -> dict[str, Tensor]:
    """For the parameters that the loss depends on. It leaves .grad alone, and DDP does not hear of it."""
    trained = {name: value for name, value in net.named_parameters() if value.requires_grad}
    with torch.autocast(loss.device.type, enabled=False):
        found = torch.autograd.grad(loss, list(trained.values()), upstream, allow_unused=True)
    return {name: gradient for name, gradient in zip(trained, found, strict=True) if gradient is not None}


@contextmanager
def buffers_in_place(net: nn.Module) -> Iterator[None]:
    """Turns `self.buffer = new` into a copy, which a graph can repeat."""
    slots = [(module._buffers, name, old) for module in net.modules() for name, old in module._buffers.items()]
    yield
    replaced: list[Any] = [(store, name, old) for store, name, old in slots if store[name] is not old]
    values = [map_results(Tensor.clone, store[name]) for store, name, _ in replaced]  # one may be another's old self
    for (store, name, old), new in zip(replaced, values, strict=True):
        if old is not None and new is not None and (old.shape, old.dtype) == (new.shape, new.dtype):
            store[name] = old.copy_(new.detach())


@contextmanager
def undoing(net: nn.Module, device: torch.device, aliased: bool = False) -> Iterator[dict[str, Any]]:
    """Puts back what a pass inside changes, and raises if a replay would not do the same."""
    stores = [(store, dict(store)) for module in net.modules() for store in stores_of(module)]
    tensors = {name: value for name, value in contents_of(net).items() if isinstance(value, Tensor)}
    memory = {name: (tensor, tensor.data, tensor.data.clone()) for name, tensor in tensors.items()}
    description = describe_model(net)
    if aliased:  # DDP ties the real parameters to the default stream, which a capture must not touch
        aliases = {id(value): nn.Parameter(value.detach(), value.requires_grad) for value in net.parameters()}
        for module in net.modules():
            module._parameters.update({name: aliases.get(id(value)) for name, value in module._parameters.items()})
    torch.clear_autocast_cache()  # a cast that is found there would be missing from the graph
    try:
        with keeping_generators():
            draws = host_draws(device)
            yield memory
            if source := first_change(draws, host_draws(device)):
                raise NoGraph(f"the model draws from {source} on the CPU; draw with torch on the GPU, or in data.py")
        if name := first_change(description, describe_model(net)):
            raise ChangesItself(f"a pass sets {name}; make that a local variable, or a buffer of a fixed shape")
    finally:
        torch.clear_autocast_cache()
        for store, items in stores:
            store.clear()
            store.update(items)
        for tensor, data, old in memory.values():
            tensor.data = data if torch.equal(data, old) else data.copy_(old)


def host_draws(device: torch.device) -> dict[str, int]:
    states = host_generators()
    return {name: fingerprint(state) for name, state in states.items() if (name, device.type) != ("torch", "cpu")}


def stores_of(module: nn.Module) -> list[dict[str, Any]]:
    return [module._parameters, module._buffers, vars(module)]


def contents_of(net: nn.Module) -> dict[str, Any]:
    """The parameters, buffers and Python attributes of all its modules."""
    stores = [(path, store) for path, module in net.named_modules(prefix="model") for store in stores_of(module)]
    return {f"{path}.{name}": store[name] for path, store in stores for name in store if name not in TORCHS_OWN}


def describe_model(net: nn.Module) -> dict[str, Any]:
    return {name: describe(value, stays=True) for name, value in contents_of(net).items()}


def describe(value: Any, stays: bool) -> Any:
    """All that a graph freezes of a value. Of a tensor that `stays` in the model, that includes its address."""
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, Tensor):
        place = value.data_ptr() if stays else value.device
        return value.shape, value.stride(), value.dtype, value.requires_grad, place
    if isinstance(value, (list, tuple, Mapping)):
        if stays and len(value) > LONGEST_WATCHED:
            return id(value), len(value)
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return tuple([(key, describe(item, stays)) for key, item in items])
    return tuple([(name, describe(getattr(value, name), stays)) for name in field_names(value)]) or id(value)


def first_change(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    return next((name for name in old | new if old.get(name) != new.get(name)), None)


def map_results(fn: Callable[[Tensor], Any], value: Any) -> Any:
    """Maps the tensors, in statistics too. An unknown object becomes None, since it may hide a stale tensor."""

    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Statistic):
            return leaf.map(map_leaf)
        if isinstance(leaf, Tensor):
            return fn(leaf)
        return leaf if isinstance(leaf, (*PLAIN, np.ndarray)) else None

    return map_leaves(map_leaf, value)


def parts_of(value: Any) -> list[Any]:
    return leaves([leaf.parts if isinstance(leaf, Statistic) else leaf for leaf in leaves(value)])


def compare(eager: dict[str, Any], replayed: dict[str, Any], unchecked: int) -> None:
    sizes = {name: size_of(value) for name, value in eager.items() if name.startswith("the gradient")}
    noise = TOLERANCE * max(sizes.values())  # a gradient that should be zero, as for a bias before a norm, is all noise
    for name in eager | replayed:
        limits = (GRADIENT_TOLERANCE, noise) if name in sizes else (TOLERANCE, 0)
        ones, others = parts_of(eager.get(name)), parts_of(replayed.get(name))
        if len(ones) != len(others) or not all(agree(*pair, *limits) for pair in zip(ones, others, strict=True)):
            doubt = f"; the {unchecked} replays since the last check may have been wrong too" if unchecked else ""
            raise NoGraph(f"{name} differs from an eager pass's, as if it depends on Python that a graph skips{doubt}")


def agree(one: Any, other: Any, tolerance: float = 0, noise: float = 0) -> bool:
    if not isinstance(one, Tensor) or not isinstance(other, Tensor):
        return type(one) is type(other) and fingerprint(one) == fingerprint(other)
    if one.shape != other.shape or not one.is_floating_point():
        return torch.equal(one, other)
    return torch.equal(one.isfinite(), other.isfinite()) and size_of(one - other) <= tolerance * size_of(one) + noise


def size_of(tensor: Tensor) -> float:
    """The norm of what is finite: fp16 may overflow, and the mean of nothing is NaN."""
    return tensor.abs().float().nan_to_num(0, 0).norm().item()


def explain(error: BaseException) -> str:
    while "capture" in str(error) and error.__context__:  # the end of a spoilt capture hides what spoilt it
        error = error.__context__
    cause = str(error) if isinstance(error, NoGraph) else briefly(error)
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).parent == Path(__file__).parent.parent]
    return f"{cause} (at {Path(own[-1].filename).name}:{own[-1].lineno})" if own else cause


def warn_here(message: str) -> None:
    where = f"on rank {RANK}, " if WORLD_SIZE > 1 else ""
    say_from_any_rank(f"warning: {where}{message}".replace("_orig_mod.", ""))
