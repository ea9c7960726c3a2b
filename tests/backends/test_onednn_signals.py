"""Signals that arrive while oneDNN's GEMM has moved the stack to the heap."""

import sys

import pytest

from primitive_cache.backends.onednn.binding import library
from support import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals")

ATTENTION = """
import ctypes, signal, threading
query, key, value = (rand(1, 4, 120, 32) for _ in range(3))
scores = np.exp(query.astype(float) @ key.swapaxes(2, 3) / 32**0.5)
expected = scores / scores.sum(-1, keepdims=True) @ value
handled = []
signal.signal(signal.SIGALRM, lambda *_: handled.append(1))
def attend(times):
    for _ in range(times):
        found = pc.scaled_dot_product_attention(query, key, value)
    np.testing.assert_allclose(found, expected, atol=1e-4)
attend(1)
"""
TO_EACH_THREAD = """
libc, ready, done = ctypes.CDLL(None), threading.Event(), []
def work():
    attend(1)
    ready.set()
    attend(3000)
    done.append(1)
(thread := threading.Thread(target=work)).start()
ready.wait()
others = {int(task) for task in os.listdir("/proc/self/task")} - {os.getpid()}
while thread.is_alive():
    for task in others:
        libc.tgkill(os.getpid(), task, signal.SIGALRM)
    thread.join(1e-4)
assert done and handled
"""
BY_A_TIMER = """
signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
attend(3000)
signal.setitimer(signal.ITIMER_REAL, 0)
assert handled
"""
# Python drops its handlers as it exits. A signal that is still pending would then end the process.
DROP_THE_PENDING = "signal.signal(signal.SIGALRM, signal.SIG_IGN)\n"
AFTER_A_FORK = "if not os.fork():\n    os._exit(0)\nos.wait()\n"


@pytest.mark.parametrize(
    "program",
    [BY_A_TIMER, AFTER_A_FORK + BY_A_TIMER, TO_EACH_THREAD],
    ids=["by a timer", "after a fork", "to each thread"],
)
def test_signals_leave_the_heap_whole(program):
    python(ATTENTION + program + DROP_THE_PENDING)


def test_a_thread_keeps_its_own_mask():
    python("""
import signal
signal.pthread_sigmask(signal.SIG_SETMASK, own := {signal.SIGUSR1, signal.SIGRTMIN + 3})
pc.relu(rand(1))
assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == own
""")


def test_a_thread_frees_its_second_stack():
    if library.load().version >= (3, 12):
        pytest.skip("this oneDNN needs none")
    python("""
import ctypes, threading
starts = set()
def work():
    pc.relu(rand(1))
    ctypes.CDLL(None).sigaltstack(None, stack := (ctypes.c_size_t * 3)())
    starts.add(stack[0])
for _ in range(100):
    (thread := threading.Thread(target=work)).start()
    thread.join()
assert 0 not in starts and len(starts) < 50, starts
""")
