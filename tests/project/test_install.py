"""Installs the template, with the tests' own model and data, and uses it from another folder."""

import shutil
import subprocess
import sys

import pytest

from harness import BASE, ROOT, TESTS, TORCHRUN, Job, read_lines

PIP = [sys.executable, "-m", "pip", "-q"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_works_outside_the_checkout(fork, tmp_path, source):
    (fork.folder / "tests/project").mkdir(parents=True)
    for name in ("pyproject.toml", "README.md", "requirements.txt", "tests/project/requirements.txt"):
        shutil.copy(ROOT / name, fork.folder / name)

    def run(*command):
        subprocess.run(command, cwd=fork.folder, check=True)

    if source == "wheel":
        run(*PIP, "wheel", *OFFLINE, ".")
        (package,) = fork.folder.glob("*.whl")
        launcher = [sys.executable]
    else:
        run("git", "init", "-q")
        run("git", "add", ".")
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Test")
        package = f"git+file://{fork.folder}"
        launcher = [*TORCHRUN, "--standalone", "--nproc-per-node=2"]
    site = tmp_path / "site"
    run(*PIP, "install", *OFFLINE, "--target", site, package)
    shutil.rmtree(fork.folder)
    for path in [*ROOT.glob("plumbing/**/*.py"), *ROOT.glob("log_relay/**/*.py")]:
        assert (site / path.relative_to(ROOT)).exists()
    assert "Requires-Dist: torch" in next(site.glob("*.dist-info/METADATA")).read_text()

    def output_of(*command):
        return Job(command, tmp_path, {"PYTHONPATH": str(site)}).finish()

    assert str(site) in output_of(sys.executable, "-c", "import log_utils; print(log_utils)")
    output_of(*launcher, "-m", "train", *BASE.split(), "--trackers", "tensorboard")
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["step"] == 30
    assert list(tmp_path.glob("run/relay/*.sent"))

    own_model = (TESTS / "task/model.py").read_text().replace('"accuracy":', '"own_accuracy":')
    (tmp_path / "model.py").write_text(own_model)
    output_of(*launcher, "-m", "train", *BASE.split(), "--out-dir", "own")
    assert "val/own_accuracy" in read_lines(tmp_path / "own/metrics.jsonl")[-1]
    assert (tmp_path / "own/jobs/1/model.py").read_text() == own_model
