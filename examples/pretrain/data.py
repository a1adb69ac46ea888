"""A folder of JSONL or Parquet text shards, streamed, tokenized and packed into sequences of one length."""

import glob
import json
import os
import random
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import datasets
import torch
from filelock import FileLock
from transformers import AutoTokenizer

SUFFIXES = (".jsonl", ".jsonl.gz", ".json.gz", ".parquet")
IGNORED = -100  # a target that cross_entropy leaves out
State = dict[str, Any]

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or opening each local file would send a request
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive the fork of a loader worker


@dataclass
class DataConfig:
    data: str = ""  # a folder of .jsonl, .jsonl.gz, .json.gz or .parquet shards, or one shard; empty: generated ones
    text_column: str = "text"  # the field that holds a document
    tokenizer: str = "openai-community/gpt2"  # a name on the Hugging Face Hub, or a folder
    context: int = 64  # tokens in a sequence
    val_documents: int = 100  # held out from the start of the first shard, but never more than half of that


@dataclass
class Shard:
    path: Path
    start: int = 0  # only the documents from this one...
    stop: int | None = None  # ...up to this one are used


@dataclass
class Packed:
    """A stream of sequences of context + 1 tokens, each of which begins with the last token of the one before.

    So every token is a target exactly once. Shards are packed apart, so that it does not matter who reads which.
    """

    shards: list[Shard]
    tokenizer: Any
    config: DataConfig

    def __post_init__(self) -> None:
        self.load_state_dict(start_of(0))

    @property
    def num_shards(self) -> int:
        return len(self.shards)

    def shard(self, num_shards: int, index: int) -> "Packed":
        return replace(self, shards=self.shards[index::num_shards])

    def set_epoch(self, epoch: int) -> None:
        self.state = self.next_start  # every epoch has the same order

    def state_dict(self) -> State:
        return self.state  # it is only ever replaced, so it needs no copy

    def load_state_dict(self, state: State) -> None:
        self.state = self.next_start = state

    def __iter__(self) -> Iterator[list[int]]:
        self.state = self.next_start
        self.next_start = start_of(0)
        return self.sequences()

    def sequences(self) -> Iterator[list[int]]:
        while self.state["shard"] < len(self.shards):
            number = self.state["shard"]
            rest = yield from self.whole_sequences(self.state)
            self.state = start_of(number + 1)
            if len(rest) > 1:
                yield rest  # the collate function pads it

    def whole_sequences(self, state: State) -> Generator[list[int], None, list[int]]:
        """Goes from `state` to the end of its shard, and returns the tokens that fill no sequence."""
        shard = self.shards[state["shard"]]
        context, end = self.config.context, self.tokenizer.eos_token_id
        tokens, leftover = [end], state["leftover"]
        for before, text in read_documents(shard, self.config.text_column, state["reader"]):
            tokens += self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
            tokens.append(end)
            start = len(tokens) - leftover if leftover else 0
            leftover = 0
            while len(tokens) - start > context:
                sequence = tokens[start : start + context + 1]
                start += context
                # What is left always ends this document. A resume tokenizes it again, so a book makes no large state.
                self.state = {"shard": state["shard"], "reader": before, "leftover": len(tokens) - start}
                yield sequence
            tokens = tokens[start:]
        return tokens


def start_of(shard: int) -> State:
    return {"shard": shard, "reader": {"documents_read": 0, "stream": None}, "leftover": 0}


def read_documents(shard: Shard, column: str, state: State) -> Iterator[tuple[State, str]]:
    """Yields each text, with the state from which it would be read again."""
    try:
        stream = open_stream(shard.path, column)
        if state["stream"]:
            stream.load_state_dict(state["stream"])
        # Unlike plain iteration, iter() does not split the stream among loader workers a second time.
        for number, batch in enumerate(stream.iter(batch_size=1), state["documents_read"]):
            if number == shard.stop:
                return
            (text,) = batch.get(column, [None])
            if not isinstance(text, str):
                problem = f"document {number + 1} of {shard.path} has no text in {column!r}"
                fail(f"{problem} (the fields are {', '.join(batch)}); mend it, or give --text-column")
            if number >= shard.start:
                yield state, text
            state = {"documents_read": number + 1, "stream": stream.state_dict()}
    except Exception as error:  # each format and each compression has its own kinds
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        fail(f"cannot read the {column!r} of {shard.path} ({cause}); mend or remove it, or give --text-column")


