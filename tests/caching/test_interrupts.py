"""An exception at any point leaves a cache that works."""

import contextlib
import gc
import itertools
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import primitive_cache as pc
from primitive_cache import PrimitiveCache, forking
from primitive_cache.caching import auto_size, flights
from primitive_cache.policies import Policy, registry
from primitive_cache.policies.lru import LeastRecentlyUsed
from support import python


class Alarm(Exception):
    """What a signal handler of the user's may raise."""


class Interrupt:
    """Raises at the n-th point where a signal handler could: as a function starts or returns."""

    def __init__(self, n, kind):
        self.left, self.error, self.was_seen = n, kind(), False

    def __call__(self, frame, event, function):
        name = function.__name__ if event == "c_return" else frame.f_code.co_name
        # The interpreter runs no handler between a lock's `__enter__` and its block.
        if event == "call" or (event in ("return", "c_return") and name != "__enter__"):
            self.left -= 1
            if not self.left:
                raise self.error

    def run(self, action, *args):
        self.catch(lambda: (self.arm(), action(*args)))

    def arm(self):
        sys.setprofile(self)

    def catch(self, action, *args):
        hook, sys.unraisablehook = sys.unraisablehook, lambda lost: self.see(lost.exc_value)
        try:
            try:
                action(*args)
            finally:
                sys.setprofile(None)
        except type(self.error) as error:
            self.see(error)
        finally:
            sys.unraisablehook = hook

    def see(self, error):
        self.was_seen = error is self.error
        error.__traceback__ = None


def every_interrupt(kind=KeyboardInterrupt):
    for n in itertools.count(1):
        yield (interrupt := Interrupt(n, kind))
        if interrupt.left > 0:
            assert n > 10
            return
        assert interrupt.was_seen, f"interrupt {n} was swallowed"
        assert not any(lock._is_owned() for lock in forking._in_order())


@pytest.fixture(autouse=True)
def small_constants(monkeypatch):
    """Make batches, growth and shrinking come within a few lookups."""
    for module in ("cache", "store"):
        monkeypatch.setattr(f"primitive_cache.caching.{module}.BATCH", 3)
    for name, value in {"START": 8, "FLOOR": 2, "_BURST": 1, "_QUIET": 3}.items():
        monkeypatch.setattr(auto_size, name, value)
    monkeypatch.setattr(auto_size, "_SHORTEST_EPOCH", 3)
    monkeypatch.setattr(flights, "_CHECK_SECONDS", 0.001)
    gc.disable()  # Other tests' finalizers would shift the points.
    yield
    gc.enable()


class Value:
    def __init__(self, key):
        self.key = key


KEYS = range(14)


def look_up(cache, *keys):
    for key in keys:
        value = cache.get_or_create(key, lambda key=key: Value(key), nbytes=key, cost_seconds=1)
        assert value.key == key


def check_consistent(cache):
    stats, held = cache.stats(), [key for key in KEYS if key in cache]
    assert len(held) == len(cache) == stats.entries <= stats.size
    assert sum(held) == stats.nbytes <= stats.max_bytes
    assert stats.evictions + stats.entries <= stats.misses


def check_works(cache):
    """From here on nothing is amiss: no lookup is lost, and no entry but by an eviction."""
    before = cache.stats()
    look_up(cache, *KEYS, 13)
    check_consistent(cache)
    after = cache.stats()
    misses = after.misses - before.misses
    assert (after.hits - before.hits + misses, 13 in cache) == (len(KEYS) + 1, True)
    assert after.entries == before.entries + misses - (after.evictions - before.evictions)
    last = weakref.ref(cache.get_or_create(13, None))
    cache.clear()
    check_consistent(cache)
    assert (len(cache), last()) == (0, None)


def filled(policy, size):
    cache = PrimitiveCache(size=size, max_bytes=40, policy=policy)
    look_up(cache, *range(9), 8, 7)
    return cache


def fail(cache):
    with contextlib.suppress(ZeroDivisionError):
        cache.get_or_create(12, lambda: 1 / 0)


ACTIONS = [
    lambda cache: look_up(cache, 8, 7, 8),
    lambda cache: look_up(cache, 0, 13),
    fail,
    lambda cache: cache.resize(2),
    lambda cache: cache.resize("auto"),
    lambda cache: cache.clear(),
]


@pytest.mark.parametrize("size", [4, "auto"])
@pytest.mark.parametrize(
    ("policy", "kind"),
    [*((name, KeyboardInterrupt) for name in registry.BUILT_IN), ("lru", Alarm)],
)
def test_at_every_point(policy, kind, size):
    for action in ACTIONS:
        for interrupt in every_interrupt(kind):
            cache = filled(policy, size)
            before = cache.stats()
            interrupt.run(action, cache)
            check_consistent(cache)
            assert 0 <= cache.stats().hits - before.hits <= 3
            assert 0 <= cache.stats().misses - before.misses <= 2
            check_works(cache)


def test_at_every_point_while_auto_shrinks():
    for interrupt in every_interrupt():
        cache = PrimitiveCache(max_bytes=1000, policy="lru")
        cache._store.reserve(64)
        look_up(cache, *range(10), *[0] * 48)
        assert cache.stats().size == 64
        interrupt.run(look_up, cache, 0, 0, 0)
        check_consistent(cache)
        assert cache.stats().size <= 8 or interrupt.left <= 0
        check_works(cache)


