"""Memory goes back without a garbage collection, and frozen weights leave RAM."""

import ctypes
import gc
import mmap
import multiprocessing
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from torch import nn

import primitive_cache as pc
from primitive_cache.backends.onednn import arena
from primitive_cache.torch import optimize
from support import python
from support.torches import TwoLines, assert_same, compare, steps


def wide():
    return nn.Sequential(nn.Linear(16, 1024), nn.Tanh(), nn.Linear(1024, 16)).eval()


@pytest.fixture
def no_collector():
    gc.collect()
    arena.free_idle()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"freeze": True}])
@pytest.mark.parametrize("keeps_weights", [False, True])
def test_a_dropped_model_is_freed_at_once(options, keeps_weights):
    before, fast = pc.memory(), optimize(wide(), **options)
    assert "linear" in steps(fast, torch.ones(4000, 16)) and steps(fast, torch.ones(1, 16))
    assert pc.memory().weights.current > before.weights.current
    references = [weakref.ref(x) for x in (*fast.modules(), fast[0].weight.untyped_storage())]
    kept = keeps_weights and fast.state_dict()
    del fast
    assert [r() is None for r in references] == [True] * 4 + [not kept]
    assert pc.memory().weights.current == before.weights.current
    assert pc.memory().scratch.current - before.scratch.current < 1 << 20


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("body", [lambda m, x: m.a(x).tolist(), lambda m, x: m.a(x)[x.long() + 9]])
def test_a_failed_capture_or_graph_holds_no_model(body):
    fast = optimize(TwoLines(body).eval())
    with torch.no_grad():
        try:  # noqa: SIM105
            fast(torch.ones(2, 4))
        except IndexError:
            pass
    reference = weakref.ref(fast)
    del fast
    assert reference() is None


@pytest.mark.parametrize("is_at_once", [False, True])
def test_idle_threads_hold_no_arena(is_at_once):
    arena.free_idle()
    before, fast, x = pc.memory().scratch.current, optimize(wide()), torch.ones(10_000, 16)
    steps(fast, x), steps(fast, x)
    one, start = pc.memory().scratch.current - before, threading.Barrier(4 if is_at_once else 1)
    workers, work = [ThreadPoolExecutor(1) for _ in range(4)], torch.no_grad()(fast)
    for _ in range(3):
        futures = (worker.submit(lambda: (start.wait(), work(x))) for worker in workers)
        for future in list(futures) if is_at_once else futures:
            future.result()
    assert one > 32 << 20 and pc.memory().scratch.current - before < 1.5 * one


def resident_share(weight):
    pages = (ctypes.c_ubyte * (weight.nbytes // mmap.PAGESIZE))()
    address, nbytes = ctypes.c_void_p(weight.data_ptr()), ctypes.c_size_t(weight.nbytes)
    assert not ctypes.CDLL(None).mincore(address, nbytes, pages)
    return sum(page & 1 for page in pages) / len(pages)


@pytest.mark.parametrize("fuse", [False, True])
def test_frozen_originals_leave_the_page_cache(fuse, tmp_path):
    mounts = [p for p in psutil.disk_partitions(all=True) if tmp_path.is_relative_to(p.mountpoint)]
    if max(mounts, key=lambda p: len(p.mountpoint)).fstype == "tmpfs":
        pytest.skip("the temporary folder is in memory")
    model = nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(1024, 1024), nn.ReLU()))).eval()
    compare(fast := optimize(model, freeze=True, fuse=fuse), model, torch.randn(2, 1024), ours=3)
    assert max(resident_share(layer.weight) for layer in fast[::2]) < 0.1


def test_a_forked_worker_changes_only_its_own_frozen_weights():
    fast, other = optimize(model := wide(), freeze=True), wide()
    compare(fast, model, x := torch.randn(2, 16), ours=2)

    def work():
        torch.set_num_threads(1)
        fast.load_state_dict(other.state_dict())
        compare(fast, other, x, ours=2)
        assert_same(fast.state_dict(), other.state_dict())

    (worker := multiprocessing.get_context("fork").Process(target=work)).start()
    worker.join()
    assert worker.exitcode == 0
    assert_same(fast.state_dict(), model.state_dict())


def test_locked_memory_only_stays_where_it_is():
    python("""
        import ctypes, torch
        from torch import nn
        from primitive_cache.torch import optimize
        from support.torches import compare

        model = nn.Sequential(nn.Linear(256, 1024), nn.Tanh(), nn.Linear(1024, 256)).eval()
        fast = optimize(model, freeze=True)
        ctypes.CDLL(None).mlockall(1 | 2 | 4)  # Present and future pages, once they are touched.
        for rows in (12_000, 12_000, 14_000, 3):
            compare(fast, model, torch.ones(rows, 256), ours=2)
        sys.unraisablehook = lambda error: os._exit(1)
        del fast
    """)
