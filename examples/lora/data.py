"""Prompts and answers from a JSONL file, as tokens. Only an answer's tokens have labels."""

import json
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoTokenizer

IGNORED = -100  # the label that the loss passes over
Example = tuple[list[int], list[int]]  # the tokens of a prompt, and of its answer


@dataclass
class DataConfig:
    data: str  # a UTF-8 file with a line such as {"prompt": "...", "answer": "..."} for each example
    base: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a causal model on the Hugging Face hub, or a folder with one
    prompt_key: str = "prompt"  # the prompt's name in each line
    answer_key: str = "answer"  # the answer's name in each line
    context: int = 512  # most tokens in an example; longer ones are left out
    val_fraction: float = 0.1  # share held out for validation


def build_datasets(config: DataConfig) -> tuple[list[Example], list[Example], dict[str, Any]]:
    if not 0 <= config.val_fraction < 1:
        fail("--val-fraction must be at least 0 and below 1")
    try:
        tokenizer = AutoTokenizer.from_pretrained(config.base, trust_remote_code=False)
        base = AutoConfig.from_pretrained(config.base, trust_remote_code=False)
    except (OSError, ValueError) as error:
        fail(f"cannot load --base {config.base}: {error}")
    everything = read_examples(config, tokenizer)
    examples = [(prompt, answer) for prompt, answer in everything if len(prompt + answer) <= config.context]
    if not examples:
        fail(f"{config.data} has no example of up to {config.context} tokens; check the file, or raise --context")
    longest = max(len(prompt + answer) for prompt, answer in examples)
    limit = getattr(base, "max_position_embeddings", longest)
    if longest > limit:
        fail(f"an example has {longest} tokens, too many for --base; give --context {limit}")
    if len(examples) < len(everything):
        count = f"{len(everything) - len(examples)} of {len(everything)} examples"
        print(f"leaving out {count}, which are longer than --context {config.context}", file=sys.stderr)

    random.Random(0).shuffle(examples)  # the file may be sorted by subject
    held_out = int(len(examples) * config.val_fraction)
    return examples[held_out:], examples[:held_out], {}


def build_collate(config: DataConfig, info: dict[str, Any]) -> Callable[[list[Example]], dict[str, torch.Tensor]]:
    def collate(examples: list[Example]) -> dict[str, torch.Tensor]:
        tokens = [torch.tensor(prompt + answer) for prompt, answer in examples]
        labels = [torch.tensor([IGNORED] * len(prompt) + answer) for prompt, answer in examples]
        return {
            "input_ids": pad_sequence(tokens, batch_first=True),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in tokens], batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED),
        }

    return collate


def read_examples(config: DataConfig, tokenizer: Any) -> list[Example]:
    try:
        lines = Path(config.data).expanduser().read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        fail(f"cannot read {config.data} ({error}); give --data a JSONL file, saved as UTF-8")
    keys = config.prompt_key, config.answer_key
    control_tokens = tokenizer.all_special_tokens
    examples = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                examples.append(tokenize(tokenizer, *read_texts(line, keys, control_tokens)))
            except ValueError as error:
                fail(f"{config.data}, line {number}: {error}")
    return examples


def read_texts(line: str, keys: tuple[str, str], control_tokens: list[str]) -> list[str]:
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg} at column {error.colno}; write one JSON object on each line") from None
    if not isinstance(row, dict) or not all(key in row for key in keys):
        raise ValueError(f"it is no object with the keys {keys}; --prompt-key and --answer-key name others")
    for key in keys:
        if not isinstance(row[key], str) or not row[key].strip():
            raise ValueError(f"{key!r} is {json.dumps(row[key])[:40]}; give it a text in quotes, or remove the line")
        row[key].encode()  # raises at half a surrogate pair, which JSON allows and tokenizers do not
        for token in control_tokens:
            if token in row[key]:
                raise ValueError(f"{key!r} has {token}, which the model would not read as text; remove it")
    return [row[key] for key in keys]


def tokenize(tokenizer: Any, prompt: str, answer: str) -> Example:
    """The two are tokenized apart, so that a prompt has the very tokens that it will have in use."""
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt_tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    else:
        prompt_tokens = tokenizer.encode(prompt + "\n")
    return prompt_tokens, [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]


def fail(message: str) -> NoReturn:
    raise SystemExit(f"error: {message}")
