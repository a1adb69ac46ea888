"""Installs the template, with the tests' own model and data, and uses them from another folder."""

import shutil
import subprocess
import sys

import pytest

from harness import BASE, ROOT, TORCHRUN, Job, read_lines


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_install_works_outside_the_checkout(fork, tmp_path, source):
    (fork.folder / "tests").mkdir()
    for name in ("pyproject.toml", "README.md", "requirements.txt", "tests/requirements.txt"):
        shutil.copy(ROOT / name, fork.folder / name)

    def run(*command):
        subprocess.run(command, cwd=fork.folder, check=True)

    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        run(*pip, "wheel", *offline, ".")
        (package,), launcher = fork.folder.glob("*.whl"), [sys.executable]
    else:
        run("git", "init", "-q")
        run("git", "add", ".")
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Test")
        package, launcher = f"git+file://{fork.folder}", [*TORCHRUN, "--standalone"]
    run(*pip, "install", *offline, "--target", tmp_path / "site", package)
    shutil.rmtree(fork.folder)
    sources = [*ROOT.glob("plumbing/**/*.py"), *ROOT.glob("log_relay/**/*.py")]
    shipped = {path.relative_to(ROOT) for path in sources}
    assert all((tmp_path / "site" / path).exists() for path in [*shipped, "train_minimal.py"])
    assert "Requires-Dist: torch" in next(tmp_path.glob("site/*.dist-info/METADATA")).read_text()

    env = {"PYTHONPATH": str(tmp_path / "site")}
    output = Job([*launcher, "-m", "train", *BASE.split(), "--trackers", "tensorboard"], tmp_path, env).finish()
    assert " -m train --out-dir run" in output
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"] == 30 and list(tmp_path.glob("run/relay/*.sent"))
    assert (
        str(tmp_path / "site")
        in Job([sys.executable, "-c", "import log_utils; print(log_utils)"], tmp_path, env).finish()
    )
