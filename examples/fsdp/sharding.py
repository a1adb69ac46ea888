"""What train.patch needs for FSDP2: sharding a model, sampling from it, and checkpoints whose tensors are sharded.

A checkpoint is the usual .pt file with a note in place of each sharded tensor. The tensors lie in
checkpoints/shards/, written by torch.distributed.checkpoint. The .pt file is written last, so it vouches for them.
"""

import math
import pickle
import shutil
import tempfile
import typing
import uuid
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MethodType
from typing import Any

import torch
import torch._functorch.config
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.utils._pytree import tree_map, tree_map_only

from log_utils import Record
from plumbing.messages import require
from plumbing.tensors import HALF_TYPES


def make_mesh(cfg: Any) -> DeviceMesh:
    require(dist.is_initialized(), "sharding needs two processes or more; add --processes 2")
    require(not cfg.cuda_graphs, "sharding does not work with --cuda-graphs; use --compile")
    ranks = dist.get_world_size()
    passes = math.ceil(cfg.batch_size / cfg.micro_batch_size)
    problem = f"each pass is a collective, and {ranks} processes cannot share {passes} micro-batches evenly"
    require(cfg.eval_only or passes % ranks == 0, f"{problem}; change --batch-size or --micro-batch-size")
    return init_device_mesh(cfg.device, (ranks,))


class Shards:
    """Stands in for Replicas. Each member of a top-level ModuleList is gathered on its own, and the rest together."""

    def __init__(self, cfg: Any, model: Any, mesh: DeviceMesh, amp: str) -> None:
        is_half = any(parameter.requires_grad and parameter.itemsize < 4 for parameter in model.parameters())
        require(not is_half, "the updates of 16-bit weights would round away; build the model in float32")
        # Gathered in float32, each weight would leave autocast's whole copy behind until the backward pass.
        policy = MixedPrecisionPolicy(HALF_TYPES.get(amp), reduce_dtype=torch.float32, cast_forward_inputs=False)
        for child in model.children():
            for block in child if isinstance(child, nn.ModuleList) else []:
                fully_shard(block, mesh=mesh, mp_policy=policy)
        self.model: Any = fully_shard(model, mesh=mesh, mp_policy=policy)
        model.run_as_a_pass = MethodType(run_as_a_pass, model)
        register_fsdp_forward_method(model, "run_as_a_pass")
        self.parameters = list(model.parameters())
        torch._functorch.config.backward_pass_autocast = "off"
        net = torch.compile(model) if cfg.compile else model
        self.ddp = typing.cast(Any, lambda fn, *arguments: fn(net, *arguments))
        self.ddp.no_sync = nullcontext  # it would keep whole gradients on each rank

    def zero_grad(self) -> None:
        self.model.zero_grad()

    def finish_passes(self, is_idle: bool) -> None:
        for buffer in self.model.buffers():
            dist.broadcast(buffer, src=0)

    def divide_gradients(self, divisor: Tensor) -> None:
        factor = divisor.reciprocal().nan_to_num(nan=math.nan, posinf=0.0)
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad.to_local().mul_(factor)


def run_as_a_pass(model: nn.Module, fn: Callable[[], Any]) -> Any:
    """It gathers the root's weights. And a block that was called before any pass would take itself for the root."""
    return fn()


def sample(model: Any, write_sample: Callable[[Path], Record], stem: Path) -> Record:
    """All ranks sample alike, since each has a part of the weights. Only rank 0's file stays."""
    with tempfile.TemporaryDirectory() as scratch:
        entry = model.run_as_a_pass(partial(write_sample, stem if dist.get_rank() == 0 else Path(scratch, stem.name)))
    model.reshard()
    return entry


def save(state: Record, folder: Path) -> Record:
    """Writes the sharded tensors, and returns the rest. A collective, for which the loop waits."""
    tensors: dict[str, dtensor.DTensor] = {}

    def take(tensor: dtensor.DTensor) -> Record:
        key = str(len(tensors))
        tensors[key] = tensor
        return {"sharded": key, "shape": list(tensor.shape), "dtype": tensor.dtype}

    rest = tree_map_only(dtensor.DTensor, take, state)
    mine = uuid.uuid4().hex, all(tensor.to_local().isfinite().all() for tensor in tensors.values())
    everyones = [mine] * dist.get_world_size()
    dist.all_gather_object(everyones, mine)
    names, are_finite = zip(*everyones, strict=True)
    require(all(are_finite), "a sharded tensor is not finite, so this step is not saved; use a lower --lr")
    dcp.save(tensors, checkpoint_id=folder / "shards" / names[0])
    return rest | {"shards": names[0]}


def prune(folder: Path, read_checkpoint: Callable[[Path], Record]) -> None:
    """Removes the shards that no checkpoint names, half-written ones included."""
    named = {read_checkpoint(path).get("shards") for path in [*folder.glob("*.pt"), *folder.glob("*.abandoned*")]}
    for shards in folder.glob("shards/*"):
        if shards.name not in named:
            shutil.rmtree(shards)


@dataclass
class Unread:
    """A sharded tensor that is still on the disk."""

    checkpoint: Path
    shards: str
    note: Record


def locate(saved: Record, path: Path) -> Record:
    """Lets each note say where its tensor is, so that it can leave its checkpoint, as --init-from has it."""

    def is_note(value: Any) -> bool:
        return isinstance(value, dict) and "sharded" in value

    def with_place(value: Any) -> Any:
        return Unread(path, saved["shards"], value) if is_note(value) else value

    return tree_map(with_place, saved, is_leaf=is_note)


def load(saved: Record, mesh: DeviceMesh) -> None:
    """Reads the tensors into `saved`, on any number of ranks. First weights come whole, for the model as built."""
    require(not saved["step"] or "shards" in saved, "this checkpoint is not sharded; start a new run with --init-from")

    def sharded(shape: list[int], dtype: torch.dtype) -> Tensor:
        return dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=[dtensor.Shard(0)])

    saved.update(read(saved, sharded if saved["step"] else torch.empty))


def read(state: Record, allocate: Callable[..., Tensor]) -> Record:
    tensors: dict[str, Tensor] = {}
    places = set()

    def make_room(unread: Unread) -> Tensor:
        places.add((unread.checkpoint, unread.shards))
        tensors[unread.note["sharded"]] = allocate(unread.note["shape"], dtype=unread.note["dtype"])
        return tensors[unread.note["sharded"]]

    state = tree_map_only(Unread, make_room, state)
    for checkpoint, shards in places:
        try:
            dcp.load(tensors, storage_reader=PlainReader(checkpoint.parent / "shards" / shards))
        except dcp.CheckpointException:
            require(False, f"cannot read the shards of {checkpoint}; restore them, or delete that file to fall back")
    return state


class MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        allowed = {
            "torch.distributed.checkpoint.metadata": "Metadata MetadataIndex StorageMeta TensorStorageMetadata "
            "TensorProperties ChunkStorageMetadata _MEM_FORMAT_ENCODING",
            "torch.distributed.checkpoint.filesystem": "_StorageInfo",
            "torch.serialization": "_get_layout",
            "torch": "Size float64 float32 float16 bfloat16",
            "pathlib": "PosixPath",
            "pathlib._local": "PosixPath",
        }
        if name not in allowed.get(module, "").split():
            raise pickle.UnpicklingError(f"a checkpoint may not hold {module}.{name}")
        return super().find_class(module, name)


class PlainReader(dcp.FileSystemReader):
    """torch's own reader would run any code that is pickled into the metadata."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        with Path(self.path, ".metadata").open("rb") as file:
            return MetadataUnpickler(file).load()