def open_stream(path: Path, column: str) -> datasets.IterableDataset:
    """One file at a time, so that an error can name it, and so that files may differ in their other fields."""
    options: dict[str, Any] = {"data_files": glob.escape(str(path)), "split": "train", "streaming": True}
    if path.suffix == ".parquet":
        # Row group by row group, or Arrow would read ahead until the whole file is in memory.
        return datasets.load_dataset("parquet", columns=[column], **options).reshard()
    return datasets.load_dataset("json", **options)


def build_datasets(config: DataConfig) -> tuple[Packed, list[list[int]], dict[str, Any]]:
    if config.context < 1 or config.val_documents < 0:
        fail("--context must be at least 1, and --val-documents at least 0")
    paths = find_shards(Path(config.data).expanduser() if config.data else generate_shards())
    tokenizer = load_tokenizer(config.tokenizer)

    first = Shard(paths[0], stop=2 * config.val_documents)
    held_out = sum(1 for _ in read_documents(first, config.text_column, start_of(0)["reader"])) // 2
    val = list(Packed([Shard(paths[0], stop=held_out)], tokenizer, config))
    train = Packed([Shard(paths[0], start=held_out), *map(Shard, paths[1:])], tokenizer, config)
    return train, val, {"vocabulary": len(tokenizer)}


def build_collate(config: DataConfig, info: dict[str, Any]) -> Callable[[list[list[int]]], dict[str, torch.Tensor]]:
    def collate(sequences: list[list[int]]) -> dict[str, torch.Tensor]:
        padded = [sequence + [IGNORED] * (config.context + 1 - len(sequence)) for sequence in sequences]
        tokens = torch.tensor(padded)
        return {"inputs": tokens[:, :-1].clamp(min=0), "targets": tokens[:, 1:].contiguous()}

    return collate


def fail(message: str) -> NoReturn:
    raise SystemExit(f"error: {message}")


def load_tokenizer(name: str) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(os.path.expanduser(name), trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        fail(f"cannot load the tokenizer {name} ({cause}); give --tokenizer a name on the Hub, or a folder")
    if tokenizer.eos_token_id is None:
        fail(f"the tokenizer {name} has no token for the end of a text; give --tokenizer one that has, such as GPT-2's")
    return tokenizer


def find_shards(source: Path) -> list[Path]:
    if not source.exists():
        fail(f"--data {source} does not exist; check the path")
    names = glob.glob("**", root_dir=source, recursive=True)  # follows links, and passes over hidden files
    paths = [source / name for name in sorted(names)] if source.is_dir() else [source]
    paths = [path for path in paths if path.name.endswith(SUFFIXES) and not path.is_dir()]
    for path in paths:
        if not path.exists() or not path.stat().st_size:
            fail(f"{path} is empty or leads nowhere; fetch it again, or remove it")
    if not paths:
        fail(f"{source} has no shard; give --data files that end in {', '.join(SUFFIXES)}")
    return paths


def generate_shards() -> Path:
    """Writes them once for all processes. The folder gets its final name only when whole."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "train-template")
    folder, scratch = cache / "stories", cache / "stories.partial"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "stories.lock"):
        if not folder.exists():
            scratch.mkdir(exist_ok=True)
            for number in range(8):
                rng = random.Random(number)
                lines = [json.dumps({"text": make_story(rng)}) + "\n" for _ in range(1000)]
                (scratch / f"{number}.jsonl").write_text("".join(lines))
            scratch.rename(folder)
    return folder


def make_story(rng: random.Random) -> str:
    name = rng.choice(["Anna", "Ben", "Clara", "David", "Emma", "Felix", "Grace", "Hugo"])
    animal = rng.choice(["cat", "dog", "fox", "goat", "horse", "rabbit"])
    sentences = [f"{name} had a {rng.choice(['small', 'brown', 'clever', 'sleepy'])} {animal}."]
    for _ in range(rng.randint(1, 4)):
        deed = rng.choice(["ran to", "hid in", "slept near", "walked around"])
        place = rng.choice(["garden", "forest", "barn", "market", "castle"])
        sentences.append(f"The {animal} {deed} the {place}.")
    return " ".join([*sentences, f"Then {name} took the {animal} home."])
