"""What --cuda-graphs costs the host for a micro-batch, in CPU time, with replays that do nothing. It needs no GPU.

python tests/benchmark/graphs.py

Any loop pays for autograd to hand each parameter a new gradient. That floor is measured alone, in turns with the
whole, and the rest is the graphs' own: looking for changes in the model and the batch, and copying in and out.
"""

import statistics
import sys
import time
import timeit
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from tape import Tape, TapeRecorder

from model import ModelConfig, build_model
from plumbing.step.graphs import replay

INFO = {"image_size": 8, "channels": 3, "classes": "ab"}
TURNS, PASSES_IN_A_TURN = 40, 20


class Floor(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gradients, *parameters):
        ctx.gradients = gradients
        return torch.zeros(())

    @staticmethod
    def backward(ctx, _):
        return None, *torch._foreach_mul(ctx.gradients, 1)


def milliseconds(loss_of):
    began = time.process_time()
    for _ in range(PASSES_IN_A_TURN):
        loss_of().backward()
    return 1000 * (time.process_time() - began) / PASSES_IN_A_TURN


def measure(depth):
    model = build_model(ModelConfig(width=4, depth=depth), INFO)  # narrow, since a GPU would do the arithmetic
    batch = {"image": torch.zeros(2, 3, 8, 8), "label": torch.zeros(2, dtype=torch.long)}
    net = replay.Graphed(model, TapeRecorder(torch.device("cpu")))
    net(batch)["loss"].backward()
    (graph,) = net.graphs
    graph.forward_graph = graph.backward_graph = Tape()
    contenders = lambda: net(batch)["loss"], lambda: Floor.apply(graph.gradients, *graph.parameters)
    turns = [[milliseconds(each) for each in contenders] for _ in range(TURNS)]
    assert graph.uses == 1 + TURNS * PASSES_IN_A_TURN
    low, own, high = statistics.quantiles(whole - floor for whole, floor in turns)
    floor = statistics.median(floor for _, floor in turns)
    graph.uses = 0
    look = timeit.timeit(lambda: net.checked_graph(batch), timer=time.process_time, number=500) * 1000 / 500
    print(
        f"{len(list(model.modules())):3} modules: the graphs' own {own:.2f} ms ({low:.2f}-{high:.2f}),"
        f" over autograd's {floor:.2f} ms; the look for changes alone, with warm caches, {look:.2f} ms"
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    replay.FIRST_CHECKS = ()  # an empty replay would fail them
    for depth in (ModelConfig.depth, 36):
        measure(depth)
