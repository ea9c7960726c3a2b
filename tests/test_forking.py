"""A fork, whatever other threads are doing. A failure here is a hang, so each has an alarm."""

import pytest

from support import python

PRELUDE = """if True:
        import signal, time
        signal.alarm(30)

        def in_child(function):
            if not (child := os.fork()):
                signal.alarm(20)
                function()
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0

        def in_thread(function, *args):
            (thread := threading.Thread(target=function, args=args)).start()
            return thread
"""


def run(code, **variables):
    return python(PRELUDE + code, **variables)


def test_a_child_does_not_wait_for_its_parents_creation():
    python("""
        import signal
        cache, begun, forked = pc.PrimitiveCache(), threading.Event(), threading.Event()
        threading.Thread(target=cache.get_or_create, args=(1, lambda: (begun.set(), forked.wait()))).start()
        begun.wait()
        if not os.fork():
            signal.alarm(30)
            os._exit(cache.get_or_create(1, lambda: 7))
        forked.set()
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
    """)


def test_a_fork_waits_for_bookkeeping_even_if_that_logs():
    run("""
        import logging
        from primitive_cache.policies.lru import LeastRecentlyUsed
        inside = threading.Event()

        class Slow(LeastRecentlyUsed):
            def on_insert(self, entry):
                inside.set()
                time.sleep(0.2 * entry.key)
                logging.getLogger("policy")
                super().on_insert(entry)

        def check():
            assert 1 in cache and cache.get_or_create(0, int) == 0 and 1 not in cache

        cache = pc.PrimitiveCache(size=1, policy=Slow())
        in_thread(cache.get_or_create, 1, int)
        inside.wait()
        in_child(check)
    """)


def test_a_fork_during_another_threads_first_call():
    run("""
        importing = threading.Event()

        class Slow:
            def find_spec(name, *_):
                if name == "pydantic":
                    importing.set()
                    time.sleep(0.2)

        sys.meta_path.insert(0, Slow)
        in_thread(pc.stats)
        assert importing.wait(20)
        in_child(pc.stats)
    """)


@pytest.mark.parametrize("hook", ["_prepare", "_release_all", "_resume_child"])
def test_ctrl_c_during_a_fork_leaves_no_lock_held(hook):
    run(
        """
        from primitive_cache import forking
        hook, cache, x = getattr(forking, os.environ["HOOK"]).__code__, pc.PrimitiveCache(), rand(64, 256)
        sys.unraisablehook = lambda lost: None
        expected = pc.matmul(x, x.T)

        def interrupt(frame, event, _):
            global left, inside
            inside = inside or frame.f_code is hook
            if inside and event in ("call", "c_return") and not (left := left - 1):
                raise KeyboardInterrupt
            inside = inside and not (event == "return" and frame.f_code is hook)

        for n in (1, 2, 3, 4, 5, 9):
            left, inside = n, False
            sys.setprofile(interrupt)
            child = os.fork()
            sys.setprofile(None)
            signal.alarm(20)
            in_thread(lambda: (cache.clear(), pc.memory(), pc.PrimitiveCache(size=1))).join()
            assert (pc.matmul(x, x.T) == expected).all()
            if not child:
                os._exit(7 + (left == 0))
            assert (os.waitstatus_to_exitcode(os.wait()[1]), left == 0) in ((7, True), (8, True), (8, False))
    """,
        HOOK=hook,
        OMP_NUM_THREADS="2",
    )
