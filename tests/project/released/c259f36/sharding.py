"""What train.patch needs for FSDP2: sharding a model, sampling from it, and checkpoints whose tensors are sharded.

A checkpoint is the usual .pt file with a note in place of each sharded tensor. The tensors lie in
checkpoints/shards/, written by torch.distributed.checkpoint. The .pt file is written last, so it vouches for them.
"""

import pickle
import shutil
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map

from log_utils import Record
from plumbing.checkpoint_files import read_checkpoint
from plumbing.checkpoints import Checkpointer
from plumbing.console import fail
from plumbing.nested import is_sharded, map_leaves
from plumbing.ranks import RANK, WORLD_SIZE, from_rank_zero
from plumbing.run import Run


def shard(model: nn.Module, run: Run) -> Any:
    """Each member of a top-level ModuleList is gathered on its own, and the rest of the model together."""
    if WORLD_SIZE == 1:
        fail("sharding needs two processes or more; add --processes 2")
    if run.amp_dtype == torch.float16 or run.cfg.cuda_graphs:
        fail("sharding needs --amp bf16 or off, and no --cuda-graphs")
    mesh = init_device_mesh(run.device.type, (WORLD_SIZE,))
    for child in model.children():
        for block in child if isinstance(child, nn.ModuleList) else []:
            fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def write_sample(run: Run, step: int, model: Any, save_sample: Callable[[Path], Any]) -> Record:
    """All ranks sample alike, since each has a part of the weights. Rank 0's file stays."""
    model.unshard()  # save_sample need not go through forward()
    if RANK == 0:
        return run.write_sample(step, save_sample, until_signal=False)
    with tempfile.TemporaryDirectory() as scratch:
        save_sample(Path(scratch, "sample"))
    return {}


class ShardedCheckpointer(Checkpointer):
    """The loop waits while each rank writes its shards."""

    def restore(self) -> int:
        if self.run.saved:
            mesh = next(self.state.parts["model"].parameters()).device_mesh
            self.run.saved = load(self.run.saved, mesh)
        return super().restore()

    def copy_state(self, step: int) -> Record:
        content = self.state.gather()
        self.state.check_finite(content, step)
        folder = from_rank_zero(lambda: self.run.folder / "checkpoints")
        return self.host_copy.take(save(content, folder))

    def write(self, out_dir: Path, path: Path, content: Record) -> None:
        super().write(out_dir, path, content)
        prune(path.parent)

    def write_step(self, content: Record, out_dir: Path) -> None:
        super().write_step(content, out_dir)
        prune(out_dir / "checkpoints")


def save(state: Record, folder: Path) -> Record:
    """Writes the sharded tensors, and returns the rest. A collective."""
    tensors: dict[str, Tensor] = {}

    def take(value: Any) -> Any:
        if not is_sharded(value):
            return value
        key = str(len(tensors))
        tensors[key] = value
        return {"sharded": key, "shape": list(value.shape), "dtype": value.dtype}

    rest = map_leaves(take, state)
    name = from_rank_zero(lambda: uuid.uuid4().hex)
    dcp.save(tensors, checkpoint_id=folder / "shards" / name)
    return rest | {"shards": name}


def load(saved: Record, mesh: DeviceMesh) -> Record:
    """Undoes `save`, on any number of ranks. A collective."""
    name = "path" in saved and read_checkpoint(saved["path"]).get("shards")
    if not name:
        fail("this checkpoint is not sharded; it belongs to the unpatched train.py")
    tensors: dict[str, Tensor] = {}

    def is_note(value: Any) -> bool:
        return isinstance(value, dict) and "sharded" in value

    def allocate(value: Any) -> Any:
        if not is_note(value):
            return value
        empty = dtensor.empty(value["shape"], dtype=value["dtype"], device_mesh=mesh, placements=[dtensor.Shard(0)])
        return tensors.setdefault(value["sharded"], empty)

    state = tree_map(allocate, saved, is_leaf=is_note)
    dcp.load(tensors, storage_reader=PlainReader(saved["path"].parent / "shards" / name))
    return state


def prune(folder: Path) -> None:
    """Removes the shards that no checkpoint names, half-written ones included."""
    named = {read_checkpoint(path)["shards"] for path in folder.glob("*.pt")}
    for shards in (folder / "shards").iterdir():
        if shards.name not in named:
            shutil.rmtree(shards)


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
