"""The docs' snippets, run as they stand."""

import re
import shutil

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import ROOT, snippets


def test_the_logging_page(fork, unbroken):
    (tracker,) = snippets("logging.md", "python")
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


def test_the_readme_shows_lines_of_the_real_loop():
    source = {line.split("  # ")[0].strip() for line in (ROOT / "train.py").read_text().splitlines()}
    (shown,) = snippets("../README.md", "python")
    assert {line.strip() for line in shown.splitlines()} - source <= {"..."}


def test_each_link_leads_to_a_page_and_a_heading():
    for page in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page


def test_the_snippet_that_loads_a_checkpoint_gets_an_enum_back(zoo):
    source = """
import enum

class Shape(enum.Enum):
    RELU = "relu"
    TANH = "tanh"

@dataclass
class ModelConfig(ModelConfig):
    shape: Shape = Shape.RELU

def build_model(config, info):
    model = Regressor(config)
    model.backbone[1] = nn.Tanh() if config.shape is Shape.TANH else nn.ReLU()
    return model
"""
    zoo.append("model.py", source)
    zoo.train("--shape tanh --out-dir runs/first")
    (load,) = snippets("resuming.md", "python")
    assert zoo.python(load + "print(model.backbone[1])") == "Tanh()\n"
