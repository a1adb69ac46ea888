"""What train.patch needs for FSDP2: sharding a model, and checkpoints whose tensors are sharded.

A checkpoint is the usual .pt file with a note in place of each sharded tensor. The tensors lie in
checkpoints/shards/, written by torch.distributed.checkpoint. The .pt file is written last, so it vouches for them.
"""

import pickle
import shutil
import uuid
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._pytree import tree_map, tree_map_only


def make_mesh(device: torch.device) -> DeviceMesh:
    if not dist.is_initialized():
        raise SystemExit("error: sharding needs two processes or more; add --processes 2")
    return init_device_mesh(device.type, (dist.get_world_size(),))


def shard(model: nn.Module, mesh: DeviceMesh) -> Any:
    """Each member of a top-level ModuleList is gathered on its own, and the rest of the model together."""
    for child in model.children():
        for block in child if isinstance(child, nn.ModuleList) else []:
            fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def local(value: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    return value.detach().to_local() if isinstance(value, dtensor.DTensor) else value  # type: ignore[attr-defined]


def save(state: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Writes the sharded tensors, and returns the rest. A collective."""
    tensors: dict[str, Tensor] = {}

    def take(value: dtensor.DTensor) -> dict[str, Any]:
        tensors[key := str(len(tensors))] = value
        return {"sharded": key, "shape": list(value.shape), "dtype": value.dtype}

    rest, names = tree_map_only(dtensor.DTensor, take, state), [uuid.uuid4().hex]
    dist.broadcast_object_list(names)
    dcp.save(tensors, checkpoint_id=folder / "shards" / names[0])
    return rest | {"shards": names[0]}


def load(saved: dict[str, Any], folder: Path, mesh: DeviceMesh) -> dict[str, Any]:
    """Undoes `save`, on any number of ranks. A collective."""
    if "shards" not in saved:
        raise SystemExit("error: this checkpoint is not sharded; it belongs to the unpatched train.py")
    tensors: dict[str, Tensor] = {}

    def is_note(value: Any) -> bool:
        return isinstance(value, dict) and "sharded" in value

    def allocate(value: Any) -> Any:
        if not is_note(value):
            return value
        empty = dtensor.empty(value["shape"], dtype=value["dtype"], device_mesh=mesh, placements=[dtensor.Shard(0)])
        return tensors.setdefault(value["sharded"], empty)

    state = tree_map(allocate, saved, is_leaf=is_note)
    dcp.load(tensors, storage_reader=PlainReader(folder / "shards" / saved["shards"]))
    return state


def prune(folder: Path) -> None:
    """Removes the shards that no checkpoint names, half-written ones included."""
    named = {torch.load(path, "cpu", weights_only=True, mmap=True)["shards"] for path in folder.glob("*.pt")}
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
