"""A text file as sequences of characters: whole lines where they fit, so their lengths differ."""

import codecs
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

START, IGNORED = 0, -100  # characters count from 1
# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass
class DataConfig:
    data: str  # a text file, in UTF-8, or in UTF-16 or UTF-32 with a byte-order mark
    context: int = 96  # most characters in a sequence
    val_sequences: int = 2000  # most sequences validated on, out of the file's last twentieth


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        text = content.decode(next((name for mark, name in MARKS.items() if content.startswith(mark)), "utf-8-sig"))
    except OSError as error:
        raise SystemExit(f"error: cannot read {path} ({error.strerror}); give --data a text file") from None
    except UnicodeDecodeError as error:
        raise SystemExit(f"error: {path} is not {error.encoding} at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise SystemExit(f"error: {path} has NUL bytes, so it is binary or UTF-16 with no mark; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def build_datasets(config: DataConfig) -> tuple[list[str], list[str], dict[str, Any]]:
    if config.context < 1 or config.val_sequences < 0:
        raise SystemExit("error: --context must be at least 1, and --val-sequences at least 0")
    text = read_text(Path(config.data).expanduser())
    pieces, start = [], 0
    while start < len(text):
        limit = start + config.context
        end = text.rfind("\n", start, limit) + 1 or limit
        pieces.append(text[start:end])
        start = end
    split = len(pieces) - len(pieces) // 20
    info = {"alphabet": sorted(set(text)), "checksum": f"{zlib.crc32(text.encode()):x}"}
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
