"""Plans as entries of the cache: buckets, memory, threads, recordings and frozen weights."""

import copy
import ctypes
import gc
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import primitive_cache as pc
from primitive_cache.backends.onednn.arena import Lease, Pool
from primitive_cache.backends.onednn.backend import OneDnn
from primitive_cache.backends.onednn.binding import library
from primitive_cache.backends.onednn.schedule import Run
from primitive_cache.caching.context import current
from primitive_cache.graph.ir import OPERATOR
from primitive_cache.ir.key import Key
from primitive_cache.recordings import keys
from primitive_cache.recordings.writer import Writer
from primitive_cache.torch import optimize, summary
from primitive_cache.torch.weights import offload
from support.__init__ import python
from support.graphs import part_kinds, plans, poison
from support.torches import assert_same, compare, steps, trained


class Maps(nn.Module):
    """Every operation that a bucket's border could spoil."""

    def __init__(self, width):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 5, 2, 2), nn.BatchNorm2d(width), nn.SiLU())
        self.dilated = nn.Conv2d(width, width, 3, padding=2, dilation=2)
        self.depthwise = nn.Conv2d(width, width, (3, 5), padding="same", groups=width)
        self.gate, self.mix = nn.Conv2d(width, width, 1), nn.Conv2d(2 * width, width, 2)

    def forward(self, x):
        y = functional.max_pool2d(self.stem(x) - 3, 3, 2, 1)
        y = self.depthwise(self.dilated(y).relu() + y)
        y = y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()
        y = self.mix(torch.cat([y, functional.avg_pool2d(y, 3, 1, 1)], 1))
        return y, functional.adaptive_avg_pool2d(y, 1)


@pytest.mark.parametrize("width", [16, 6])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_buckets_serve_maps_of_any_size_whatever_the_arena_held(width, layout):
    fast, draw = optimize(model := trained(Maps(width))), random.Random(0).randint
    sizes = {(draw(33, 48), draw(33, 48)) for _ in range(40)}
    for size in sorted(sizes):
        poison()
        compare(fast, model, torch.randn(2, 3, *size).contiguous(memory_format=layout), ours=5)
    assert pc.stats().misses == len(sizes) and len({plan.bound.schedule for plan in plans()}) <= 6


def test_a_request_with_nan_gets_pytorchs_answer_and_leaves_no_trace():
    fast = optimize(model := trained(Maps(16)))
    for height in range(33, 38):
        spoiled = torch.randn(1, 3, height + 1, 40)
        spoiled[0, 0, -1, -1] = torch.nan
        compare(fast, model, spoiled, ours=0)
        compare(fast, model, torch.randn(1, 3, height, 39), ours=5)
    assert "fell back 5 times, because a value is NaN" in summary(fast)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(8, 8)

    def forward(self, x):
        count, length, _ = x.shape
        return self.line(x).view(count, length, 2, 4).relu()


def test_a_refused_plan_that_names_sizes_gets_pytorchs_answer():
    fast, x = optimize(model := Heads().eval()), torch.randn(3, 5, 8)
    x[0, 0, 0] = torch.nan
    with torch.no_grad():
        assert_same(fast(x), model(x))
    assert "because a value is NaN" in summary(fast)


def test_a_size_that_returns_earns_an_exact_plan_and_kept_results_stay():
    fast = optimize(model := trained(Maps(16)))
    inputs = [torch.randn(1, 3, 50, width) for width in (50, 51, *[53] * 40)]
    with torch.no_grad():
        assert_same([fast(x) for x in inputs], [model(x) for x in inputs])
    assert (pc.stats().misses, pc.stats().hits, pc.stats().promotions) == (3, 39, 1)


def stack(width=64):
    layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
    return nn.Sequential(*layers, nn.LayerNorm(width)).eval()


def test_new_lengths_share_primitives():
    fast = optimize(model := stack())
    for rows in range(64, 256):
        compare(fast, model, torch.randn(rows, 64), ours="[linear+gelu linear layer_norm]")
    assert pc.stats().misses == 192 and pc.stats().shared_misses < 64


