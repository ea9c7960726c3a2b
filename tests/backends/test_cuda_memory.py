"""The device memory that CUDA plans take, as the device and the allocator see it."""

import gc

import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.backends.cuda import plan

MIB = 1 << 20


@pytest.fixture
def cupy(emulated_cupy, monkeypatch):
    """Give the stand-in a pool of its own, and put its allocator back afterwards."""
    pool = emulated_cupy.MemoryPool()
    monkeypatch.setattr(emulated_cupy, "_pool", pool)
    monkeypatch.setattr(emulated_cupy, "_allocator", pool.malloc)
    gc.collect()
    return emulated_cupy


def ones(cupy, *shape):
    return cupy.full(shape, 1, np.float32)


def in_use(cupy):
    free, total = cupy.cuda.Device().mem_info
    return total - free


def column_sum(cupy, nbytes=MIB):
    """Return a call that copies `nbytes` into scratch memory, and allocates nothing else."""
    x, out = ones(cupy, 64, nbytes // 4 // 4096, 64), ones(cupy, nbytes // 4 // 4096)

    def call():
        assert (pc.sum(x, (0, 2), out=out).get() == 4096).all()

    return call


def test_eviction_frees_modules_and_workspaces_after_their_work(cupy, cache):
    call = column_sum(cupy)
    before = in_use(cupy), pc.memory().device.current
    with cupy.cuda.Stream() as stream:
        call()
    assert in_use(cupy) - before[0] == MIB < pc.memory().device.current - before[1]
    cupy.log.clear()
    cache.resize(0)
    assert cupy.log[0] == ("synchronize", stream.ptr)
    assert {kind for kind, _ in cupy.log} == {"free", "synchronize", "unload"}
    assert (in_use(cupy), pc.memory().device.current) == before


def test_a_plan_made_during_an_unloading_gets_a_module_of_its_own(cupy, cache, monkeypatch):
    """Entering a device lets other threads in."""
    x, other, enter = ones(cupy, 5), pc.PrimitiveCache(size=4), cupy.Device.__enter__

    def interrupted(device):
        monkeypatch.setattr(cupy.Device, "__enter__", enter)
        with pc.use(other):
            pc.relu(x)
        enter(device)

    pc.relu(x)
    monkeypatch.setattr(cupy.Device, "__enter__", interrupted)
    cache.clear()
    with pc.use(other):
        assert (pc.relu(x).get() == 1).all()
        assert (pc.stats().misses, pc.stats().hits) == (1, 1)
    other.clear()


def test_a_workspace_takes_the_pools_idle_memory_and_gives_it_back(cupy, cache, monkeypatch):
    call = column_sum(cupy)
    before = in_use(cupy)
    cupy.cuda.alloc(4 * MIB)
    monkeypatch.setattr(cupy, "capacity", in_use(cupy))
    call()
    assert in_use(cupy) == before + MIB
    cache.clear()
    assert in_use(cupy) == before


def test_a_workspace_fits_into_a_block_that_the_pool_cannot_release(cupy, monkeypatch):
    cupy.cuda.alloc(4 * MIB)
    call = column_sum(cupy)  # Its arrays are pieces of that block.
    monkeypatch.setattr(cupy, "capacity", in_use(cupy))
    call()


def test_a_full_device_is_a_memory_error_and_the_plan_works_later(cupy, monkeypatch):
    call = column_sum(cupy)
    with monkeypatch.context() as full, pytest.raises(MemoryError):
        full.setattr(cupy, "capacity", in_use(cupy))
        call()
    call()


@pytest.mark.parametrize("choice", ["allocator", "limit"])
def test_a_workspace_comes_from_the_allocator_that_the_user_chose(cupy, cache, choice):
    if choice == "limit":
        (pool := cupy.get_default_memory_pool()).set_limit(64 * MIB)
    else:
        cupy.cuda.set_allocator((pool := cupy.cuda.MemoryPool()).malloc)
    call = column_sum(cupy)
    before = pool.used_bytes()
    call()
    assert pool.used_bytes() == before + MIB
    cache.clear()
    assert pool.used_bytes() == before


def test_large_scratch_memory_is_borrowed_for_each_call(cupy, monkeypatch):
    monkeypatch.setattr(plan, "_LARGEST_KEPT", MIB // 2)
    call, pool = column_sum(cupy), cupy.get_default_memory_pool()
    before = in_use(cupy)
    call(), call()
    assert in_use(cupy) == before + MIB
    pool.free_all_blocks()
    assert in_use(cupy) == before
    assert pc.stats().hits == 1 and pc.stats().nbytes < MIB // 8


@pytest.mark.parametrize("kind", ["workspace", "tables"])
def test_an_entrys_bytes_follow_what_it_holds(cupy, cache, kind):
    for scale in (1, 4):
        x, out = ones(cupy, 1, 1, 9), ones(cupy, 1, 1, 10_000 * scale)
        call = column_sum(cupy, scale * MIB)
        before = in_use(cupy)
        if kind == "workspace":
            call()
        else:
            pc.interpolate(x, out.size, mode="linear", align_corners=True, out=out)
        held = in_use(cupy) - before
        assert 100_000 * scale < held <= pc.stats().nbytes < 1.25 * held
        cache.clear()
        del x, out, call
        cupy.get_default_memory_pool().free_all_blocks()


def settled(cupy):
    """Return the device's own figure, less the pool's idle blocks."""
    cupy.cuda.Device().synchronize()
    cupy.get_default_memory_pool().free_all_blocks()
    return in_use(cupy)


@pytest.mark.parametrize(
    ("name", "count"), [("cupy", 12), ("real_cupy", 200)], ids=["emulated", "gpu"]
)
def test_evicted_workspaces_return_to_the_device(request, cache, name, count):
    """Each plan runs on a stream of its own, so it has a workspace of its own."""
    cupy = request.getfixturevalue(name)
    streams, used = [cupy.cuda.Stream() for _ in range(count)], []
    cache.resize(2)
    for index, stream in enumerate(streams):
        with stream:
            pc.sum(ones(cupy, 64, 130 + index % 100, 64), (0, 2))
        used.append(settled(cupy))
    assert max(used[4:]) < used[3] + count // 2 * MIB
    cache.clear()
    assert settled(cupy) < used[-1] - 2 * MIB


def test_gpu_memory_is_flat_over_2000_shapes(real_cupy, cache):
    conv, used = pc.Conv2d(ones(real_cupy, 8, 4, 3, 3), padding=1), []
    cache.resize(16)
    for index in range(2000):
        pc.interpolate(conv(ones(real_cupy, 1, 4, 8 + index % 45, 8 + index // 45)), (7, 2000))
        used.append(settled(real_cupy))
    assert max(used[200:]) <= max(used[:200]) + 16 * MIB
