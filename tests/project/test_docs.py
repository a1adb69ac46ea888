"""The docs' snippets, run as they stand."""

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
