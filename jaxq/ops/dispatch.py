"""Chooses the back end of an op, and calls it."""

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxq import private_jax, reference
from jaxq.kernels.call import call_kernel
from jaxq.kernels.device import CPU, Device, device_for

PALLAS_BACKENDS = ("mosaic", "triton")  # Fastest first.
BACKENDS = (*PALLAS_BACKENDS, "xla")


@dataclasses.dataclass(frozen=True)
class Choice:
    """The back end of one call, and why each faster one was passed over."""

    op: str
    backend: str
    device: str
    interpreted: bool
    passed_over: dict[str, str]


# Holds a function that is told each Choice. It is part of jit's cache key, so a new listener sees cached functions too.
listener = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Target:
    """What a caller asked for, and where. It is a static argument of the op's jitted body."""

    op: str
    backend: str | None
    device: Device

    def run(self, function: str, *args: Any, **options: Any) -> Any:
        """Calls the reference function of this name, or the kernel that stands in for it."""
        backend, passed_over = self._choose(function, args, options)
        if listener.value is not None:
            listener.value(
                Choice(self.op, backend, self.device.name, backend != "xla" and self.device.interprets, passed_over)
            )
        definition = functools.partial(getattr(reference, function), **options)
        if backend == "xla":
            return definition(*args)
        kernel = functools.partial(_package(backend).KERNELS[function].run, **options)
        # A tracer does not tell where it lives: in a process with a GPU, this may yet be compiled for the CPU.
        on_cpu = definition if self.backend is None else functools.partial(kernel, device=CPU)
        partitioned = functools.partial(self._without_kernel, definition)
        return call_kernel(functools.partial(kernel, device=self.device), on_cpu, partitioned, *args)

    def beside_a_product(self, op: str | None = None) -> "Target":
        """For another step of the same call. Mosaic has no kernel for it, and leaves it to whichever is fastest."""
        return Target(op or self.op, None if self.backend == "mosaic" else self.backend, self.device)

    def _without_kernel(self, definition: Callable[..., Any], *args: Any) -> Any:
        """XLA cannot split a kernel, and would gather its operands on every device."""
        problem = f"{self.op}: a kernel cannot be split over a mesh's Auto axes"
        fix = "use Explicit axes or shard_map, or pass backend='xla'"
        if self.backend is not None:
            raise ValueError(f"{problem}; {fix}")
        warnings.warn(f"{problem}, so the slower XLA back end runs; {fix}", stacklevel=1)
        return definition(*args)

    def _choose(self, function: str, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[str, dict[str, str]]:
        if any(leaf.size == 0 for leaf in jax.tree.leaves(args)):
            return "xla", dict.fromkeys(PALLAS_BACKENDS, "has nothing to launch for an empty array")
        passed_over = {}
        for backend in PALLAS_BACKENDS:
            if self.backend not in (None, backend):
                passed_over[backend] = f"is ruled out by backend={self.backend!r}"
            elif (objection := self._objection(backend, function, args, options)) is None:
                return backend, passed_over
            elif self.backend is None:
                passed_over[backend] = objection
            else:
                raise ValueError(
                    f"{self.op}: backend={backend!r} {objection}; pass backend=None to use one that can run it"
                )
        return "xla", passed_over

    def _objection(self, backend: str, function: str, args: tuple[Any, ...], options: dict[str, Any]) -> str | None:
        if self.device.interprets and self.backend is None:
            return "would only be interpreted on a CPU"
        if private_jax.vmapped_mesh_axes():
            return "cannot run under a vmap whose batch is split between devices, which a leading axis can be"
        try:
            package = _package(backend)
        except ImportError as error:
            return f"cannot be imported with jax {jax.__version__} ({error})"
        if function not in package.KERNELS:
            return "has no kernel for this op"
        kernel = package.KERNELS[function]
        return (
            package.cannot_run_on(self.device)
            or kernel.cannot_run(*args, **options, device=self.device)
            or (None if self.backend else kernel.is_slower(*args, **options))
        )


def target_for(op: str, backend: str | None, *arrays: Any) -> Target:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; use None for the fastest, or one of: {', '.join(BACKENDS)}")
    return Target(op, backend, device_for(*arrays))


def _package(backend: str) -> Any:
    """Imported on first use, since a JAX release may lack a Pallas back end."""
    return importlib.import_module(f"jaxq.kernels.{backend}")
