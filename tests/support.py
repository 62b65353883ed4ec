"""Inputs and assertions that several test files use."""

import concurrent.futures
import os
import pathlib
import re
import subprocess
import sys

import jax
import ml_dtypes
import numpy as np
import pytest

from tests import oracle
from tests.oracle import BF16

ROOT = pathlib.Path(__file__).parents[1]
HAS_TRITON = jax.__version_info__ < (0, 12, 2) and os.environ.get("JAXQ_TRITON") != "off"
KERNEL_BACKENDS = ("triton", "mosaic") if HAS_TRITON else ("mosaic",)
every_backend = pytest.mark.parametrize("backend", ["xla", "triton", "mosaic"])
# Others have their elements, blocks and scales, so only a GPU has the time for these in every sweep.
_REPEATED = "fp8_e5m2", "mxfp8", "nvfp4_16x16", "mxfp6_e3m2", "int4_1x128"


def yardstick_text():
    """The file on which the expected figures of real models were measured. The test is skipped without it."""
    if not (path := pathlib.Path("/usr/share/common-licenses/GPL-3")).exists():
        pytest.skip(f"needs {path}")
    return path


def swept_formats(*quick):
    """With some names, all others are slow."""
    slow = [pytest.mark.slow] if quick else []
    marks = {name: [pytest.mark.gpu] if name in _REPEATED else slow for name in oracle.FORMATS if name not in quick}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=marks.get(name, [])) for name in oracle.FORMATS])


def on_a_gpu_but(values, *everywhere):
    """Parameters of which a CPU takes a few, where the others would repeat them."""
    return [pytest.param(each, marks=() if each in everywhere else pytest.mark.gpu) for each in values]


def whole_bytes(name, length):
    """An even length, or the next that FP6 can pack."""
    return length + length % 4 if "fp6" in name else length


def normal(shape, dtype=BF16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def exactly_summable(shape, seed=0):
    """Values that FP8 holds under a power of two, and whose short sums of products are exact in any order."""
    return np.random.default_rng(seed).choice(np.float32([-7, -3.5, 3.5, 7]), shape)


def every_pattern(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def rmsquant_inputs(shape):
    random, width = np.random.default_rng(0), shape[-1]
    bounds = (np.linspace(-2.9, 3, 15) / np.sqrt(width)).astype(np.float32)
    signs = random.choice(np.int8([-1, 1]), width)
    return normal(shape), normal(width, seed=1), random.permutation(width).astype(np.int32), signs, bounds


def assert_same_bits(got, want):
    """But for a NaN's payload, which XLA changes when it merely moves bf16 on a CPU."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    unsigned = f"u{got.dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (got != got) & (want != want)
    wrong = np.argwhere(np.atleast_1d((got.view(unsigned) != want.view(unsigned)) & ~both_nan))
    if len(wrong):
        first = tuple(map(int, wrong[0]))[: got.ndim]
        raise AssertionError(f"{len(wrong)} of {got.size} differ, first at {first}: {got[first]}, not {want[first]}")


def assert_same_parts(q, want):
    assert_same_bits(q.scales, want.scales)
    assert_same_bits(q.codes, want.codes)
    assert (q.global_scale is None) == (want.global_scale is None)
    if want.global_scale is not None:
        assert_same_bits(q.global_scale, want.global_scale)


def exact_product(x, w, bias=None):
    x, w = (oracle.decode(each) if hasattr(each, "codes") else np.asarray(each).astype(np.float64) for each in (x, w))
    return x @ w.T + (0 if bias is None else np.asarray(bias).astype(np.float64))


def assert_product(got, want, tolerance):
    """Each element is within `tolerance` of the largest result, beyond the rounding of its own type."""
    got = np.asarray(got)
    assert got.shape == want.shape
    info = ml_dtypes.finfo(got.dtype)
    rounding = np.maximum(float(info.eps) * np.abs(want), float(info.smallest_subnormal)) / 2
    np.testing.assert_array_less(np.abs(got.astype(np.float64) - want), rounding + tolerance * np.abs(want).max())


def run_ranks(module, *args):
    """Runs `module` as two processes, each with its rank as the first argument."""
    command, environment = [sys.executable, "-m", module], os.environ | {"JAX_PLATFORMS": "cpu"}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        options = {"cwd": ROOT, "env": environment, "capture_output": True, "text": True, "timeout": 200}
        ranks = list(pool.map(lambda rank: subprocess.run([*command, rank, *map(str, args)], **options), "01"))
    assert not any(each.returncode for each in ranks), "".join(each.stderr for each in ranks)


def run_python(code, **environment):
    """What a program prints in a fresh process."""
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def collectives(hlo):
    """What a compiled program sends between devices: each array's kind of collective and type, sorted."""
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
    found = re.findall(rf"= (.*?) ({kinds})(?:-done)?\(", hlo)
    return sorted(f"{kind} {each}" for types, kind in found for each in re.findall(r"\w+\[[\d,]*\]", types))


def run_sharded(function, *args):
    """The result, and the program's collectives."""
    compiled = jax.jit(function).lower(*args).compile()
    return compiled(*args), collectives(compiled.as_text())
