"""On the path of the tests' processes, whose short lives go largely on collecting garbage among torch's imports."""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
