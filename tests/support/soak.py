"""Threads run random operators on a tiny cache, amid clears, resizes and forks.

PYTHONPATH=tests python -m support.soak SECONDS
"""

import os
import random
import signal
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

import primitive_cache as pc
from support import reference
from support.cases import CASES, Draw
from support.devices import Backend, each_array


def soak(seconds, threads=16, size=4):
    """Return the calls made, the forks, and RSS a third of the way and at the end."""
    cpu, calls = Backend(np, "float32"), []
    for seed, (make, name, torch_only) in enumerate(list(CASES.values()) * 3):
        if not torch_only:
            args, options = make(Draw(seed), name)
            expected = getattr(reference, name)(*args, **options)
            calls.append((getattr(pc, name), each_array(cpu.put, args), options, expected))
    pc.set_default(cache := pc.PrimitiveCache(size=size))
    start = time.monotonic()

    def call(rng):
        function, args, options, expected = rng.choice(rng.choice([calls, calls[:3]]))
        cpu.check(function(*args, **options), expected)

    def work(seed):
        rng, count = random.Random(seed), 0
        while time.monotonic() < start + seconds:
            call(rng)
            count += 1
        return count

    rng, forks, early = random.Random(0), 0, None
    with ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(work, seed) for seed in range(threads)]
        while time.monotonic() < start + seconds:
            rng.choice([cache.clear, lambda: cache.resize(rng.choice([0, 1, size, size]))])()
            call(rng)
            if not (child := os.fork()):
                status = 1
                try:
                    signal.alarm(30)
                    for _ in range(5):
                        call(rng)
                    status = 0
                finally:
                    os._exit(status)
            assert os.waitpid(child, 0)[1] == 0
            forks += 1
            if early is None and time.monotonic() > start + seconds / 3:
                early = psutil.Process().memory_info().rss
            late = psutil.Process().memory_info().rss
    return sum(future.result() for future in futures), forks, early, late


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about forking with threads.
    count, forks, early, late = soak(float(sys.argv[1]))
    print(f"{count:,} calls, {forks:,} forks, RSS {early >> 20} MiB, then {late >> 20} MiB")