class Fragile(LeastRecentlyUsed):
    then = None

    def evict(self):
        victims = super().evict()
        if self.then:
            self.then, then = None, self.then
            then()
            raise ZeroDivisionError
        return victims


def test_at_every_point_of_the_repair_after_another_exception():
    def evict(cache):
        with contextlib.suppress(ZeroDivisionError):
            look_up(cache, 13)

    for interrupt in every_interrupt():
        cache = filled(policy := Fragile(), 4)
        policy.then = interrupt.arm
        interrupt.catch(evict, cache)
        look_up(cache, 12)
        check_consistent(cache)
        check_works(cache)


def test_a_policy_starts_over_with_its_own_arguments():
    class Mine(Policy):
        def __init__(self, calls, *, entries):
            calls.append("init")
            self.calls, self.entries = calls, entries

        def on_resize(self, size):
            self.calls.append((size, self.max_bytes))

        def on_insert(self, entry):
            self.entries.append(entry)

        def on_remove(self, entry):
            self.entries.remove(entry)

        def evict(self):
            raise KeyboardInterrupt

    calls, entries = [], []
    cache = PrimitiveCache(size=2, max_bytes=40, policy=Mine(calls, entries=entries))
    with pytest.raises(KeyboardInterrupt):
        look_up(cache, 1, 2, 3)
    assert (calls, entries, len(cache)) == (["init", (2, 40)] * 2, [], 0)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, Alarm])
def test_a_waiter_is_released_wherever_the_creator_stops(kind):
    def factory():
        waiter.append(pool.submit(look_up, cache, 13))
        while not flights._waiting:
            time.sleep(0.0002)
        interrupt.arm()
        return Value(13)

    with ThreadPoolExecutor(1) as pool:
        for interrupt in every_interrupt(kind):
            cache, waiter = filled("lru", 4), []
            interrupt.catch(cache.get_or_create, 13, factory)
            assert waiter[0].exception(30) in (None, kind is Alarm and interrupt.error)
            cache.clear()
            check_works(cache)


def test_a_waiter_may_stop_at_any_point():
    def factory():
        begun.set()
        while len(flights._waiting) < 2 and not is_over:
            time.sleep(0.0002)
        return Value(13)

    with ThreadPoolExecutor(2) as pool:
        for interrupt in every_interrupt():
            cache, begun, is_over = filled("lru", 4), threading.Event(), False
            others = [pool.submit(cache.get_or_create, 13, factory, nbytes=13) for _ in range(2)]
            begun.wait()
            interrupt.run(look_up, cache, 13)
            is_over = True
            assert others[0].result(30) is others[1].result(30)
            assert not flights._waiting
            check_works(cache)


def test_at_every_point_of_an_operators_miss(cache):
    x, other = np.arange(-3, 3, dtype=np.float32), np.ones(2, np.float32)
    cache.resize(1)
    pc.relu(x)
    with threadpool_limits(1):  # On a busy machine, a team is slow to gather.
        for interrupt in every_interrupt():
            pc.relu(other)
            interrupt.run(pc.relu, x)
            assert pc.relu(x).tolist() == [0, 0, 0, 0, 1, 2]
            assert len(cache) == 1


def test_real_signals():
    python(
        """
        import random, signal, warnings
        from concurrent.futures import ThreadPoolExecutor
        from primitive_cache.policies import registry
        warnings.simplefilter("ignore", DeprecationWarning)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        rng, arrays, other = random.Random(0), [rand(n + 1) for n in range(40)], ThreadPoolExecutor(1)
        # In a finalizer an interrupt is lost, so the work ends by itself too.
        sys.unraisablehook = lambda lost: None

        def work(cache, with_operators):
            for _ in range(300):
                key = rng.randrange(40)
                if with_operators:
                    assert (pc.relu(arrays[key]) == arrays[key].clip(0)).all()
                assert cache.get_or_create(key, lambda: -key, nbytes=key) == -key
                cache.stats()
                if key < 2:
                    cache.resize(rng.choice([3, 9, "auto"])) if key else cache.clear()

        def fork(cache):
            if not (child := os.fork()):
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                os._exit(cache.get_or_create("child", int))
            assert os.waitpid(child, 0)[1] == 0

        pc.relu(arrays[0])
        interrupts = 0
        for policy in registry.BUILT_IN:
            pc.set_default(cache := pc.PrimitiveCache(size=9, max_bytes=1 << 20, policy=policy))
            for turn in range(80):
                try:
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 1e-3))
                    work(cache, turn % 4 == 0)
                    signal.setitimer(signal.ITIMER_REAL, 0)
                except KeyboardInterrupt:
                    interrupts += 1
                stats = cache.stats()
                assert stats.entries == len(cache._slots) <= stats.size
            try:
                other.submit(fork, cache).result(30)
            except TimeoutError:
                os._exit(3)
            cache.clear()
            assert not any(key in cache for key in range(40)) and cache.stats().nbytes == 0
        assert interrupts > 300
    """,
        OMP_NUM_THREADS="1",
    )
