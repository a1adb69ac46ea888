"""Texts and their classes, from a CSV or JSONL file."""

import glob
import tempfile
import unicodedata
import warnings
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset, Features, Value, disable_progress_bars
from transformers import AutoTokenizer

from log_utils import global_rank

Example = tuple[str, str]  # a text, and its class's name
CSV_OPTIONS = {
    "encoding": "utf-8-sig",
    "sep": None,  # the header's: a comma, a semicolon or a tab
    "engine": "python",
    "skipinitialspace": True,
    "na_filter": False,  # "NA" and "None" are text
    "index_col": False,  # or a cell too many in the first row would shift every column
}


@dataclass
class DataConfig:
    data: str  # a UTF-8 .csv or .tsv file with a header row, or a .jsonl file
    base: str = "distilbert/distilbert-base-uncased"  # a model on the Hugging Face hub, or a folder with one
    text_key: str = "text"  # the column of the texts
    label_key: str = "label"  # the column of their classes
    max_tokens: int = 256  # a longer text is cut
    val_fraction: float = 0.1  # share held out for validation


def build_datasets(config: DataConfig) -> tuple[list[Example], list[Example], dict[str, Any]]:
    if not 0 <= config.val_fraction < 1:
        raise SystemExit("error: --val-fraction must be at least 0 and below 1")
    train: list[Example] = []
    val: list[Example] = []
    for number, row in enumerate(read_rows(config), start=1):
        text = (row[config.text_key] or "").strip()
        label = unicodedata.normalize("NFC", row[config.label_key] or "").strip()  # an accent has two spellings
        if text and label:
            is_held_out = zlib.crc32(text.encode()) / 2**32 < config.val_fraction  # so a text's copies stay together
            (val if is_held_out else train).append((text, label))
        elif text or label:
            raise SystemExit(f"error: example {number} of {config.data} lacks its text or its class; add or remove it")
    counts = Counter(label for _, label in train + val)
    if len(counts) < 2:
        raise SystemExit(f"error: {config.data} has fewer than two classes; check the file and --label-key")
    if global_rank() == 0:
        print(f"classes: {dict(counts.most_common())}", flush=True)  # one that is misspelt shows here
    return train, val, {"classes": sorted(counts)}


def read_rows(config: DataConfig) -> Dataset:
    path = glob.escape(str(Path(config.data).expanduser().absolute()))  # to datasets, it is a pattern
    keys = [config.text_key, config.label_key]
    as_text = Features(dict.fromkeys(keys, Value("string")))  # "007" is not 7
    disable_progress_bars()
    try:
        with tempfile.TemporaryDirectory() as cache, warnings.catch_warnings():
            warnings.filterwarnings("error", "Length of header")  # pandas only warns when it drops cells
            if path.lower().endswith((".jsonl", ".json")):
                rows = Dataset.from_json(path, cache_dir=cache, keep_in_memory=True, on_mixed_types=None)
                return rows.select_columns(keys).cast(as_text)
            return Dataset.from_csv(path, features=as_text, cache_dir=cache, keep_in_memory=True, **CSV_OPTIONS)
    except Exception as error:  # pandas, pyarrow and datasets each have their own
        cause = error.__cause__ or error
        needs = f"UTF-8 CSV or JSONL that has rows with {keys}; --text-key and --label-key name other columns"
        raise SystemExit(f"error: cannot read {config.data} ({type(cause).__name__}: {cause}); give {needs}") from None


def build_collate(config: DataConfig, info: dict[str, Any]) -> Callable[[list[Example]], dict[str, torch.Tensor]]:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(config.base, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: cannot load --base {config.base}: {error}") from None
    if tokenizer.pad_token is None:
        raise SystemExit(f"error: --base {config.base} has no padding token; give an encoder, such as a BERT")
    most_tokens = min(config.max_tokens, tokenizer.model_max_length)
    numbers = {name: number for number, name in enumerate(info["classes"])}

    def collate(examples: list[Example]) -> dict[str, torch.Tensor]:
        texts = [text for text, _ in examples]
        tokens = tokenizer(texts, padding=True, truncation=True, max_length=most_tokens, return_tensors="pt")
        return {**tokens, "labels": torch.tensor([numbers[label] for _, label in examples])}

    return collate
