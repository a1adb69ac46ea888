import json

import pytest

from harness import ROOT
from plumbing.job.processes import pick_device
from plumbing.settings.configs import make_config
from plumbing.settings.sizes import fit_micro_batch_size


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch 4", "unrecognized arguments: --batch"),
        ("--steps many", "--steps cannot be 'many'"),
        ("--device cuda:99", "cpu"),
        ("--train-size 0", "the training set is empty"),
        ("--flaw no_length", "give it __len__"),
        ("--flaw info", "cannot hold pathlib"),
        ("--trackers wanbd", "unknown tracker 'wanbd'"),
        ("--init-from nowhere", "no checkpoint that loads in nowhere"),
        ("--eval-only", "--eval-only needs a checkpoint"),
        ("--out-dir model.py/run", "Not a directory"),
        (f"--out-dir {'x' * 300}", "File name too long"),
        ("--out-dir ~no_such_user/run", "unknown user"),
        ("--init-from model.py", "or a state dict from torch.save"),
        ("--batch-size 1000000000000 --micro-batch-size 1", "less than or equal to 100000000"),
        ("--batch-size 10000000 --micro-batch-size 1", "at most 1,000,000 micro-batches"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(fork, flags, message):
    assert message in fork.refusal(flags, base="")
    assert not (fork.folder / "runs").exists()


IMPOSSIBLE = """steps=0 lr=nan lr=-1 lr=inf batch_size=2.5 keep=0 micro_batch_size=0 ema_decay=1 decay_fraction=1.5
amp=fp8 compile=maybe workers=-1 log_every=-5 timeout=0 device=tpu"""


@pytest.mark.parametrize("flag", IMPOSSIBLE.split())
def test_impossible_values_are_refused_by_name(train, flag):
    name, text = flag.split("=")
    with pytest.raises(SystemExit, match=f"--{name.replace('_', '-')} cannot be"):
        pick_device(make_config(train.TrainConfig, {name: text}, {}).device)


def test_too_few_micro_batches_names_a_size_that_works(fork, train, monkeypatch):
    assert "use --micro-batch-size 12" in fork.refusal("--micro-batch-size 24", 2)
    for processes in range(1, 12):
        monkeypatch.setattr("plumbing.settings.sizes.WORLD_SIZE", processes)
        for batch in range(processes, 70):
            size = fit_micro_batch_size(train.TrainConfig(batch_size=batch), False)
            assert len(range(0, batch, size)) >= processes and size >= batch // processes


def test_a_forks_fields_become_flags_and_survive_a_resume(fork):
    fields = """
    root: Path = Path("a")  # where 100% of it is
    sizes: tuple[int, ...] = (1,)
    names: list[str] = field(default_factory=list)
    limit: int | None = 5
    width: int = 16
    timeout: float = 1800
    flaw:"""
    fork.edit("data.py", "\n    flaw:", fields)
    fork.edit("data.py", "import dataclass", "import dataclass, field")
    fork.edit("data.py", "def build_datasets(config):\n", "def build_datasets(config):\n    print(config)\n")
    first = fork.train(
        "--steps=1 --batch_size=6 --compile=False --root é/b --sizes [2,3] --names x,y --limit None --width 4", base=""
    )
    command = next(line for line in first.splitlines() if line.startswith("the run is in"))
    run = command.split()[-1]
    config = json.loads((fork.folder / run / "config.json").read_text())
    assert (config["train"]["batch_size"], config["train"]["timeout"], config["model"]["width"]) == (6, 1800, 4)
    for output in (first, fork.train(f"--out-dir {run} --steps 2", base="")):
        assert "root=PosixPath('é/b'), sizes=(2, 3), names=['x', 'y'], limit=None, width=4, timeout=1800" in output
    help_text = " ".join(fork.train("--help").split())
    assert "--root X where 100% of it is (default: PosixPath('a'))" in help_text
    assert "--keep X how many recent checkpoints stay (default: 3)" in help_text


def test_torchrun_lets_every_flag_through(fork):
    fork.python(f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
import train
from plumbing.settings.flags import defaults_of, flag_name
from torch.distributed.run import parse_args
for cls in train.SECTIONS.values():
    for name in defaults_of(cls):
        for flag in (flag_name(name), "--" + name):
            assert parse_args(["train.py", flag, "1"]).training_script_args == [flag, "1"]
""")
