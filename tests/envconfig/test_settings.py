import re

import pytest

from primitive_cache.envconfig import cache_settings, library_settings
from primitive_cache.errors import ConfigError
from support import python


@pytest.mark.parametrize(
    ("variables", "field", "expected"),
    [
        ({}, "size", "auto"),
        ({}, "policy", "adaptive"),
        ({"PRIMITIVE_CACHE_SIZE": " 64 "}, "size", 64),
        ({"primitive_cache_size": "AUTO", "MXNET_MKLDNN_CACHE_NUM": "5"}, "size", "auto"),
        ({"PRIMITIVE_CACHE_SIZE": "  ", "MXNET_MKLDNN_CACHE_NUM": "-1"}, "size", -1),
        ({"MXNET_MKLDNN_CACHE_SIZE": "7"}, "size", 7),
        ({"MXNET_ONEDNN_CACHE_NUM": "0"}, "size", 0),
        ({"MXNET_MKLDNN_CACHE_ENABLED": "0"}, "enabled", False),
        ({"PRIMITIVE_CACHE_ENABLED": " False"}, "enabled", False),
        ({"PRIMITIVE_CACHE_ENABLED": ""}, "enabled", True),
        ({"PRIMITIVE_CACHE_POLICY": " Clear_All "}, "policy", "clear-all"),
        ({"PRIMITIVE_CACHE_MAX_BYTES": "256 mib"}, "max_bytes", 256 << 20),
        ({"PRIMITIVE_CACHE_MAX_BYTES": "1.5GB"}, "max_bytes", 1_500_000_000),
        ({"PRIMITIVE_CACHE_RECORD": "null"}, "record", "null"),
        ({"SIZE": "3", "POLICY": "none"}, "size", "auto"),
    ],
)
def test_values(monkeypatch, variables, field, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert getattr(cache_settings(), field) == expected


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("PRIMITIVE_CACHE_SIZE", "-2", "auto"),
        ("MXNET_ONEDNN_CACHE_NUM", "many", "-1"),
        ("PRIMITIVE_CACHE_SIZE", "1.5", "entries"),
        ("MXNET_MKLDNN_CACHE_ENABLED", "maybe", "true or false"),
        ("PRIMITIVE_CACHE_POLICY", "best", "evict-one"),
        ("PRIMITIVE_CACHE_MAX_BYTES", "1,5GB", "256MiB"),
        ("PRIMITIVE_CACHE_MAX_BYTES", "0", "positive"),
        ("PRIMITIVE_CACHE_KEEP_ONEDNN_CACHE", "2", "true or false"),
    ],
)
def test_a_bad_value_names_the_variable_the_value_and_what_is_allowed(
    monkeypatch, name, value, allowed
):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=f"{name}='{re.escape(value)}'.*{allowed}"):
        cache_settings(), library_settings()


def test_only_the_default_cache_reads_them():
    python(
        "assert (pc.stats().size, pc.PrimitiveCache().stats().size) == (3, 256)",
        PRIMITIVE_CACHE_SIZE="3",
    )
    python("pc.relu(rand(3)); assert pc.stats().entries == 0", PRIMITIVE_CACHE_ENABLED="off")


@pytest.mark.parametrize(
    "code",
    ["pc.relu(rand(3)); pc.stats()", "import primitive_cache.bench.cli as c; c.main(['info'])"],
)
def test_an_unknown_variable_gets_one_warning_with_the_nearest_real_one(code):
    typos = {"MAXBYTES": "MAX_BYTES", "POLCY": "POLICY", "CAPACITY": "SIZE", "ENABLE": "ENABLED"}
    given = {f"PRIMITIVE_CACHE_{name}": "1" for name in (*typos, "size")}
    lines = python(code, **given, ONEDNN_PRIMITIVE_CACHE_CAPACITY="1").stderr.splitlines()
    assert [tuple(re.findall(r"PRIMITIVE_CACHE_(\w+)", line)) for line in lines] == [*typos.items()]
