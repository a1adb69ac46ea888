"""The docs' snippets, run as they stand."""

import json
import math
import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import read_lines, snippets


def test_the_logging_page(fork, unbroken):
    loop, tracker = snippets("logging.md", "python")
    assert fork.python(loop).startswith("{'step': 2, 'loss': 0.666")
    assert read_lines(fork.folder / "metrics.jsonl")[1] == {"step": 4, "loss": pytest.approx(2 / 7), "longest": 40}

    shutil.copytree(unbroken().run_dir, fork.run_dir)
    (fork.folder / "mine.py").write_text(tracker)
    fork.relay("mine:table,mine:losses").finish()
    assert (fork.run_dir / "loss.csv").read_text().split() == [f"{r['step']},{r['train/loss']}" for r in fork.records()]
    events = EventAccumulator(str(fork.run_dir / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) == {"train/loss", "val/loss", "val/perplexity"}
    assert fork.records() == unbroken().records()


def test_the_whole_fork_learns_and_its_weights_load_elsewhere(fork):
    for name, source in zip(["data.py", "model.py"], snippets("forking.md", "python"), strict=True):
        (fork.folder / name).write_text(source)
    fork.train(base="--out-dir runs/first --steps 800")
    (load,) = snippets("resuming.md", "python")
    assert float(fork.python(load + "print(model((torch.ones(1), torch.ones(1).sin()))['mae'].item())")) < 0.1


def test_the_common_edits(fork):
    for diff in snippets("forking.md", "diff"):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
        fork.edit("train.py", old, new)
    fork.edit("model.py", "self.config = config", 'self.config = config; self.register_buffer("step", torch.tensor(0))')
    fork.train("--save-every 0")
    last, saved = fork.records()[-1], fork.checkpoint()
    assert last["val/perplexity"] == pytest.approx(math.exp(last["val/loss"]))
    assert next(r["lr"] for r in fork.records() if r["step"] == 16) == pytest.approx(0.05)
    assert fork.saved_steps() == [2, 30]
    assert fork.checkpoint("best")["score"] == -max(r.get("val/accuracy", 0) for r in fork.records())
    assert json.loads((fork.run_dir / last["sample"]).read_text())["bias"] == saved["model"]["layers.0.bias"].tolist()
    assert saved["model"]["step"] == 30
