"""Launches a kernel that is written for a `Cta`."""

from collections.abc import Callable, Sequence

import jax
from jax import Ref, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxq.formats.typing import AnyArray, PyTree
from jaxq.gpu.mosaic.indices import divide
from jaxq.gpu.mosaic.ptx import THREADS
from jaxq.gpu.mosaic.simt.cta import Cta
from jaxq.gpu.mosaic.simt.interpreted import interpret
from jaxq.runtime.device import HOPPER, Device
from jaxq.runtime.kernel import PDL_PREFIX, Kernel, Kernels

# Every layout is given, and inferring them would double the time to lower.
_COMPILER_PARAMS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True)


def on_any_card(kernels: Kernels) -> Kernels:
    """These use none of Hopper's own instructions."""

    def yields_to_triton(*_args: object, device: Device, **_options: object) -> str | None:
        return None if device.capability == HOPPER else "has been tried only on Hopper"

    return {
        reference: Kernel(each.run, each.cannot_run, yields_to_triton, Device.cannot_run_mosaic_simt)
        for reference, each in kernels.items()
    }


def launch(
    kernel: Callable[[Cta, jax.Array, PyTree, Sequence[Ref]], None],
    inputs: PyTree,
    outputs: Sequence[AnyArray],
    *,
    name: str,
    programs: int,
    device: Device,
    threads: int = THREADS,
    uses_pdl: bool = False,
    residents: int = 0,
) -> list[jax.Array]:
    """Runs `kernel(cta, its number, input refs, output refs)`. Outputs that are all arrays are updated in place.

    With `uses_pdl` it is launched while the kernel before it runs, and waits for that, as those on the pipeline do.
    With `residents`, each SM has one CTA, in which so many groups of `threads` take one number after another. ptxas
    must then leave registers for them all.
    """
    if device.interprets:
        return interpret(kernel, inputs, outputs, programs, threads)
    is_in_place = isinstance(outputs[0], jax.Array)
    groups, ctas = (residents, min(device.sm_count, pl.cdiv(programs, residents))) if residents else (1, programs)

    def body(inputs: PyTree, *refs: Ref) -> None:
        if uses_pdl:
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()
        cta, number = Cta(threads, is_whole=groups == 1, uses_pdl=uses_pdl), lax.axis_index("cta")
        if not residents:
            return kernel(cta, number, inputs, refs)
        first = number * groups + divide(lax.axis_index("warpgroup"), threads // THREADS)
        return pl.loop(first, programs, step=ctas * groups)(lambda program: kernel(cta, program, inputs, refs))

    call = plgpu.kernel(
        body,
        out_type=() if is_in_place else tuple(outputs),
        grid=(ctas,),
        grid_names=("cta",),
        num_threads=groups * threads // THREADS,
        thread_name="warpgroup",
        kernel_name=f"{PDL_PREFIX if uses_pdl else 'jaxq_'}{name}",
        compiler_params=_COMPILER_PARAMS,
    )
    if not is_in_place:
        return list(call(inputs))

    def update(refs: Sequence[Ref]) -> None:
        call(inputs, *refs)

    return pl.run_state(update)(list(outputs))