def tile_rows():
    schedule = plans()[-1].bound.schedule
    steps = [schedule.pieces[kernel] for kernel, _ in schedule.steps]
    return [[p.plan.dst.shape[0] for p in pieces if isinstance(p, Run)] for pieces in steps]


@pytest.mark.parametrize(("width", "is_fine"), [(16, False), (768, True)])
def test_only_layers_that_have_done_much_work_get_fine_tiles(width, is_fine):
    lines = (nn.Linear(width, width) for _ in range(3))
    fast = optimize(model := nn.Sequential(*lines).eval())
    for rows in (*range(900, 930), 200):
        compare(fast, model, torch.randn(rows, width), ours=3)
    assert sum(tile_rows()[1]) == (200 if is_fine else 256)


def test_tiles_stop_getting_finer_however_much_work_a_layer_does():
    fast = optimize(model := nn.Sequential(*(nn.Linear(768, 768) for _ in range(3))).eval())
    for rows in (*range(900, 960), 208):
        compare(fast, model, torch.randn(rows, 768), ours=3)
    assert tile_rows()[1] == [192, 16]


class Branches(nn.Module):
    """Products of an input, of a slice, and of a temporary that is also a result."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(5))

    def forward(self, x):
        a, b, c, d, e = self.layers
        first = a(x).tanh()
        second = (b(first) + first).tanh()
        third = (c(second[1:]) + x[1:]).tanh() * second[:1]
        return first, e(d(third).tanh())


def test_rows_are_rounded_up_to_one_tile_whatever_lies_behind_them():
    fast = optimize(model := Branches().eval())
    for rows in (*range(4, 40), *range(120, 134), *range(250, 262)):
        poison()
        compare(fast, model, torch.randn(2, rows, 32), ours=5)
    poison()
    compare(fast, model, torch.randn(2, 99, 32), ours=5)
    assert tile_rows()[-2:] == [[128], [64, 64]]  # A result has no room behind it.


@pytest.mark.parametrize(("batch", "groups"), [(1, 64), (3, 4)])
def test_a_group_norm_of_a_new_size_creates_next_to_nothing(batch, groups):
    model = nn.Sequential(nn.Conv1d(2, 64, 3), nn.GroupNorm(groups, 64)).eval()
    nn.init.uniform_(model[1].weight), nn.init.uniform_(model[1].bias)
    fast, lengths = optimize(model), [*range(12, 48), *range(500, 1600, 23)]
    for length in lengths:
        poison()
        ramp = torch.linspace(-3, 5, length)  # The tiles' means differ.
        compare(fast, model, torch.randn(batch, 2, length) + ramp, ours="[conv group_norm]")
    assert part_kinds().count("_described_moments") == 9 and "by_rule" not in part_kinds()
    for each in (fast, model):  # Silence and a burst, far from 0.
        nn.init.constant_(each[0].weight, 0.1), nn.init.constant_(each[0].bias, 3.3)
    burst = (torch.arange(1500) > 1200).float().expand(batch, 2, -1)
    compare(fast, model, burst, ours="[conv group_norm]")
    nn.init.constant_(fast[0].bias, 1e5)
    steps(fast, torch.randn(batch, 2, 700))
    assert "nearly constant" in summary(fast)


class Front(nn.Module):
    """A large map, which is normalized and activated. `kept` names one that is read again."""

    def __init__(self, kept):
        super().__init__()
        self.wide, self.narrow = nn.Conv1d(1, 64, 3), nn.Conv1d(64, 1, 1)
        self.norm, self.kept = nn.GroupNorm(16, 64), kept

    def forward(self, x):
        maps = {"wide": self.wide(x)}
        maps["norm"] = self.norm(maps["wide"])
        y = self.narrow(functional.gelu(maps["norm"]))
        return y + maps[self.kept][:, 5:6] if self.kept else y


@pytest.mark.parametrize(
    ("batch", "kept", "copies"), [(1, None, 1), (1, "wide", 2), (1, "norm", 2), (2, None, 2)]
)
def test_a_large_map_is_overwritten_once_nothing_else_reads_it(batch, kept, copies):
    fast = optimize(model := Front(kept).eval())
    for length in (5000, 4098, 4099, 4100, 5121, 5122, 5123, 6000, 8193):
        poison()
        compare(fast, model, torch.randn(batch, 1, length), ours=2)
        assert round(plans()[-1].bound.schedule._arena_bytes / (batch * length * 64 * 4)) == copies


def test_many_1d_filters_share_from_the_first_call():
    layers = [nn.Conv1d(16, 16, 3, padding=n, dilation=n) for n in range(1, 7)]
    fast = optimize(model := nn.Sequential(*layers).eval())
    compare(fast, model, torch.randn(1, 16, 100), ours=6)
    made = pc.stats().shared_misses
    compare(fast, model, torch.randn(1, 16, 103), ours=6)
    assert pc.stats().shared_misses == made
    for _ in range(40):
        compare(fast, model, torch.randn(1, 16, 103), ours=6)
    assert pc.stats().promotions == 1


@pytest.mark.parametrize("size", [0, 2, 256])
def test_threads_share_a_model_under_any_size(size):
    pc.set_default(pc.PrimitiveCache(size=size))
    fast = optimize(model := trained(Maps(16)))
    inputs = [torch.randn(1, 3, 33 + at % 7, 40) for at in range(48)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(fast), inputs))
    assert_same(results, list(map(torch.no_grad()(model), inputs)))
    assert pc.stats().hits + pc.stats().misses == 48 and pc.stats().entries <= size


def test_the_arena_is_counted_and_a_huge_request_does_not_keep_it():
    def scratch():
        fast = optimize(stack())
        before = pc.memory().scratch.current
        steps(fast, torch.ones(1000, 64).cumsum(1))
        small = pc.memory().scratch.current - before
        steps(fast, torch.ones(60_000, 64).cumsum(1))
        assert pc.memory().scratch.peak - before > 60 << 20
        return small, pc.memory().scratch.current - before

    with ThreadPoolExecutor(1) as pool:
        small, later = pool.submit(scratch).result()
    assert small >= 1000 * 256 * 4 and later <= small


def test_a_large_arena_keeps_only_the_pages_that_two_recent_requests_needed():
    def request(pool, mebibytes):
        start = (lease := Lease()).reserve(pool, mebibytes << 20)
        ctypes.memset(start, 1, mebibytes << 20)
        lease.end()
        return start

    before, pool = pc.memory().scratch.current, Pool()
    starts = [request(pool, mebibytes) for mebibytes in (40, 40, 50, 36)]
    assert pc.memory().scratch.current - before == 40 << 20 and len(set(starts[1:])) == 1
    assert (
        np.count_nonzero(np.frombuffer(pool.idle[0]._memory, np.uint8)) == 40 << 20
    )  # Freed ones are 0.
    request(pool, 48)
    assert pc.memory().scratch.current - before == 48 << 20


def test_the_arena_goes_with_the_last_entry():
    python("""
        import torch, primitive_cache as pc
        from torch import nn
        from primitive_cache.torch import optimize

        fast = optimize(nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 8)).eval())
        with pc.use(cache := pc.PrimitiveCache()), torch.no_grad():
            fast(torch.ones(4000, 8))
        assert pc.memory().scratch.current >= 4000 * 256 * 4
        cache.clear()
        assert pc.memory().scratch.current == 0
    """)


def test_one_packed_copy_belongs_to_the_model_and_goes_with_it():
    gc.collect()
    before, model = pc.memory().weights.current, stack(256)
    fast, whole = optimize(model), sum(p.nbytes for p in model.parameters())
    for rows in (1, 2, 7, 100, 333):
        compare(fast, model, torch.randn(rows, 256), ours=2)
    assert pc.memory().weights.current - before == pytest.approx(whole, rel=0.01)
    del fast
    gc.collect()
    assert pc.memory().weights.current == before and pc.stats().entries == 5


@pytest.mark.parametrize("fuse", [True, False])
def test_a_frozen_model_still_saves_copies_and_trains(fuse):
    model, x = stack(128), torch.randn(5, 128)
    fast = optimize(copy.deepcopy(model), inplace=True, freeze=True, fuse=fuse)
    compare(fast, model, x, ours=2)
    assert_same(fast.state_dict(), model.state_dict())
    compare(copy.deepcopy(fast), model, x, ours=2)
    for each in (fast, model):
        (each(x) * x).sum().backward()
        torch.optim.SGD(each.parameters(), 0.1).step()
    compare(fast, model, x, ours=2)


@pytest.mark.parametrize(
    "alias", [torch.Tensor.detach, lambda w: w.detach().T, lambda w: w.detach().numpy()]
)
def test_freezing_cuts_no_alias_and_says_what_stays(alias):
    model, x = stack(128), torch.randn(5, 128)
    held = alias((fast := copy.deepcopy(model))[0].weight)
    with pytest.warns(RuntimeWarning, match="leaves 1 weights in memory, such as 0.weight"):
        optimize(fast, inplace=True, freeze=True)
    held *= 2
    model[0].weight.data *= 2
    compare(fast, model, x, ours=2)
    assert "shares their memory [1]: 0.weight" in summary(fast)
    del held
    optimize(fast, inplace=True, freeze=True)
    assert offload.is_frozen(fast[0].weight) and "did not freeze" not in summary(fast)


def test_freezing_leaves_shared_memory_shared():
    with pytest.warns(RuntimeWarning, match="leaves 2 weights"):
        fast = optimize(stack(128).share_memory(), inplace=True, freeze=True)
    assert all(weight.is_shared() for weight in fast.parameters())


@pytest.mark.parametrize("fuse", [True, False])
def test_a_model_that_has_run_on_our_kernels_can_be_frozen(fuse):
    fast = optimize(model := stack(128), fuse=fuse)
    compare(fast, model, torch.randn(5, 128), ours=2)
    assert offload.is_frozen(optimize(fast, inplace=True, freeze=True)[0].weight)


def test_freezing_leaves_one_copy_in_memory():
    python("""
        import psutil, torch
        from torch import nn
        from primitive_cache.torch import optimize

        def growth(width):
            before = psutil.Process().memory_info().rss
            model = nn.Sequential(*(nn.Linear(width, width) for _ in range(16))).eval()
            with torch.no_grad():
                optimize(model, inplace=True, freeze=True)(torch.ones(2, width))
            return (psutil.Process().memory_info().rss - before) / (16 * 4 * width**2)

        growth(8)
        assert 0.9 < (copies := growth(2048)) < 1.25, copies
    """)


def test_freezing_lets_go_of_a_mapped_checkpoint(tmp_path):
    torch.save(stack(128).state_dict(), path := tmp_path / "weights.pt")
    (model := stack(128)).load_state_dict(torch.load(path, mmap=True), assign=True)
    assert str(path) in Path("/proc/self/maps").read_text()
    optimize(model, inplace=True, freeze=True)
    assert str(path) not in Path("/proc/self/maps").read_text()


@pytest.mark.skipif("bfloat16" not in OneDnn().dtypes(), reason="this CPU has no bfloat16")
def test_bfloat16_is_as_close_to_float32_as_pytorchs_own():
    model, x = stack().bfloat16(), torch.randn(40, 64).bfloat16()
    assert steps(fast := optimize(model), x) == "[linear+gelu linear layer_norm]"
    with torch.no_grad():
        ours, theirs, exact = fast(x), model(x), copy.deepcopy(model).float()(x.float())
    assert ours.dtype is torch.bfloat16
    assert (ours - exact).abs().max() <= 2 * (theirs - exact).abs().max()


@pytest.fixture
def recorded(tmp_path):
    model = trained(Maps(16))
    inputs = [torch.randn(1, 3, 40, width) for width in range(33, 39)]
    with pc.record(path := tmp_path / "run.jsonl"), torch.no_grad():
        list(map(optimize(model), inputs))
    pc.set_default(pc.PrimitiveCache(size=256))
    return path, model, inputs


def test_a_warm_start_builds_the_plans_before_the_model_exists(recorded):
    path, model, inputs = recorded
    assert pc.warm(path) == 6
    before, fast = pc.stats(), optimize(model)
    for x in inputs:
        compare(fast, model, x, ours=5)
    assert (pc.stats().misses, pc.stats().hits) == (before.misses, 6)


def test_bench_replays_a_models_plans(recorded):
    output = python(f"""
        from primitive_cache.bench.cli import main
        main(["bench", {str(recorded[0])!r}, "--policy", "lru", "--size", "4", "--json"])
    """)
    rows = json.loads(output.stdout)
    assert {(row["mode"], row["misses"], row["unbuilt_lookups"]) for row in rows} == {
        ("live", 6, 0)
    }


def test_a_damaged_graph_in_a_recording_is_passed_over(recorded, tmp_path):
    with torch.no_grad():
        optimize(recorded[1])(recorded[2][0])
    (key,) = map(Key._make, current().slots)
    draw, odd = random.Random(0), (0, -1, 1, 3, 2**31, 2**62, 0.5, None, "#9", "", [], [[]])

    def damaged(value):
        if not isinstance(value, list) or not value:
            return draw.choice(odd)
        at = draw.randrange(len(value))
        return [*value[:at], damaged(value[at]), *value[at + 1 :]]

    writer = Writer(path := tmp_path / "damaged.jsonl", name_of=keys.encode)
    for _ in range(400):
        text = json.dumps(
            (stored := json.loads(key.options[0])) | {"nodes": damaged(stored["nodes"])}
        )
        writer.lookup(key._replace(options=(text, *key.options[1:])))
    writer.close()
    pc.set_default(pc.PrimitiveCache(size=-1))
    with pytest.warns(UserWarning, match="cannot be built here"):
        assert 0 < pc.warm(path) < 200
    assert keys.decode(keys.encode(key)) == key and key.operator == OPERATOR


def test_a_map_that_grows_an_axis_takes_no_bucket():
    class Spread(nn.Sequential):
        def forward(self, x):
            return self[0](x) * self[1].weight[:, None, :, None, None]

    fast = optimize(model := Spread(nn.Conv2d(16, 16, 3), nn.Linear(16, 3)).eval())
    for side in range(9, 14):
        compare(fast, model, torch.randn(2, 16, side, 21), ours=1)


def test_a_model_whose_plans_always_refuse_warns():
    fast = optimize(nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval())
    with pytest.warns(RuntimeWarning, match="because a value is NaN"):
        assert not any(steps(fast, torch.full((2, 4), torch.nan)) for _ in range(4))


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(8, 8)

    def forward(self, x, positions):
        return positions - self.line(x) * positions


def test_what_a_batch_shares_takes_no_primitive_for_each_length():
    fast = optimize(model := Positions().eval())
    for length in range(64, 192):
        poison()
        compare(fast, model, torch.randn(3, length, 8), torch.randn(1, length, 8), ours=1)
    assert pc.stats().misses == 128 and pc.stats().shared_misses < 64


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(8, 8)

    def forward(self, x):
        torch.arange(x.shape[0])[None].t()
        x.new_ones(3)
        return self.line(x) + torch.arange(8)


def test_a_new_tensor_that_nothing_reads_is_not_computed():
    fast, x = optimize(model := Counting().eval()), torch.randn(5, 8)
    compare(fast, model, x, ours=1)
    with torch.no_grad(), torch.profiler.profile() as profile:
        fast(x)
    parents = [(event.name, getattr(event.cpu_parent, "name", "")) for event in profile.events()]
    outermost = [name for name, parent in parents if not parent.startswith("aten::")]
    assert outermost.count("aten::arange") == 1 and "aten::new_ones" not in outermost


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(8, 8)

    def forward(self, x):
        heads = self.line(x).view(1, -1, 2, 4).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads)


def test_a_short_sentence_is_planned_once():
    fast = optimize(model := Attending().eval())
    for length in list(range(2, 17)) * 34:
        compare(fast, model, torch.randn(1, length, 8), ours=1)
    assert pc.stats().misses == 15 and pc.stats().promotions == 0


def test_light_steps_leave_the_thread_count_as_it_was_even_after_a_refusal():
    model = nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.Tanh(), nn.LayerNorm(16)).eval()
    fast, before = optimize(model), library.load().team_size()
    for x in *[torch.randn(3, 4)] * 6, torch.full((3, 4), torch.nan):
        with torch.no_grad():
            assert_same(fast(x), model(x))
        assert library.load().team_size() == torch.get_num_threads() == before
    assert "ran 6 plans" in summary(fast)
