"""DNA sequences, and whether a protein binds each: from a table, or generated with a planted motif."""

import csv
import hashlib
import math
import random
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.nn.utils.rnn import pad_sequence

BASES = "ACGTN"  # they count from 1 in a batch, and 0 is padding
SPELLINGS = str.maketrans("URYSWKMBDHV", "T" + 10 * "N")  # RNA's U, and IUPAC's codes for an uncertain base
COMPLEMENTS = str.maketrans("ACGT", "TGCA")
YES = ["yes", "y", "true", "t", "positive", "pos", "bound"]
NO = ["no", "n", "false", "f", "negative", "neg", "unbound"]
MOTIF = "TGACGTCATC"
Example = tuple[str, int]


@dataclass
class DataConfig:
    data: str = ""  # a CSV or TSV table with a header; empty: generated sequences
    sequence_column: str = "sequence"  # the header of the DNA sequences
    label_column: str = "label"  # the header of the labels, such as 1 and 0 or yes and no
    val_fraction: float = 0.1  # share of the table in each of the two validation sets


def build_datasets(config: DataConfig) -> tuple[list[Example], dict[str, list[Example]], dict[str, Any]]:
    """`dev` chooses the best checkpoint and when to stop, which flatters its score. `test` chooses nothing."""
    if not 0 < config.val_fraction < 0.5:
        fail("--val-fraction must be above 0 and below 0.5")
    if config.data:
        examples = read_table(Path(config.data).expanduser(), config)
        train, dev, test = split(examples, config.val_fraction)
    else:
        train = generate(4000, seed=0, gc_share=0.4)
        dev = generate(1000, seed=1, gc_share=0.4)
        test = generate(1000, seed=2, gc_share=0.6)  # as if from another part of the genome
    return train, {"dev": dev, "test": test}, {}


def build_collate(config: DataConfig, info: dict[str, Any]) -> Callable[[list[Example]], dict[str, torch.Tensor]]:
    numbers = {base: number for number, base in enumerate(BASES, 1)}

    def collate(examples: list[Example]) -> dict[str, torch.Tensor]:
        rows = [torch.tensor([numbers[base] for base in sequence]) for sequence, _ in examples]
        labels = torch.tensor([label for _, label in examples])
        return {"bases": pad_sequence(rows, batch_first=True), "labels": labels}

    return collate


def fail(message: str) -> NoReturn:
    raise SystemExit(f"error: {message}")


def other_strand(sequence: str) -> str:
    return sequence.translate(COMPLEMENTS)[::-1]


def generate(count: int, seed: int, gc_share: float) -> list[Example]:
    """One in ten holds the motif, on either strand, and with one base drawn anew."""
    rng = random.Random(seed)
    odds = [1 - gc_share, gc_share, gc_share, 1 - gc_share]
    examples = []
    for number in range(count):
        bases = rng.choices("ACGT", odds, k=rng.randint(40, 100))
        label = int(number % 10 == 0)
        if label:
            site = list(rng.choice([MOTIF, other_strand(MOTIF)]))
            site[rng.randrange(len(site))] = rng.choice("ACGT")
            start = rng.randint(0, len(bases) - len(site))
            bases[start : start + len(site)] = site
        examples.append(("".join(bases), label))
    return examples


def split(examples: list[Example], fraction: float) -> tuple[list[Example], list[Example], list[Example]]:
    """Each set gets its share of both labels. A sequence's copies, on either strand, stay together."""
    copies: dict[bytes, list[Example]] = {}
    for sequence, label in examples:
        strand = min(sequence, other_strand(sequence))
        copies.setdefault(hashlib.sha256(strand.encode()).digest(), []).append((sequence, label))
    groups = [sorted(copies[key]) for key in sorted(copies)]  # shuffled, whatever the table's order
    train, dev, test = [], [], []
    for wanted in (1, 0):
        alike = [group for group in groups if max(label for _, label in group) == wanted]
        held_out = math.ceil(fraction * len(alike))
        if len(alike) <= 2 * held_out:
            problem = f"{len(alike)} different sequences have the label {wanted}, too few to train and validate on"
            fail(f"{problem}; add some, or lower --val-fraction")
        dev += [example for group in alike[:held_out] for example in group]
        test += [example for group in alike[held_out : 2 * held_out] for example in group]
        train += [example for group in alike[2 * held_out :] for example in group]
    return train, dev, test


def read_table(path: Path, config: DataConfig) -> list[Example]:
    try:
        # A byte that is not UTF-8 does no harm in another column, and is refused in ours.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            lines = list(file)
    except OSError as error:
        fail(f"cannot read {path} ({error.strerror}); give --data a CSV or TSV file")
    columns = [tidy(config.sequence_column), tidy(config.label_column)]
    examples = []
    for place, (sequence, label) in read_columns(path, lines, columns):
        examples.append((parse_sequence(sequence, place), parse_label(label, place)))
    return examples


def tidy(cell: str) -> str:
    return cell.strip().lower()


def find_header(path: Path, lines: list[str], columns: list[str]) -> tuple[int, str, list[str]]:
    """The first line that names the columns, the delimiter under which it does, and all its names."""
    for number, line in enumerate(lines[:100], 1):  # a title may stand above it
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True))
            names = [tidy(cell) for cell in cells]
            if all(names.count(column) == 1 for column in columns):
                return number, delimiter, names
    problem = f"{path} has no header that names {columns[0]!r} and {columns[1]!r} once each"
    fix = "save it as CSV or TSV in UTF-8, and give --sequence-column and --label-column"
    fail(f"{problem} (it begins {''.join(lines[:1])[:60]!r}); {fix}")


def read_columns(path: Path, lines: list[str], columns: list[str]) -> Iterator[tuple[str, list[str]]]:
    """Yields where each row is, and its cells in those columns."""
    header_line, delimiter, names = find_header(path, lines, columns)
    rows = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            place = f"{path}, line {header_line + rows.line_num}"
            if "".join(row[len(names) :]).strip():
                fail(f"{place} has more cells than the header; put quotes around text that holds {delimiter!r}")
            if "".join(row).strip():
                cells = dict(zip(names, row, strict=False))
                yield place, [cells.get(column, "") for column in columns]
    except csv.Error as error:
        fail(f"{path} is not a table at line {header_line + rows.line_num} ({error}); check the quotes up to there")


def parse_sequence(cell: str, place: str) -> str:
    sequence = "".join(cell.split()).upper()
    if sequence in ("", "NA", "NAN"):  # how R and pandas write a missing value
        fail(f"{place} has no sequence; fill it in, or remove the row")
    sequence = sequence.translate(SPELLINGS)
    strangers = set(sequence) - set(BASES)
    if strangers:
        fail(f"{place} has {min(strangers)!r} in the sequence {cell[:30]!r}; use A, C, G, T and N, or remove the row")
    return sequence


def parse_label(cell: str, place: str) -> int:
    with suppress(ValueError):
        number = float(cell.replace(",", "."))  # numpy writes 1.0e+00, and a German spreadsheet 1,0
        if number in (0, 1):
            return int(number)
    if tidy(cell) not in YES + NO:
        fail(f"{place} has the label {cell[:30]!r}; use 1 and 0, or yes and no")
    return int(tidy(cell) in YES)
