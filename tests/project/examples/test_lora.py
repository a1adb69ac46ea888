"""examples/lora, on a tiny model and tokenizer that are made here."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import save_model

from harness import BARE, ROOT, assert_same_run, import_file, snippets

peft = pytest.importorskip("peft")
tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

LORA = ROOT / "examples/lora"
WORDS = ["<unknown>", "<end>", "<user>", "<assistant>", "red", "green", "blue", "café", "да"]
END, USER, ASSISTANT = 1, 2, 3
PAIRS = [
    ("red", "green blue blue café да red"),
    ("green green green да", "red"),
    ("blue café", "да да"),
    ("да", "green"),
    ("café red blue", "blue green red green"),
    ("red red", "café"),
    ("blue", "red да green"),
]
STEPS = 4
FLAGS = "--data pairs.jsonl --val-fraction 0 --batch-size 7 --micro-batch-size 2 --lr 0.01 --warmup-steps 0"
FLAGS += f" --decay-fraction 0 --epochs {STEPS} --log-every 1 --amp off --sample-tokens 3"


def numbered(prompt, answer):
    def numbers(text):
        return [WORDS.index(word) for word in text.split()]

    return [USER, *numbers(prompt), ASSISTANT], [*numbers(answer), END]


def jsonl(pairs):
    return "".join(json.dumps({"prompt": p, "answer": a}, ensure_ascii=False) + "\n" for p, a in pairs)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: n for n, w in enumerate(WORDS)}, WORDS[0]))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.chat_template = "<user> {{ messages[0].content }}{% if add_generation_prompt %} <assistant>{% endif %}"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=12,
        initializer_range=0.2,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def train(fork, base, flags, processes=1):
    (fork.folder / "pairs.jsonl").write_text(jsonl(PAIRS), encoding="utf-8")
    command = [ROOT / "examples/run.py", "--processes", processes, "lora", "--base", base]
    return fork.spawn(sys.executable, *command, *f"{BARE} {FLAGS} {flags}".split(), HF_HUB_OFFLINE="1").finish()


def whole_batch():
    rows = [numbered(*pair) for pair in PAIRS]
    padding = [10 - len(prompt + answer) for prompt, answer in rows]
    return {
        "input_ids": torch.tensor([p + a + [END] * n for (p, a), n in zip(rows, padding, strict=True)]),
        "labels": torch.tensor([[-100] * len(p) + a + [-100] * n for (p, a), n in zip(rows, padding, strict=True)]),
    }


@pytest.fixture(scope="module")
def by_trainer(base, tmp_path_factory):
    """The file of the first weights, the model that transformers' Trainer makes of them, and its losses."""
    folder = tmp_path_factory.mktemp("trainer")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=8, lora_alpha=16)
    torch.manual_seed(1)
    net = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), lora)
    save_model(torch.nn.ModuleDict({"net": net}), folder / "first.safetensors")
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=len(PAIRS),
        learning_rate=0.01,
        lr_scheduler_type="constant",
        weight_decay=0.01,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
    )
    batch = whole_batch()
    rows = [{key: value[n] for key, value in batch.items()} for n in range(len(PAIRS))]
    trainer = transformers.Trainer(net, arguments, train_dataset=rows)
    trainer.train()
    return folder / "first.safetensors", net.eval(), [entry["loss"] for entry in trainer.state.log_history[:STEPS]]


@pytest.mark.parametrize("processes", [1, 2])
def test_the_adapter_is_the_one_that_the_trainer_makes(fork, base, by_trainer, processes):
    first_weights, expected, losses = by_trainer
    train(fork, base, f"--init-from {first_weights} --lora-dropout 0", processes)
    assert [record["train/loss"] for record in fork.records()] == pytest.approx(losses, abs=1e-4)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(fork.run_dir / f"samples/step_{STEPS:08d}")
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=1e-4)

    sample = (fork.run_dir / fork.records()[-1]["sample"]).read_text(encoding="utf-8")
    for pair in PAIRS:
        prompt = torch.tensor([numbered(*pair)[0]])
        (chat,) = expected.generate(input_ids=prompt, max_new_tokens=3, eos_token_id=END, pad_token_id=END)
        assert " ".join(WORDS[token] for token in chat if token != END) in sample.splitlines()


