"""Chooses the back end of an op, and calls it."""

import dataclasses
import functools
import importlib.util
import os
import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax

from jaxq.formats.typing import PyTree
from jaxq.runtime import padding, private_jax
from jaxq.runtime.call import call_kernel
from jaxq.runtime.device import CPU, Device, device_for
from jaxq.runtime.kernel import Kernels
from jaxq.runtime.padding import Extent

Args = ParamSpec("Args")
Result = TypeVar("Result")
Reference = Callable[..., object]

# Fastest first, each with why it cannot run on a device.
KERNEL_BACKENDS = {
    "mosaic": Device.cannot_run_mosaic,
    "scaled_dot": Device.cannot_run_scaled_dot,
    "triton": Device.cannot_run_triton,
}
BACKENDS = (*KERNEL_BACKENDS, "xla")
TRITON_SWITCH = "JAXQ_TRITON"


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
    """What a caller asked for, and where. It is a static argument of the op's jitted body.

    Attributes:
        extent: That of the caller's rows, if they are padded.
    """

    op: str
    backend: str | None
    device: Device
    extent: Extent | None = None

    def run(self, reference: Callable[Args, Result], *args: Args.args, **options: Args.kwargs) -> Result:
        """Calls a function of an op family's `reference.py`, or the kernel that stands in for it."""
        return self.run_within(None, reference, *args, **options)

    def run_within(
        self, extent: Extent | None, reference: Callable[Args, Result], /, *args: Args.args, **options: Args.kwargs
    ) -> Result:
        """The same for a product, whose kernel may skip what lies beyond `extent`."""
        backend, passed_over = self._choose(reference, args, options)
        if listener.value is not None:
            listener.value(
                Choice(self.op, backend, self.device.name, backend != "xla" and self.device.interprets, passed_over)
            )
        if backend == "xla":
            return reference(*args, **options)
        kernel = _kernels_beside(reference, backend)[reference]

        def definition(args: PyTree, _extent: Extent | None) -> Result:
            return reference(*args, **options)

        def launch(device: Device, args: PyTree, extent: Extent | None) -> object:
            return kernel.run(*args, **options, **({"extent": extent} if extent else {}), device=device)

        on = {device: functools.partial(launch, device) for device in (self.device, CPU)}
        # A tracer does not tell where it lives: in a process with a GPU, this may yet be compiled for the CPU.
        on_cpu = definition if self.backend is None else on[CPU]
        partitioned = functools.partial(self._without_kernel, definition)
        return call_kernel(on[self.device], on_cpu, partitioned, args, extent if kernel.takes_extent else None)

    def backend_for(self, reference: Callable[Args, object], *args: Args.args, **options: Args.kwargs) -> str | None:
        """The one that `run` would use, or None if it would refuse."""
        try:
            return self._choose(reference, args, options)[0]
        except ValueError:
            return None

    def beside_a_product(self, op: str | None = None) -> "Target":
        """For another step of the same call. A back end for products leaves it to whichever is fastest."""
        backend = None if self.backend in ("mosaic", "scaled_dot") else self.backend
        return dataclasses.replace(self, op=op or self.op, backend=backend)

    def on_padded_rows(self) -> "Target":
        """For an op that heeds `extent`."""
        return dataclasses.replace(self, extent=padding.take())

    def _without_kernel(self, definition: Callable[..., Result], *args: PyTree) -> Result:
        """Where `over_shards` has not split a kernel, XLA would gather its operands on every device."""
        problem = f"{self.op}: the kernel cannot be split between devices here"
        fix = "trace it under jax.set_mesh, with axes that are all Auto or all Explicit, or inside a shard_map of all"
        if self.backend is not None:
            raise ValueError(f"{problem}; {fix}")
        warnings.warn(f"{problem}, so the slower XLA back end runs; {fix}", stacklevel=1)
        return definition(*args)

    def _choose(
        self, reference: Reference, args: tuple[PyTree, ...], options: dict[str, object]
    ) -> tuple[str, dict[str, str]]:
        if any(leaf.size == 0 for leaf in jax.tree.leaves(args)):
            return "xla", dict.fromkeys(self._candidates(), "has nothing to launch for an empty array")
        passed_over = {}
        for backend in self._candidates():
            if self.backend not in (None, backend):
                passed_over[backend] = f"is ruled out by backend={self.backend!r}"
            elif (objection := self._objection(backend, reference, args, options)) is None:
                return backend, passed_over
            elif self.backend is None:
                passed_over[backend] = objection
            else:
                raise ValueError(
                    f"{self.op}: backend={backend!r} {objection}; pass backend=None to use one that can run it"
                )
        return "xla", passed_over

    def _candidates(self) -> list[str]:
        """Blackwell's own is not worth a line of `explain` on other devices."""
        is_relevant = self.device.has_block_scaling or self.backend == "scaled_dot"
        return [each for each in KERNEL_BACKENDS if each != "scaled_dot" or is_relevant]

    def _objection(
        self, backend: str, reference: Reference, args: tuple[PyTree, ...], options: dict[str, object]
    ) -> str | None:
        if self.device.interprets and self.backend is None:
            return "would only be interpreted on a CPU"
        if private_jax.vmapped_mesh_axes():
            return "cannot run under a vmap whose batch is split between devices, which a leading axis can be"
        if backend == "triton" and hides_triton():
            return f"is hidden by {TRITON_SWITCH}=off"
        try:
            kernel = _kernels_beside(reference, backend).get(reference)
        except ImportError as error:
            return f"cannot be imported with jax {jax.__version__} ({error})"
        if kernel is None:
            return "has no kernel for this op"
        cannot_run_on = kernel.cannot_run_on or KERNEL_BACKENDS[backend]
        if objection := cannot_run_on(self.device) or kernel.cannot_run(*args, **options, device=self.device):
            return objection
        is_slower = None if self.backend else kernel.yields_to_triton(*args, **options, device=self.device)
        return is_slower if is_slower and self._objection("triton", reference, args, options) is None else None


def hides_triton() -> bool:
    """As if this jax had none. Set the variable before the first op is traced."""
    return os.environ.get(TRITON_SWITCH) == "off"


def target_for(op: str, backend: str | None, *arrays: PyTree) -> Target:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}; use None for the fastest, or one of: {', '.join(BACKENDS)}")
    return Target(op, backend, device_for(*arrays))


def _kernels_beside(reference: Reference, backend: str) -> Kernels:
    """Those of its op family. They are imported on first use, since a JAX release may lack a Pallas back end."""
    module = f"{reference.__module__.removesuffix('.reference')}.{backend}"
    return importlib.import_module(module).KERNELS if importlib.util.find_spec(module) else {}
