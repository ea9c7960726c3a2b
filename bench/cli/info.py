"""Show the cache's settings, the oneDNN in use and the GPU."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from importlib import metadata
from typing import Any

from primitive_cache.backends.cuda import backend as cuda
from primitive_cache.backends.lookup import BACKENDS
from primitive_cache.backends.onednn.binding import library
from primitive_cache.bench import text
from primitive_cache.bench.cli import arguments
from primitive_cache.bench.cli.arguments import AddArgument
from primitive_cache.bench.cli.output import show
from primitive_cache.caching.cache import PrimitiveCache
from primitive_cache.envconfig import cache_settings
from primitive_cache.errors import UnsupportedError
from primitive_cache.ir.key import CPU
from primitive_cache.policies import registry
from primitive_cache.recordings import folder


def _onednn() -> dict[str, Any]:
    try:
        lib = library.load()
    except ImportError as error:
        return {"available": False, "reason": str(error)}
    return {
        "available": True,
        "version": ".".join(map(str, lib.version)),
        "path": lib.path,
        "isa": lib.isa,
        "runtime": lib.runtime,
        "threads": lib.team_size(),
        "dtypes": list(BACKENDS[CPU].dtypes()),
        "own_cache_capacity": lib.own_cache_capacity,
    }


def _cuda() -> dict[str, Any]:
    try:
        return {"available": True, "gpus": cuda.gpus()}
    except UnsupportedError as error:
        return {"available": False, "reason": str(error)}


def _folder() -> dict[str, Any] | None:
    if (kept := folder.configured()) is None:
        return None
    files = [] if (problem := kept.obstacle()) else kept.files()
    return {
        "path": str(kept.path),
        "captures": sum(path.suffix == folder.CAPTURE for path, _ in files),
        "bytes": sum(status.st_size for _, status in files),
        "max_bytes": kept.max_bytes,
        "problem": problem or None,
    }


def _held(kept: dict[str, Any]) -> str:
    if kept["problem"]:
        return f"{kept['path']} is not used, because it {kept['problem']}"
    used, most = (text.mebibytes(kept[name]) for name in ("bytes", "max_bytes"))
    return f"{kept['path']} holds {kept['captures']} captures, in {used} of at most {most}"


def gather() -> dict[str, Any]:
    # Not the default cache itself: making that would start the user's recording.
    settings = cache_settings()
    stats = PrimitiveCache(**settings.arguments).stats()
    return {
        "version": metadata.version("primitive-cache"),
        "cache": settings.model_dump() | {"present_size": stats.size, "max_bytes": stats.max_bytes},
        "folder": _folder(),
        "policies": registry.names(),
        "onednn": _onednn(),
        "cuda": _cuda(),
    }


def lines(facts: dict[str, Any]) -> list[str]:
    cache, dnnl, gpu = facts["cache"], facts["onednn"], facts["cuda"]
    size = f"auto (now {cache['present_size']})" if cache["size"] == "auto" else cache["size"]
    limit = "" if cache["max_bytes"] is None else f", at most {text.mebibytes(cache['max_bytes'])}"
    shown = {
        "version": facts["version"],
        "cache": f"policy {cache['policy']}, size {size}{limit}" if cache["enabled"] else "off",
        **{name: cache[name] for name in ("record", "profile", "warm") if cache[name]},
        **({"folder": _held(facts["folder"])} if facts["folder"] else {}),
        "policies": ", ".join(facts["policies"]),
    }
    if dnnl["available"]:
        capacity = dnnl["own_cache_capacity"]
        shown |= {
            "oneDNN": f"{dnnl['version']} at {dnnl['path']}",
            "its own cache": f"on, capacity {capacity}" if capacity else "off (capacity 0)",
            "CPU": f"{dnnl['isa']}, {dnnl['threads']} threads ({dnnl['runtime']})",
            "dtypes": ", ".join(dnnl["dtypes"]),
        }
    else:
        shown["oneDNN"] = f"not usable: {' '.join(dnnl['reason'].split())}"
    shown["GPU"] = "; ".join(gpu["gpus"]) if gpu["available"] else f"none usable: {gpu['reason']}"
    return [f"{name:<14} {value}" for name, value in shown.items()]


def add_arguments(add: AddArgument) -> None:
    arguments.add_json(add)


def run(a: Namespace) -> int:
    with redirect_stdout(sys.stderr):  # A user's policy may print.
        facts = gather()
    if a.json:
        print(json.dumps(facts, indent=2))
    else:
        show(lines(facts))
    return 0
