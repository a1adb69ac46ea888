"""The signals that stop a job, and a way to put them off."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


@contextmanager
def signals_held() -> Iterator[None]:
    """Signals wait until the block ends, and a process that starts inside it has them blocked.

    The mask alone would not do: another thread can take a signal, and its handler then runs in the main one.
    """
    held: list[int] = []
    handlers = {}
    for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
        if callable(signal.getsignal(number)):
            handlers[number] = signal.signal(number, lambda number, _: held.append(number))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [*STOP_SIGNALS, signal.SIGUSR2])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in held:
            signal.raise_signal(each)
