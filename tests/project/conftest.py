import signal
import sys

import pytest
from filelock import FileLock
from hypothesis import settings

from harness import ROOT, TESTS, ZOO, Fork, import_file
from wandb_server import WandbServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_configure():
    for number in signal.SIGHUP, signal.SIGINT:
        if signal.getsignal(number) == signal.SIG_IGN:  # under nohup or &; jobs would inherit that, but not a handler
            signal.signal(number, lambda *_: None)


@pytest.fixture
def fork(tmp_path):
    yield (fork := Fork(tmp_path / "fork"))
    for job in fork.jobs:
        job.kill()


@pytest.fixture
def zoo(tmp_path):
    """A fork with no noise, whose flags choose among awkward models and datasets."""
    yield (fork := Fork(tmp_path / "zoo", TESTS / "zoo", ZOO))
    for job in fork.jobs:
        job.kill()


@pytest.fixture(scope="session")
def train():
    """train.py as a module, on the tests' own model and data, for its functions that need no run."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("model", "data"):
            patch.setitem(sys.modules, name, import_file(TESTS / f"task/{name}.py"))
        return import_file(ROOT / "train.py")


@pytest.fixture
def wandb_server():
    with WandbServer() as server:
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, worker_id):
    """Finished runs to compare with. Each is made once, for all of pytest's workers."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared if worker_id == "master" else shared.parent

    def run(flags="", processes=0):
        name = f"unbroken{processes}{flags.replace(' ', '')}"
        with FileLock(shared / f"{name}.lock"):
            fork = Fork(shared / name)
            if not (fork.folder / "done").exists():
                fork.train(flags, processes)
                (fork.folder / "done").touch()
        return fork

    return run
