"""Helpers that tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def shared(relative):
    """Return a file of the data that may lie beside the checkout, or skip the test."""
    path = ROOT.parent / "shared" / "data" / relative
    if not path.exists():
        pytest.skip(f"../shared/data/{relative} is absent; it is no part of the project")
    return path


def python(code, *, timeout=120, status=0, cwd=None, **variables):
    """Run code in a new interpreter, where a crash or hang is a failed test and no more."""
    prelude = (
        "import os, sys, threading, numpy as np, primitive_cache as pc\n"
        "rand = lambda *shape: np.random.default_rng(0).standard_normal(shape, np.float32)\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": str(ROOT / "tests"), **variables},
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
    )
    assert done.returncode == status, f"status {done.returncode}\n{done.stdout}{done.stderr}"
    return done
