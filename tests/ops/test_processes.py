"""Threads, forks and exits. Each runs in its own interpreter, since a failure hangs or crashes."""

import pytest

from support import python

CONVOLUTION = """
from support import reference
x, w = rand(2, 32, 40, 40), rand(32, 32, 3, 3)
expected = reference.conv2d(x.astype(float), w.astype(float))
def check(y):
    np.testing.assert_allclose(y, expected, atol=1e-3)
"""


def test_eight_threads_on_a_cache_of_two():
    python(
        CONVOLUTION
        + """
from concurrent.futures import ThreadPoolExecutor
pc.set_default(pc.PrimitiveCache(size=2))
layer = pc.Conv2d(w)
def work(index):
    scale, width = index % 5 + 1, 40 - index % 3
    for _ in range(2):  # So there are hits even if the threads happen to run one after another.
        y = layer(x[..., :width] * scale) if index % 2 else pc.conv2d(x[..., :width] * scale, w)
        np.testing.assert_allclose(y / scale, expected[..., : width - 2], atol=1e-3)
with ThreadPoolExecutor(8) as pool:
    list(pool.map(work, range(200)))
assert pc.stats().hits and pc.stats().evictions
"""
    )


@pytest.mark.parametrize(
    "variables",
    [
        {"OMP_THREAD_LIMIT": "1"},
        {"OMP_THREAD_LIMIT": "3"},
        {"OMP_DYNAMIC": "true"},
        {"OMP_MAX_ACTIVE_LEVELS": "0"},
    ],
    ids=str,
)
def test_a_smaller_team_than_asked_for_leaves_nothing_unwritten(variables):
    python(
        CONVOLUTION
        + """
from concurrent.futures import ThreadPoolExecutor
import threadpoolctl
def run():
    check(pc.conv2d(x, w, out=np.full(expected.shape, np.nan, "f4")))
run()
ThreadPoolExecutor(1).submit(run).result()
with threadpoolctl.threadpool_limits(16):
    run()
""",
        OMP_NUM_THREADS="8",
        **variables,
    )


def test_the_thread_count_follows_the_variable_and_threadpoolctl():
    python(
        CONVOLUTION
        + """
import threadpoolctl
layer = pc.Conv2d(w)
pc.set_default(cache := pc.PrimitiveCache())
check(layer(x))
for count in (1, 4, 1):
    with threadpoolctl.threadpool_limits(count):
        check(layer(x))
assert [key[2] for key in cache._slots] == [3, 1, 4]
""",
        OMP_NUM_THREADS="3",
    )


def test_fork_after_a_convolution():
    python(
        """
        import signal
        x, w = rand(1, 1, 24000), rand(1, 1, 2)
        before = pc.conv1d(x, w)
        if not os.fork():
            signal.alarm(30)
            os._exit(not (pc.conv1d(x, w) == before).all() or pc.conv1d(x[..., 1:], w).size != 23998)
        assert os.wait()[1] == 0
        assert (pc.conv1d(x, w) == before).all()
    """,
        OMP_NUM_THREADS="4",
    )


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_layers_work_in_process_pools(method):
    python(
        CONVOLUTION
        + f"""
import multiprocessing
layer = pc.Conv2d(w)
check(layer(x))
with multiprocessing.get_context({method!r}).Pool(1) as pool:
    check(pool.apply(layer, (x,)))
"""
    )


def test_exit_while_a_daemon_thread_runs_a_kernel():
    code = (
        CONVOLUTION
        + """
running = threading.Event()
def forever():
    while True:
        pc.conv2d(x, w)
        running.set()
threading.Thread(target=forever, daemon=True).start()
running.wait()
"""
    )
    for size in ("0", "8", "0", "8"):
        assert python(code, PRIMITIVE_CACHE_SIZE=size).stderr == ""


def test_a_signal_handler_may_run_an_operator():
    python(
        CONVOLUTION
        + """
import signal
other = rand(3, 32, 9, 9)
pc.conv2d(other, w), pc.conv2d(x, w)
signal.signal(signal.SIGALRM, lambda *_: pc.conv2d(other, w))
signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
for _ in range(100):
    check(pc.conv2d(x, w))
signal.setitimer(signal.ITIMER_REAL, 0)
""",
        OMP_NUM_THREADS="1",
    )


def test_soak():
    python(
        "from support.soak import soak; calls, forks, _, _ = soak(6); assert calls > 100 and forks"
    )
