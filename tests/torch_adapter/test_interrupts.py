"""A signal handler's exception reaches the caller from any point, and costs no later plan."""

import contextlib
import signal
import sys

import pytest
import torch
from torch import nn

from primitive_cache.torch import optimize, stats
from support import python
from support.torches import TwoLines, compare

X = torch.linspace(-1, 1, 12).view(3, 4)


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.LogSigmoid()).eval()


@contextlib.contextmanager
def signalled(handler, at):
    """Raise a signal at the start of the `at`-th Python function. Yield the count of those."""
    calls, before = [0], signal.signal(signal.SIGUSR1, handler)

    def count(frame, event, argument):
        if event == "call":
            calls[0] += 1
            if calls[0] == at:
                signal.raise_signal(signal.SIGUSR1)

    try:
        sys.setprofile(count)
        with torch.no_grad():
            yield calls
    finally:
        sys.setprofile(None)
        assert signal.signal(signal.SIGUSR1, before) is handler


def points(fast, count):
    with signalled(print, 0) as calls:
        fast(X)
    return range(20, int(0.98 * calls[0]), -(-calls[0] // count))


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError, RuntimeError])
def test_a_first_call(error):
    def handler(number, frame):
        raise error("from the handler")

    compare(optimize(model := mlp()), model, X, ours=2)
    for at in points(optimize(model), 12):
        fast = optimize(model)
        with pytest.raises(error, match="from the handler"), signalled(handler, at):
            fast(X)
        compare(fast, model, X, ours="[linear+relu linear]")
        assert not stats(fast)["fallbacks"]


def test_a_first_calls_guards_do_not_swallow_it():
    def handler(*arguments):
        raise TimeoutError

    def is_captured():  # Dynamo would trace a profile function that holds the model itself.
        return stats(fast)["captures"]

    def within_guards(frame, event, argument):
        if frame.f_code.co_name == "hold" and is_captured():
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    fast, before = (
        optimize(TwoLines(lambda m, x: m.a(x) if len(x) < 9 else x).eval()),
        signal.signal(signal.SIGUSR1, handler),
    )
    with pytest.raises(TimeoutError), torch.no_grad():
        sys.setprofile(within_guards)
        fast(X)
    signal.signal(signal.SIGUSR1, before)


def test_an_error_within_a_graph_is_not_taken_for_a_kernels():
    def handler(*arguments):
        raise RuntimeError("from the handler")

    model = nn.Sequential(nn.Linear(4, 4), nn.Softsign()).eval()
    compare(fast := optimize(model), model, X, ours=1)
    before = signal.signal(signal.SIGUSR1, handler)

    def within_pytorch(frame, event, argument):
        if frame.f_code.co_name == "softsign":
            sys.setprofile(None)
            signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(RuntimeError, match="from the handler"), torch.no_grad():
        sys.setprofile(within_pytorch)
        fast(X)
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.parametrize("install", [sys.settrace, sys.setprofile])
def test_a_first_call_at_a_debuggers_prompt_costs_no_later_plan(install):
    fast, results = optimize(model := mlp()), []

    def prompt(frame, event, argument):
        install(None)
        results.append(fast(X))

    with torch.no_grad():
        install(prompt)
        mlp()
        torch.testing.assert_close(results, [model(X)])
    compare(fast, model, X, ours="[linear+relu linear]")


def test_a_handler_that_returns_may_call_the_model():
    compare(optimize(model := mlp()), model, X, ours=2)
    for at in points(optimize(model), 8):
        fast, results = optimize(model), []
        with signalled(lambda *_, fast=fast, results=results: results.append(fast(X)), at):
            results.append(fast(X))
        torch.testing.assert_close(results, [model(X)] * 2)
        compare(fast, model, X, ours="[linear+relu linear]")


def test_ctrl_c_while_dynamo_is_imported():
    python("""
        import signal, pytest, torch
        from torch import nn
        from primitive_cache.torch import optimize
        from support.torches import compare

        def press(event, arguments):
            if event == "import" and arguments[0].startswith("torch._dynamo.variables") and not pressed:
                pressed.append(signal.raise_signal(signal.SIGINT))

        pressed, model = [], nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(press)
        with pytest.raises(KeyboardInterrupt):
            optimize(model)
        compare(optimize(model), model, torch.ones(2, 4), ours="[linear+relu]")
    """)


def test_a_fork_at_any_point_of_a_loaded_models_first_call():
    python("""
        import pickle, time, torch
        from torch import nn
        from primitive_cache.torch import capture, optimize, report, stats

        torch.set_num_threads(1)
        model = optimize(nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval(), fuse=False)
        capture.install(model, vars(model)["_primitive_cache_summary"], "")  # As loading does.
        assert "torch._dynamo" not in sys.modules
        answer = torch.no_grad()(lambda: model(torch.ones(2, 4)))
        (thread := threading.Thread(target=answer)).start()
        children = []
        while thread.is_alive() and len(children) < 8:
            if not (child := os.fork()):
                answer()
                os._exit(not stats(model)["plans"])
            children.append(child)
            time.sleep(0.002)
        assert children and not any(os.waitpid(child, 0)[1] for child in children)
    """)