def test_small_checkpoints_resume_exactly_and_export(fork, base):
    lora = import_file(LORA / "model.py")
    first = lora.build_model(lora.ModelConfig(str(base)), {})
    first.net.get_input_embeddings().weight.data *= 2  # frozen, and so in no checkpoint
    save_model(first, fork.folder / "first.safetensors")
    flags = "--val-fraction 0.3 --batch-size 5 --save-every 2 --ema-decay 0.9 --init-from first.safetensors"
    runner = import_file(LORA.parent / "run.py")
    (fresh := fork.folder / "fresh").mkdir()
    runner.make_fork("lora", fresh)
    runner.update(fork.folder / "runs/forks/lora", fresh)
    fork.edit("runs/forks/lora/plumbing/models/frozen.py", "= 2**20", "= 0")  # so that the tiny base counts as large
    train(fork, base, flags)
    whole = fork.go_back_to(2)
    train(fork, base, flags)
    assert_same_run(fork, whole, STEPS)
    for name in (STEPS, "best"):
        assert all("lora_" in key for part in ("model", "ema") for key in fork.checkpoint(name)[part])

    shutil.copytree(fork.run_dir, fork.folder / "runs/lora")
    (export,) = snippets("fine_tuning.md", "python")
    (fork.folder / "model.py").unlink()
    fork.python(export, PYTHONPATH="runs/forks/lora", HF_HUB_OFFLINE="1")
    exported = transformers.AutoModelForCausalLM.from_pretrained(fork.folder / "exported")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(fork.run_dir / f"samples/step_{STEPS:08d}")
    adapted.get_input_embeddings().weight.data *= 2
    batch = whole_batch()
    torch.testing.assert_close(exported(**batch).logits, adapted(**batch).logits, rtol=0, atol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(fork.folder / "exported").encode("red да") == [4, 8]


@pytest.fixture
def read(base, tmp_path):
    data = import_file(LORA / "data.py")

    def read(text, encoding="utf-8", newline="\n", **options):
        (tmp_path / "pairs").write_text(text, encoding=encoding, newline=newline)
        settings = {"data": str(tmp_path / "pairs"), "base": str(base), "val_fraction": 0} | options
        return data.build_datasets(data.DataConfig(**settings))

    return read


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_each_pair_is_read_once(read, encoding, newline):
    pairs = [*PAIRS, ("red\u2028blue", "да")]  # no line ends there
    train, val, _ = read("\n" + jsonl(pairs) + " \n", encoding, newline, val_fraction=0.25)
    assert len(val) == 2 and sorted(train + val) == sorted(numbered(*pair) for pair in pairs)


def test_other_keys_and_a_model_with_no_chat_template(read, base, tmp_path):
    shutil.copytree(base, tmp_path / "plain", ignore=shutil.ignore_patterns("chat_template*"))
    train, _, _ = read('{"q": "red", "a": "blue"}', base=str(tmp_path / "plain"), prompt_key="q", answer_key="a")
    assert train == [([4], [6, END])]


def test_long_examples_are_left_out_with_a_word(read, capsys):
    assert len(read(jsonl(PAIRS), context=8)[0]) == 5
    assert "leaving out 2 of 7" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="raise --context"):
        read(jsonl(PAIRS), context=4)


def test_an_example_that_is_too_long_for_the_model_is_refused(read):
    with pytest.raises(SystemExit, match=r"has 13 tokens.*--context 12"):
        read(jsonl([("red " * 9, "blue")]))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "red", "ans', "one JSON object on each line"),
        ('{"prompt": "red", "completion": "red"}', "--answer-key"),
        ('["prompt", "answer"]', "no object"),
        ('{"prompt": "red", "answer": null}', "'answer' is null"),
        ('{"prompt": " ", "answer": "red"}', "'prompt' is"),
        ('{"prompt": "red <end>", "answer": "red"}', "has <end>"),
        (r'{"prompt": "red", "answer": "\ud83d"}', "surrogates"),
    ],
)
def test_a_bad_line_is_named(read, line, message):
    with pytest.raises(SystemExit, match=f"line 3: .*{message}"):
        read(jsonl(PAIRS[:1]) + "\n" + line)


def test_another_encoding_is_refused(read):
    with pytest.raises(SystemExit, match="saved as UTF-8"):
        read(jsonl(PAIRS), "utf-16")
