"""Starts Python commands as forks of a server that has imported torch already, and nothing of the project.

A fork is a real process, with its own session, folder, environment, output and random state, and it exits as Python
does. It differs from the literal command in having torch loaded from its first line, and in sharing its hash seed.
"""

import atexit
import functools
import gc
import importlib
import os
import re
import runpy
import signal
import subprocess
import sys
import threading
import time
import types
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

import psutil

TORCHRUN = "torch.distributed.run"
PRELOADED = ["torch", "torch._dynamo", "torch.distributed.checkpoint", TORCHRUN, "numpy.random", "PIL.Image", "einops"]
READ_AT_IMPORT = ("PYTHON", "TORCH", "OMP_", "MKL_", "CUDA", "LD_", "LC_", "LANG", "TQDM_", "TMPDIR")


def can_fork(command, extra_env):
    is_python = command[0] == sys.executable and (command[1] in ("-c", "-m") or command[1].endswith(".py"))
    return sys.platform == "linux" and is_python and not any(name.startswith(READ_AT_IMPORT) for name in extra_env)


class Process:
    """As much of Popen as the tests and torchrun use."""

    def __init__(self, args, pid, reap):
        self.args, self.pid, self.reap, self.returncode = args, pid, reap, None

    def poll(self):
        if self.returncode is None:
            self.returncode = self.reap(self.pid)
        return self.returncode

    def wait(self, timeout=None):
        started = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - started > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.02)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class Server:
    """The tests' end. The server ends with the process that made it, however that ends, and takes its jobs along."""

    def __init__(self, env):
        self.line, theirs = Pipe()
        self.lock = threading.Lock()
        command = [sys.executable, "-P", __file__, str(theirs.fileno())]
        quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        self.process = subprocess.Popen(command, env=env, pass_fds=[theirs.fileno()], start_new_session=True, **quiet)
        theirs.close()
        atexit.register(self.close)

    def ask(self, *request):
        with self.lock:
            self.line.send(request)
            return self.line.recv()

    def start(self, command, folder, env, log):
        return Process(command, self.ask("start", command, folder, env, log), functools.partial(self.ask, "reap"))

    def close(self):
        self.line.close()
        self.process.wait()


def reap(pid):
    ended, status = os.waitpid(pid, os.WNOHANG)
    return os.waitstatus_to_exitcode(status) if ended else None


def serve(line):
    """Returns only in a fork, with the command and the environment that it is to have."""
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    with suppress(EOFError, ConnectionError):
        while True:
            verb, *details = line.recv()
            answer = reap(*details) if verb == "reap" else os.fork()
            if verb == "start" and answer == 0:
                line.close()
                command, folder, env, log = details
                os.chdir(folder)
                output = os.open(log, os.O_WRONLY | os.O_APPEND)
                os.dup2(output, 1)
                os.dup2(output, 2)
                os.close(output)
                os.setsid()
                return command, env
            line.send(answer)
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    os._exit(0)


def fork_ranks(command, env):
    """Forks torchrun's children before it has threads or sockets. Each waits here to be told its command."""
    from torch.distributed.elastic.multiprocessing.subprocess_handler import SubprocessHandler

    count = re.search(r"--nproc.per.node[= ](\d+)", " ".join(command))
    waiting, popen = [], SubprocessHandler._popen
    for _ in range(int(count[1]) if count else 0):
        ours, theirs = Pipe()
        waiting.append((ours, pid := os.fork()))
        if pid == 0:
            for line, _ in waiting:
                line.close()
            os.setsid()
            try:
                with theirs:
                    return theirs.recv()
            except EOFError:  # torchrun ended without needing it
                os._exit(0)
        theirs.close()

    def start_rank(handler, args, env):
        if not waiting or args[:2] != (sys.executable, "-u") or handler._stdout or handler._stderr:
            return popen(handler, args, env)  # as after a restart
        line, pid = waiting.pop(0)
        with line:
            line.send((list(args), env))
        return Process(args, pid, reap)

    SubprocessHandler._popen = start_rank
    return command, env


def become(command, env):
    """Does what the interpreter does with its command line."""
    os.environ.clear()
    os.environ.update(env)
    importlib.reload(sys.modules["sitecustomize"])
    sys.modules["numpy.random"].seed()
    sys.modules["torch"].default_generator.seed()
    sys.orig_argv, words = command, command[1:]
    if words[0] == "-u":
        sys.stdout.reconfigure(line_buffering=True)
        words = words[1:]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    if words[0] == "-m":
        sys.argv = words[1:]
        sys.path.insert(0, os.getcwd())
        sys.modules.pop(words[1], None)
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        sys.path.insert(0, "")
        exec(words[1], vars(main))
    else:
        sys.argv, main.__file__ = words, os.path.abspath(words[0])
        sys.path.insert(0, os.path.dirname(os.path.realpath(words[0])))
        with open(main.__file__, "rb") as file:
            source = file.read()
        exec(compile(source, main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    command, env = serve(Connection(int(sys.argv[1])))
    if command[1:3] == ["-m", TORCHRUN]:
        command, env = fork_ranks(command, env)
    become(command, env)
