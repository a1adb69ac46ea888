"""What an indexed dataset is, and how its examples are fetched."""

from collections.abc import Iterable
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset, StackDataset, Subset


def can_be_indexed(dataset: Any) -> bool:
    """A streamed Hugging Face dataset has a __getitem__ too, and a stream may have a __len__."""
    return hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def parts_of(dataset: Any) -> list[Any]:
    """The dataset, and those inside torch's wrappers."""
    inner: Any = [dataset.dataset] if isinstance(dataset, Subset) else []
    if isinstance(dataset, (ConcatDataset, StackDataset)):
        inner = dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
    return [dataset, *(part for each in inner for part in parts_of(each))]


def fetch(dataset: Any, indices: Iterable[int]) -> list[Any]:
    """Through __getitems__, unless that would go around a subclass's own __getitem__."""
    indices = list(indices)
    owner = next(kind for kind in type(dataset).__mro__ if "__getitem__" in vars(kind) or "__getitems__" in vars(kind))
    if vars(owner).get("__getitems__"):
        items = dataset.__getitems__(indices)
        if isinstance(items, list) and len(items) == len(indices):  # some return a batch, which collate cannot take
            return items
    return [dataset[index] for index in indices]
