import subprocess
from enum import IntEnum
from pathlib import Path

import pytest

from primitive_cache.backends.onednn.binding import constants, discovery, library
from support import python


def test_the_constants_are_the_headers(tmp_path):
    lib = library.load()
    include = Path(lib.path).parent.parent / "include"
    if not (include / "dnnl.h").exists():
        pytest.skip(f"there are no headers beside {lib.path}")
    prefixes = {constants.Arg: "DNNL_ARG_", constants.Query: "dnnl_query_"}
    checks = {
        "DNNL_MAX_NDIMS": constants.MAX_NDIMS,
        "DNNL_RUNTIME_DIM_VAL + 1": constants.RUNTIME_DIM_VAL + 1,
        "DNNL_VERSION_MINOR": lib.version[1],
    }
    for kind in vars(constants).values():
        if isinstance(kind, type) and issubclass(kind, IntEnum):
            checks |= {
                prefixes.get(kind, "dnnl_") + name: int(value)
                for name, value in kind.__members__.items()
            }
    source = "#include <dnnl.h>\n" + "".join(
        f'_Static_assert({n} == {v}, "{n}");\n' for n, v in checks.items()
    )
    done = subprocess.run(
        ["gcc", "-fsyntax-only", "-I", include, "-xc", "-"],
        input=source,
        text=True,
        capture_output=True,
    )
    assert len(checks) > 80 and done.returncode == 0, done.stderr


@pytest.mark.parametrize(("keep", "misses", "hits"), [("", 4, 0), ("true", 2, 2)])
def test_our_misses_are_onednns_unless_its_cache_is_kept(keep, misses, hits):
    log = python(
        "for n in (8, 8, 9, 8, 9): pc.relu(rand(n))",
        ONEDNN_VERBOSE="2",
        PRIMITIVE_CACHE_SIZE="1",
        PRIMITIVE_CACHE_KEEP_ONEDNN_CACHE=keep,
    ).stdout
    assert [log.count(word) for word in ("create:cache_miss", "create:cache_hit", ",exec,")] == [
        misses,
        hits,
        5,
    ]


def test_without_a_library_the_cache_and_the_simulator_still_work():
    done = python(
        """
        from primitive_cache.backends.onednn.binding import discovery
        from primitive_cache.bench.cli import main
        discovery._candidates = lambda prefix: ["/nowhere/libdnnl.so.3"]
        assert pc.stats().entries == 0
        assert main("bench loop --simulate --limit 99".split()) == main(["info"]) == 0
        assert main(["bench"]) == 2
        pc.relu(rand(3))
    """,
        status=1,
        PRIMITIVE_CACHE_LIBDNNL="",
    )
    assert done.stderr.count("pip install onednn-cpu-gomp") == 2 and "not usable" in done.stdout


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("int other;", "not oneDNN"),
        ("int v[8] = {2, 7}; int* dnnl_version() { return v; }", r"oneDNN 2\.7, and 3\.x"),
        ("int v[8] = {3, 9, 0, 0, 0, 0, 16}; int* dnnl_version() { return v; }", "CPU runtime"),
    ],
)
def test_a_wrong_library_is_refused(tmp_path, source, message):
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "lib.so"],
        input=source,
        text=True,
        check=True,
    )
    with pytest.raises(ImportError, match=f"PRIMITIVE_CACHE_LIBDNNL=.*{message}"):
        discovery.find(str(tmp_path / "lib.so"), None)


def test_a_stale_libstdcxx_is_explained():
    assert "LD_PRELOAD" in discovery._explain("version `CXXABI_1.3.15' not found")


CHURN = {
    "image widths": "pc.conv2d(np.ones((1, 3, 8, 200 + 5 * n), 'f4'), rand(16, 3, 3, 3))",
    "image sides": "pc.conv2d(np.ones((1, 16, 30 + n % 40, 30 + n // 40), 'f4'), rand(16, 16, 3, 3), padding=1)",
    "lengths and batches": "pc.conv1d(np.ones((1 + n % 3, 100, 100 + n // 3), 'f4'), rand(32, 100, 3))",
    "transposed": "pc.conv_transpose1d(np.ones((1, 16, 5 + n), 'f4'), rand(16, 16, 3), stride=2)",
}


@pytest.mark.parametrize("call", CHURN.values(), ids=CHURN)
def test_evicted_primitives_leave_no_code_behind(call):
    """Generated code is the only executable memory without a file, so it can be counted exactly."""
    python(f"""
        def code_bytes():
            maps = [line.split() for line in open("/proc/self/maps")]
            spans = [m[0].split("-") for m in maps if "x" in m[1] and len(m) == 5]
            return sum(int(end, 16) - int(start, 16) for start, end in spans)
        pc.set_default(cache := pc.PrimitiveCache(size=16))
        left = []
        for shapes in (range(0, 400, 9), range(400)):
            for n in shapes:
                {call}
            full = code_bytes()
            cache.clear()
            left.append(code_bytes())
        assert full > left[1] == left[0], (full, left)
    """)


def test_a_frameworks_math_mode_does_not_lower_our_precision():
    variables = {"ONEDNN_DEFAULT_FPMATH_MODE": "BF16", "ONEDNN_VERBOSE": "1"}
    log = python("pc.linear(rand(64, 64), rand(64, 64))", **variables).stdout
    assert "exec,cpu" in log and "attr-fpmath:bf16" not in log
