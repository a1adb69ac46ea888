"""The three things that docs/copying.md promises, each in an empty folder and from that page's text."""

import ast
import shutil
import sys

import pytest
import torch

from harness import ROOT, Job, read_lines, snippets

LOGGING, AVERAGING, RESUMING = snippets("copying.md", "python")
SOURCE = (ROOT / "train.py").read_text()
EMA = next(
    ast.get_source_segment(SOURCE, node) for node in ast.parse(SOURCE).body if getattr(node, "name", "") == "EMA"
)
PLAIN_SCRIPT = """
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
steps, history = 6, []

def note_weights():
    history.append({name: value.clone() for name, value in model.state_dict().items()})

def train_step():
    x = torch.randn(8, 4)
    optimizer.zero_grad()
    (model(x) - x.sin()).square().mean().backward()
    optimizer.step()
    note_weights()

note_weights()
"""
BY_HAND = """
mean = history[0]
for step, weights in enumerate(history[1:], start=1):
    for name, now in weights.items():
        mean[name] = mean[name].lerp(now, 9 / (step + 9)) if now.is_floating_point() else now
torch.testing.assert_close(dict(model.state_dict()), mean)
"""


def run(folder, source, *options, code=0):
    (folder / "mine.py").write_text(source)
    return Job([sys.executable, *options, "mine.py"], folder, {}).finish(code)


def test_log_utils_works_alone(tmp_path):
    shutil.copy(ROOT / "log_utils.py", tmp_path)
    assert run(tmp_path, LOGGING, "-S").startswith("{'step': 2, 'loss': 0.666")  # with no package at all
    assert read_lines(tmp_path / "metrics.jsonl")[1] == {"step": 4, "loss": pytest.approx(2 / 7), "longest": 40}


def test_the_ema_works_in_a_file_that_imports_only_torch(tmp_path):
    reloading = (
        "ema.load_state_dict(history[0]); torch.testing.assert_close(ema.state_dict()['0.bias'], history[0]['0.bias'])"
    )
    run(tmp_path, "\n".join(["import torch", EMA, PLAIN_SCRIPT, AVERAGING, BY_HAND, reloading]))


@pytest.mark.parametrize("has_ema", [False, True])
def test_a_loop_of_ones_own_resumes_exactly_after_kills_and_a_torn_checkpoint(tmp_path, has_ema):
    assert len(RESUMING.splitlines()) <= 25
    loop = RESUMING
    if has_ema:
        loop = loop.replace("last_step, save", f"{EMA}\nema = EMA(model, 0.999)\nlast_step, save")
        loop = loop.replace('{"model"', '{"ema": ema, "model"').replace(
            "    log_fn({", "    ema.update(step)\n    log_fn({"
        )
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    for folder in (whole, broken):
        shutil.copytree(ROOT / "plumbing", folder / "plumbing")
        shutil.copy(ROOT / "log_utils.py", folder)
    run(whole, loop)
    for step in (20, 170):
        run(broken, f"import os\n{loop}    step == {step} and os.kill(os.getpid(), 9)\n", code=-9)
    (broken / "run/checkpoints/step_00000150.pt").write_bytes(b"torn")
    run(broken, loop)

    log = read_lines(broken / "run/metrics.jsonl")
    assert [record["step"] for record in log] == list(range(1, 201)) and log == read_lines(whole / "run/metrics.jsonl")
    assert len(read_lines(broken / "run/metrics.abandoned.jsonl")) == 20 + 70
    one, other = (torch.load(folder / "run/checkpoints/step_00000200.pt") for folder in (whole, broken))
    for part in ["model", "ema"][: 1 + has_ema]:
        torch.testing.assert_close(one[part], other[part], rtol=0, atol=0)
