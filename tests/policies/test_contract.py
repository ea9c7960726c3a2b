"""What holds for every policy."""

import inspect
import json
from collections import OrderedDict

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from primitive_cache import PrimitiveCache
from primitive_cache.bench import simulate
from primitive_cache.policies import Policy, registry
from support import python

IMPORT = "from primitive_cache.policies import Policy"
SIZES = st.sampled_from([0, 1, 2, 3, 7, 20, -1, "auto"])


class Machine(RuleBasedStateMachine):
    policy = ""

    @initialize(size=SIZES, max_bytes=st.sampled_from([None, 1, 50, 300]))
    def start(self, size, max_bytes):
        policy, self.sizes, self.lookups, self.victims = registry.create(self.policy), {}, 0, 0
        choose = policy.evict

        def evict():
            victims = choose()
            assert victims and all(victim.key in self.cache for victim in victims)
            self.victims += len(victims)
            return victims

        policy.evict = evict
        self.cache = PrimitiveCache(size=size, max_bytes=max_bytes, policy=policy)

    @rule(
        keys=st.lists(st.integers(0, 40), max_size=30),
        nbytes=st.integers(0, 60),
        cost=st.sampled_from([0, 1e-4, 1, 1e3]),
        repeats=st.sampled_from([1, 1, 2, 30]),
    )
    def look_up(self, keys, nbytes, cost, repeats):
        for key in keys * repeats:
            hits, was_cached = self.cache.stats().hits, key in self.cache
            assert (
                self.cache.get_or_create(
                    key, lambda key=key: -key, nbytes=nbytes, cost_seconds=cost
                )
                == -key
            )
            assert self.cache.stats().hits == hits + was_cached
            self.sizes[key] = self.sizes[key] if was_cached else nbytes
            self.lookups += 1

    @rule(size=SIZES)
    def resize(self, size):
        self.cache.resize(size)

    @rule(key=st.integers(0, 40))
    def discard(self, key):
        was_cached = key in self.cache
        assert self.cache.discard(key) == was_cached and key not in self.cache

    @rule()
    def clear(self):
        self.cache.clear()
        assert not len(self.cache)

    @invariant()
    def bounds_hold_and_counters_add_up(self):
        s, held = self.cache.stats(), [key for key in self.sizes if key in self.cache]
        assert s.entries == len(self.cache) == len(held) and (s.size < 0 or s.entries <= s.size)
        assert s.nbytes == sum(self.sizes[key] for key in held) <= (s.max_bytes or s.nbytes)
        assert {e.key: e.nbytes for e in self.cache.entries()} == {k: self.sizes[k] for k in held}
        assert s.hits + s.misses == self.lookups
        assert self.victims <= s.evictions <= s.misses - s.entries


@pytest.mark.parametrize("name", registry.names())
def test_stateful(name):
    machine = type("Machine", (Machine,), {"policy": name})
    run_state_machine_as_test(machine, settings=settings(max_examples=40, stateful_step_count=20))


class Oldest(Policy):
    def __init__(self):
        self.order = OrderedDict()

    def on_insert(self, entry):
        self.order[entry] = None

    def on_remove(self, entry):
        del self.order[entry]

    def evict(self):
        return (self.order.popitem(last=False)[0],)


def test_the_benchmark_takes_an_instance():
    row = simulate("zipf", policy=Oldest(), size=50)
    assert (row["policy"], row["misses"]) == (
        "Oldest",
        simulate("zipf", policy="fifo", size=50)["misses"],
    )


def test_an_instance_serves_one_cache():
    PrimitiveCache(policy=(policy := Oldest()))
    with pytest.raises(ValueError, match="already serves"):
        PrimitiveCache(policy=policy)


@pytest.mark.parametrize("answer", [(), None, ["stranger"]])
def test_a_faulty_policy_is_named_and_the_bound_holds(answer):
    cache = PrimitiveCache(
        size=1, policy=type("Faulty", (Oldest,), {"evict": lambda self: answer})()
    )
    cache.get_or_create(1, int)
    with pytest.raises(RuntimeError, match=r"Faulty\.evict"):
        cache.get_or_create(2, int)
    assert (len(cache), cache.get_or_create(1, str)) == (1, 0)


def test_an_entry_point_serves_the_variable_and_the_benchmark(tmp_path):
    (tmp_path / "plugin.py").write_text(
        "from primitive_cache.policies.lru import LeastRecentlyUsed as Mine"
    )
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[primitive_cache.policies]\nmine = plugin:Mine\n")
    done = python(
        """
        from primitive_cache.bench.cli import main
        pc.stats()
        sys.exit(main("bench loop --limit 50 --size 4 --policy mine --json".split()))
    """,
        PYTHONPATH=str(tmp_path),
        PRIMITIVE_CACHE_POLICY="Mine",
    )
    assert '"policy": "mine"' in done.stdout


def test_a_class_in_the_working_folder_serves_the_variable_and_the_benchmark(tmp_path):
    (tmp_path / "trial.py").write_text(
        f"from collections import OrderedDict\n{IMPORT}\n{inspect.getsource(Oldest)}"
    )
    done = python(
        """
        sys.path.remove("")
        before = sys.path.copy()
        pc.stats()
        assert sys.modules["trial"] and sys.path == before
        from primitive_cache.bench.cli import main
        sys.exit(main("bench zipf --limit 99 --size 4 --policy trial:Oldest --policy fifo --json".split()))
    """,
        cwd=tmp_path,
        PRIMITIVE_CACHE_POLICY="trial:Oldest",
    )
    _, mine, fifo, _ = json.loads(done.stdout)
    assert (mine["policy"], mine["misses"]) == ("trial:Oldest", fifo["misses"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nowhere:Mine", "No module named"),
        ("json:Mine", "no attribute"),
        ("builtins:dict", "not a subclass"),
        (":", "failed to load"),
    ],
)
def test_a_class_that_does_not_load_is_named_with_the_cause(name, message):
    with pytest.raises(ValueError, match=f"policy '{name}'.*{message}"):
        PrimitiveCache(policy=name)


@pytest.mark.parametrize("answer", [(), ["stranger"]])
def test_a_faulty_policy_cannot_keep_a_cache_above_its_new_size(answer):
    cache = PrimitiveCache(policy=type("Faulty", (Oldest,), {"evict": lambda self: answer})())
    for key in range(5):
        cache.get_or_create(key, int)
    with pytest.raises(RuntimeError, match=r"Faulty\.evict"):
        cache.resize(2)
    assert len(cache) <= cache.stats().size == 2


@pytest.mark.parametrize("name", registry.BUILT_IN)
@pytest.mark.parametrize("where", ["subclass", "mixin", "instance"])
def test_an_on_hit_of_the_users_is_called_over_any_of_our_policies(name, where):
    ours, seen = registry.create(name), []

    def on_hit(self, entry):
        seen.append(entry.key)
        type(ours).on_hit(self, entry)

    mixin = type("Mixin", (), {"on_hit": on_hit})
    kind = {
        "subclass": type("Mine", (type(ours),), {"on_hit": on_hit}),
        "mixin": type("Mine", (mixin, type(ours)), {}),
        "instance": type(ours),
    }[where]
    policy = kind(*ours._made_with[0])
    if where == "instance":
        policy.on_hit = on_hit.__get__(policy)
    cache = PrimitiveCache(size=4, policy=policy)
    for key in "abbabc":
        cache.get_or_create(key, int)
    assert seen == ["b", "a", "b"]
