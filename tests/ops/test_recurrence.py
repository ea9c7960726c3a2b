"""LSTM and GRU layers, beside their formulas in float64 and beside PyTorch."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import primitive_cache as pc
from primitive_cache.bench.replay.devices import Cpu
from primitive_cache.caching.context import current
from primitive_cache.ir.key import Key
from primitive_cache.recordings import keys

GATES = {pc.LSTM: 4, pc.GRU: 3}
both_kinds = pytest.mark.parametrize("kind", GATES)


def normal(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape, "float32")


def weights_for(kind, inputs, hidden, layers=1, ends=("",), has_bias=True):
    rows, found = GATES[kind] * hidden, {}
    for layer in range(layers):
        shapes = {
            "weight_ih": (rows, len(ends) * hidden if layer else inputs),
            "weight_hh": (rows, hidden),
        }
        shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if has_bias else {}
        for end in ends:
            for name, shape in shapes.items():
                found[f"{name}_l{layer}{end}"] = normal(*shape, seed=len(found)) / shape[-1] ** 0.5
    return found


def sigmoid(x):
    return 0.5 + np.tanh(x / 2) / 2


def step(kind, given, recurring, h, c):
    if kind is pc.LSTM:
        i, f, g, o = np.split(given + recurring, 4, -1)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c
    (r, z, n), (hr, hz, hn) = np.split(given, 3, -1), np.split(recurring, 3, -1)
    z = sigmoid(z + hz)
    return (1 - z) * np.tanh(n + sigmoid(r + hr) * hn) + z * h, c


def expected(kind, weights, x, states, ends=("",)):
    x, states = x.astype(float), np.array(states, float)
    for layer in range(states.shape[1] // len(ends)):
        parts = []
        for side, end in enumerate(ends):
            w, u, a, b = (
                weights.get(f"{name}_l{layer}{end}", 0)
                for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            )
            own, outputs = states[:, layer * len(ends) + side], []
            for row in x[:: -1 if side else 1]:
                own[:] = step(kind, row @ w.T + a, own[0] @ u.T + b, *own)
                outputs.append(own[0].copy())
            parts.append(outputs[:: -1 if side else 1])
        x = np.concatenate(parts, -1)
    return x, states


def assert_close(result, wanted):
    np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=2e-5)


@both_kinds
@settings(max_examples=25)
@given(
    st.integers(1, 40) | st.integers(250, 600),
    st.integers(1, 19),
    st.tuples(st.integers(1, 70), st.integers(1, 70), st.integers(1, 3)),
    st.tuples(*[st.booleans()] * 3),
)
def test_any_stack_gives_its_formula(kind, length, batch, sizes, flags):
    (inputs, hidden, layers), (is_both_ways, has_bias, batch_first) = sizes, flags
    ends = ("", "_reverse")[: 1 + is_both_ways]
    weights = weights_for(kind, inputs, hidden, layers, ends, has_bias)
    x, states = normal(length, batch, inputs), normal(2, layers * len(ends), batch, hidden)
    first = states.copy()
    y, last = kind(weights, batch_first=batch_first)(
        x.swapaxes(0, int(batch_first)), tuple(first) if kind is pc.LSTM else first[0]
    )
    wanted, after = expected(kind, weights, x, states, ends)
    assert_close(y.swapaxes(0, int(batch_first)), wanted)
    assert_close(last, after if kind is pc.LSTM else after[0])
    np.testing.assert_array_equal(first, states)


@both_kinds
def test_pytorchs_state_dict_gives_pytorchs_answers_with_and_without_a_batch(kind):
    torch = pytest.importorskip("torch")
    theirs = getattr(torch.nn, kind.__name__)(5, 7, 2, bidirectional=True, batch_first=True)
    ours = kind(theirs.state_dict(), batch_first=True)
    for x in (normal(3, 11, 5), normal(11, 5), normal(3, 11, 10)[::-1, :, ::2], normal(0, 4, 5)):
        with torch.no_grad():
            y, last = theirs(torch.from_numpy(x.copy()))
        for result, wanted in zip(ours(x), (y.numpy(), torch.stack([*last]).numpy()), strict=True):
            assert_close(result, wanted)


@both_kinds
def test_a_new_length_creates_nothing(kind):
    layer = kind(weights_for(kind, 8, 8, 2))
    layer(normal(5, 2, 8))
    made = pc.stats().shared_misses
    for length in range(1, 700, 13):
        layer(normal(length, 2, 8))
    assert pc.stats().shared_misses == made > 0 and pc.stats().misses == 55


def test_a_few_wide_rows_run_on_the_gemm_beside_other_batches():
    layer = pc.LSTM(weights := weights_for(pc.LSTM, 260, 256))
    for batch in (1, 2, 4, 3, 1, 2):
        x, states = normal(21, batch, 260), np.zeros((2, 1, batch, 256))
        assert_close(layer(x)[0], expected(pc.LSTM, weights, x, states)[0])
    links = [part.value for part in current().parts.by_key.values() if hasattr(part.value, "most")]
    assert len(links) == 4
    assert all("brg" not in links[at].plans[16].implementation for at in (1, 3))


@both_kinds
@pytest.mark.parametrize("value", [np.nan, np.inf, -1e30])
def test_nan_and_infinity_spread_as_in_the_formula(kind, value):
    weights, x = weights_for(kind, 4, 20), normal(9, 17, 4)
    x[5, 3, 1] = value
    with np.errstate(all="ignore"):
        assert_close(kind(weights)(x)[0], expected(kind, weights, x, np.zeros((2, 1, 17, 20)))[0])


@both_kinds
def test_copies_and_threads_answer_alike_and_the_weights_are_its_own(kind):
    layer, x = kind(weights := weights_for(kind, 6, 9, 2, ("", "_reverse"))), normal(37, 3, 6)
    y = layer(x)[0]
    weights["weight_hh_l0"] *= 2
    others = [layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))] * 8
    with ThreadPoolExecutor(4) as pool:
        for result, _ in pool.map(lambda other: other(x), others):
            assert_close(result, y)
    assert repr(others[2]).endswith("6 to 9, num_layers=2, bidirectional=True, batch_first=False>")


def test_a_recording_warms_and_replays_it_and_attention(tmp_path):
    layer, x = pc.GRU(weights_for(pc.GRU, 4, 4)), normal(9, 2, 4)
    with pc.record(path := tmp_path / "run.jsonl"):
        layer(x), pc.scaled_dot_product_attention(x, x, x)
    for key in list(current().slots):
        (device := Cpu()).prepare(built := device.decode(keys.encode(Key._make(key)))())
        device.run(built)
    pc.set_default(pc.PrimitiveCache())
    assert pc.warm(path) == 2
    layer(x)
    assert pc.stats().hits == 1


GOOD = weights_for(pc.LSTM, 3, 5)
STATE = normal(1, 2, 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pc.LSTM(list(GOOD.values())), "must map names"),
        (lambda: pc.LSTM({}), "lacks weight_ih_l0"),
        (lambda: pc.GRU(GOOD), r"weight_ih_l0 must have shape \(15, 3\)"),
        (lambda: pc.LSTM(GOOD | {"weight_hr_l0": STATE}), "has weight_hr_l0"),
        (lambda: pc.LSTM(GOOD | {"bias_hh_l0": np.zeros(20)}), "bias_hh_l0 has dtype float64"),
        (lambda: pc.LSTM(GOOD)(normal(4, 2, 5)), "3 features"),
        (lambda: pc.LSTM(GOOD)(normal(0, 2, 3)), "length of 0"),
        (lambda: pc.LSTM(GOOD)(normal(4, 2, 3), STATE), "must be a pair"),
        (lambda: pc.LSTM(GOOD)(normal(4, 3, 3), (STATE, STATE)), r"hx\[0\] must have shape"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
