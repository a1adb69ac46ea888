"""A text file as sequences of characters: whole lines where they fit, so their lengths differ."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

START, IGNORED = 0, -100  # characters count from 1


@dataclass
class DataConfig:
    data: str  # a text file
    context: int = 96  # most characters in a sequence
    val_sequences: int = 2000  # most sequences validated on, out of the file's last twentieth
    encoding: str = "utf-8-sig"  # of the file; this one is UTF-8, with or without a byte-order mark


def read_text(path: Path, encoding: str = "utf-8-sig") -> str:
    fix = "save it as UTF-8, or give its --encoding"
    try:
        text = path.read_text(encoding)
    except OSError as error:
        raise SystemExit(f"error: cannot read {path} ({error.strerror}); give --data a text file") from None
    except (UnicodeError, LookupError) as error:
        raise SystemExit(f"error: cannot read {path} ({error}); {fix}") from None
    if "\0" in text:
        raise SystemExit(f"error: {path} has NUL characters, which no text has; {fix}")
    return text


def build_datasets(config: DataConfig) -> tuple[list[str], list[str], dict[str, Any]]:
    if config.context < 1 or config.val_sequences < 0:
        raise SystemExit("error: --context must be at least 1, and --val-sequences at least 0")
    text = read_text(Path(config.data).expanduser(), config.encoding)
    pieces, start = [], 0
    while start < len(text):
        limit = start + config.context
        end = text.rfind("\n", start, limit) + 1 or limit
        pieces.append(text[start:end])
        start = end
    split = len(pieces) - len(pieces) // 20
    info = {"alphabet": sorted(set(text))}
    return pieces[:split], pieces[split : split + config.val_sequences], info


def build_collate(config: DataConfig, info: dict[str, Any]) -> Callable[[list[str]], dict[str, torch.Tensor]]:
    numbers = {character: number for number, character in enumerate(info["alphabet"], 1)}

    def collate(pieces: list[str]) -> dict[str, torch.Tensor]:
        rows = [torch.tensor([START, *map(numbers.__getitem__, piece)]) for piece in pieces]
        return {
            "inputs": pad_sequence([row[:-1] for row in rows], batch_first=True, padding_value=START),
            "targets": pad_sequence([row[1:] for row in rows], batch_first=True, padding_value=IGNORED),
        }

    return collate
