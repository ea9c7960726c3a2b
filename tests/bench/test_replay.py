import numpy as np
import pytest

import primitive_cache as pc
from primitive_cache.bench.cli import main
from primitive_cache.bench.replay import live, rebuild
from primitive_cache.bench.replay.devices import Cpu
from primitive_cache.bench.report import ranking
from primitive_cache.bench.results import Setup
from primitive_cache.bench.streams import catalog, readers
from primitive_cache.bench.streams.log_line import LogLine
from primitive_cache.bench.streams.readers import verbose
from primitive_cache.bench.streams.stream import family
from support import python
from support.logs import PREFIX, log


def replay(stream):
    return live.replay(stream, Setup("lru", 8), "cpu", lambda count: None)


@pytest.mark.parametrize("name", catalog.REAL)
def test_every_kind_of_primitive_in_the_real_streams_is_rebuilt(name):
    device, names = Cpu(), catalog.load(name).names
    for key in {*{family(key): key for key in names}.values(), *names[:: len(names) // 40]}:
        device.prepare(built := device.decode(key)())
        device.run(built)
        assert family(key)[0] in built.plan.implementation


def test_onednn_itself_logs_the_same_problems_again():
    done = python(
        """
        from primitive_cache.bench.streams import catalog
        from primitive_cache.bench.replay import devices
        for name in catalog.REAL:
            for key in catalog.load(name, 400).names[::3]:
                print("wanted", key, flush=True)
                devices.Cpu().decode(key)()
    """,
        ONEDNN_VERBOSE="2",
    )
    assert done.stdout.count("wanted ") > 20
    for part in done.stdout.split("wanted ")[1:]:
        wanted, made = part.partition("\n")[0].split(","), verbose.events(part)[0][-1][2].split(",")
        assert (made[1], made[3], made[7]) == (wanted[1], wanted[3], wanted[7])


def test_what_cannot_be_rebuilt_is_counted(tmp_path):
    strange = (
        f"{PREFIX}create:cache_miss,cpu,rnn,ref,forward_inference,src:f32::blocked:a::f0,,,l1t2,1\n"
    )
    (path := tmp_path / "log").write_text(log([8, 10**11, 8]) + strange * 2)
    row = replay(readers.read(path))
    assert (row.misses, row.unbuilt_lookups) == (3, 3)
    assert "3 of 5 lookups could not be rebuilt" in ranking.unbuilt([row])[0]
    assert row.unbuilt == {
        "reorder: it is larger than 2 GiB": 1,
        "rnn: replay does not know 'rnn'": 2,
    }


def test_our_own_recordings_are_replayed(tmp_path):
    x = np.ones((2, 3, 9, 9), np.float32)
    with pc.record(path := tmp_path / "run"):
        pc.cat([pc.interpolate(pc.Conv2d(x[:, :, :3, :3])(x), 5)] * 2)
    row = replay(readers.read(path))
    assert (row.lookups, row.unbuilt_lookups) == (3, 0)


def test_reading_a_keys_text_is_not_timed(monkeypatch):
    """The clock is a counter here, which only the decoding moves by much."""
    clock, decode = [0.0], Cpu.decode

    def slow_decode(self, name):
        clock[0] += 1000
        return decode(self, name)

    monkeypatch.setattr(Cpu, "decode", slow_decode)
    monkeypatch.setattr(
        live, "perf_counter", lambda: clock.__setitem__(0, clock[0] + 1) or clock[0]
    )
    row = replay(catalog.load("loop", 20))
    assert row.creation_seconds == row.misses == 20 and row.total_seconds < 1000


def test_keys_whose_data_does_not_fit_are_counted_and_passed_over(tmp_path):
    with pc.record(path := tmp_path / "run"):
        x = np.ones((1, 1, 7), np.float32)
        (
            pc.interpolate(x, size=12345, mode="linear"),
            pc.relu(np.ones(54321, np.float32)),
            pc.tanh(x),
        )
    path.write_text(
        path.read_text().replace("[12345,", "[150000000,").replace("[54321]", "[400000000]")
    )
    done = python(
        f"""
        import psutil, resource
        from primitive_cache.bench.cli import main
        pc.relu(rand(1))
        limit = psutil.Process().memory_info().data + (300 << 20)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        sys.exit(main(["bench", {str(path)!r}, "--policy", "off"]))
    """
    )
    assert "2 of 3 lookups could not be rebuilt" in done.stderr and "MiB" in done.stderr


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("scratchpad_mode:user;", "attr-scratchpad:user "),
        (
            "post_ops:'eltwise_relu:0.5;eltwise_tanh;';",
            "attr-post-ops:eltwise_relu:0.5+eltwise_tanh",
        ),
    ],
)
def test_attributes_as_1x_spells_them(old, new):
    memory = " ".join(f"{role}_f32::blocked:ab:f0" for role in ("src", "wei", "dst"))
    line = "cpu,inner_product,gemm:jit,forward_inference," + memory + ",{},,mb2ic8oc8"
    lines = [LogLine.parse(line.format(attributes)) for attributes in (old, new)]
    assert lines[0].settings() == lines[1].settings() != {}
    assert rebuild.decode(lines[0])()[0].implementation.startswith("inner_product")


def test_a_run_time_size_is_named_as_the_reason(tmp_path, capsys):
    text = log([8]).replace("reorder", "matmul").replace(",,8,", ",,*x64:64x128,")
    (path := tmp_path / "log").write_text(text)
    assert main(["bench", str(path)]) == 2 and "run-time size" in capsys.readouterr().err
