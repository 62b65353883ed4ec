"""`jaxq check`: the main ops on this machine's device, against their references on the CPU."""

import dataclasses
import functools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import typer

import jaxq
from jaxq.cli.console import UsageError, output, table, track
from jaxq.cli.options import AsJson

_SHAPE = (256, 2048)
_TIMED_CALLS = 5


@dataclasses.dataclass(frozen=True)
class Case:
    """`op(*arguments, backend=...)`. Its error is a share of the elements or, for a product, of the largest one."""

    name: str
    op: Callable[..., object]
    arguments: tuple[object, ...]
    tolerance: float = 0.0
    is_product: bool = False


class Result(TypedDict):
    op: str
    backend: str
    error: float
    tolerance: float
    microseconds: float
    ok: bool


def check(as_json: AsJson = False) -> None:
    """Run the main ops on this machine's device and compare each with its reference. Needs no network."""
    try:
        device, _ = jax.local_devices()[0], jax.local_devices(backend="cpu")
    except RuntimeError as error:
        raise UsageError(
            f"JAX cannot start both its default device and the CPU; see JAX_PLATFORMS ({error})"
        ) from error
    cases = track(list(_cases()), "Checking")
    results = [_run(case, device) for case in cases]
    failures = sum(not result["ok"] for result in results)
    if as_json:
        print(json.dumps({"device": device.device_kind, "jax": jax.__version__, "results": results}, indent=2))
    else:
        report = table(["op", "back end"], ["error", "allowed", "time, us", ""])
        for result in results:
            figures = f"{result['error']:.2g}", f"{result['tolerance']:.2g}", f"{result['microseconds']:.0f}"
            report.add_row(result["op"], result["backend"], *figures, "ok" if result["ok"] else "FAILED")
        output.print(report)
        output.print(
            f"{len(results) - failures} of {len(results)} ok on {device.device_kind}, with jax {jax.__version__}."
        )
        if device.platform == "cpu":
            output.print("On a CPU each op is its own reference, so this shows only that it runs.")
    raise typer.Exit(1 if failures else 0)


def _cases() -> Iterator[Case]:
    random = np.random.default_rng(0)
    x, w = (random.standard_normal(_SHAPE).astype(jnp.bfloat16) for _ in range(2))
    width = _SHAPE[1]
    with jax.default_device("cpu"):
        weights = {name: jaxq.quantize(w, name) for name in jaxq.format_names()}
    for name, q in weights.items():
        yield Case(f"quantize {name}", functools.partial(jaxq.quantize, format=name), (x,))
        yield Case(f"dequantize {name}", jaxq.dequantize, (q,))
        yield Case(f"fake_quantize {name}", functools.partial(jaxq.fake_quantize, format=name), (x,))
    yield Case("amax", jaxq.amax, (x,))
    yield Case("act_qdq", jaxq.act_qdq, (x,))
    yield Case("swiglu_qdq", functools.partial(jaxq.swiglu_qdq, limit=10), (x, w), 1e-3)
    rotation, bounds = jaxq.Rotation.from_seed(width), jaxq.lloyd_max(width).bounds
    yield Case(
        "rmsquant", lambda *args, **options: jaxq.rmsquant(*args, **options)[0], (x, w[0], *rotation, bounds), 1e-3
    )
    for act_format, name, tolerance in (
        ("fp8", "fp8", 1e-3),
        ("fp8_row", "fp8_row", 1e-3),
        ("fp8_1x128", "fp8_128x128", 1e-3),
        *((name, name, 1e-3) for name in ("mxfp8", "mxfp4", "nvfp4")),  # Blackwell has tensor cores for these.
        (None, "fp8", 1e-5),
        (None, "nvfp4", 1e-5),
    ):
        product = functools.partial(jaxq.linear, act_format=act_format, out_dtype=np.float32)
        yield Case(f"linear {act_format or 'bf16'} x {name}", product, (x, weights[name]), tolerance, is_product=True)
    with jax.default_device("cpu"):
        rotated = jaxq.quantize_rotated(x), jaxq.quantize_rotated(w)
    product = functools.partial(jaxq.rotated_linear, out_dtype=np.float32)
    yield Case("rotated_linear", product, rotated, 1e-6, is_product=True)
    yield Case("lossless_twin", jaxq.lossless_twin, (w,))
    stack = jax.tree.map(lambda part: part.reshape(2, -1, part.shape[1]), weights["fp8_32x32"])
    batched = functools.partial(jaxq.batched_linear, out_dtype=np.float32)
    yield Case("batched_linear", batched, (x[:8].reshape(4, 2, width), stack), 1e-5, is_product=True)
    with jax.default_device("cpu"):
        gate, up = (jaxq.quantize(each.reshape(4, 64, width), "mxfp4") for each in (x, w))
        experts = jaxq.Experts(gate, up, w.reshape(4, width, 64))
    ids, route_weights = random.integers(-1, 4, (8, 2), np.int32), random.random((8, 2), np.float32)
    yield Case("moe", jaxq.moe, (x[:8].astype(np.float32), experts, ids, route_weights), 1e-4, is_product=True)
    grouped = functools.partial(jaxq.grouped_linear, out_dtype=np.float32)
    yield Case("grouped_linear", grouped, (x[:8], stack, np.array([5, 2], np.int32)), 1e-5, is_product=True)
    yield Case("moe_combine", jaxq.moe_combine, (x[:16].reshape(8, 2, width), w[:8], ids))
    head = np.zeros((8, len(w)), np.float32), ids[:, 0] + 1, x[:, :256], w[:, :256]
    yield Case("markov_logits", jaxq.markov_logits, head, 1e-5, is_product=True)


def _run(case: Case, device: jax.Device) -> Result:
    cpu = jax.local_devices(backend="cpu")[0]
    want = case.op(*jax.device_put(case.arguments, cpu), backend="xla")
    arguments = jax.device_put(case.arguments, device)
    error = _error(case.op(*arguments), want, case.is_product)
    seconds = []
    for _ in range(_TIMED_CALLS):
        start = time.perf_counter()
        jax.block_until_ready(case.op(*arguments))
        seconds.append(time.perf_counter() - start)
    return {
        "op": case.name,
        "backend": jaxq.explain(case.op, *arguments).choices[-1].backend,
        "error": error,
        "tolerance": case.tolerance,
        "microseconds": 1e6 * statistics.median(seconds),
        "ok": error <= case.tolerance,
    }


def _error(got: object, want: object, is_product: bool) -> float:
    pairs = [
        (np.ravel(np.asarray(a)), np.ravel(np.asarray(b)))
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    ]
    if is_product:
        return max(float(np.abs(a - b).max() / np.abs(b).max()) for a, b in pairs)
    return max(float(np.mean(a.view(f"u{a.itemsize}") != b.view(f"u{b.itemsize}"))) for a, b in pairs)
