"""Compiles for an H100 on a machine that need not have one."""

import dataclasses
import functools
import importlib.metadata
import os
import pathlib
import re
import subprocess
import tempfile
from unittest import mock

import jax
import jax.experimental.pallas.mosaic_gpu  # It sets a variable that must outlast the patched environment below.
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, make_single_device_sharding, use_abstract_mesh

import jaxq
from tests.oracle import BF16


@dataclasses.dataclass
class Compiled:
    hlo: str
    ptx: dict[str, str]  # Of our own kernels, by name.
    spilled_bytes: dict[str, int]
    temporary_bytes: int
    all_ptx: str  # XLA's too.

    def launches(self, kernel):
        """Of the Mosaic kernels whose names start like that."""
        return len(re.findall(rf'custom_call_target="mosaic.*jaxq_{kernel}', self.hlo))

    @property
    def products(self):
        return self.launches("pdl_matmul")


H100 = "NVIDIA H100 80GB HBM3"


def quantized(shape, name):
    return jax.eval_shape(functools.partial(jaxq.quantize, format=name), jax.ShapeDtypeStruct(shape, BF16))


def h100s(count, card=H100, major=9, minor=0):
    """Another card has an H100's sizes, with its own name and instructions."""
    config = pathlib.Path(__file__).with_name("h100.txtpb").read_text()
    config = config.replace(H100, card).replace("major: 9", f"major: {major} minor: {minor}")
    return topologies.get_topology_desc(platform="cuda", topology=f"1x1x{count}", target_config=config).devices


def compile_for_h100(function, *shapes, mesh=None, card=H100, major=9, minor=0):
    """With a mesh of `h100s`, the shapes have shardings of their own."""
    placed, axes = shapes, mesh.abstract_mesh if mesh else AbstractMesh((), ())
    if mesh is None:
        sharding = make_single_device_sharding(h100s(1, card, major, minor)[0])
        placed = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding), shapes)
    mesh = axes.update(abstract_device=AbstractDevice(card, 132, "gpu"))
    with tempfile.TemporaryDirectory() as folder:
        with use_abstract_mesh(mesh), mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder, MOSAIC_GPU_DUMP_PTX="1"):
            lowered = jax.jit(function).trace(*placed).lower(lowering_platforms=("cuda",))
            compiled = lowered.compile({"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"})
        files = {
            name: path
            for path in pathlib.Path(folder).rglob("*.ptx")
            for name in re.findall(r"\.entry (\w*jaxq_\w+)", path.read_text())
        }
        return Compiled(
            compiled.as_text(),
            {name: path.read_text() for name, path in files.items()},
            {name: _spilled_bytes(path) for name, path in files.items()},
            compiled.memory_analysis().temp_size_in_bytes,
            "".join(path.read_text() for path in pathlib.Path(folder).rglob("*.ptx")),
        )


def _spilled_bytes(ptx):
    ptxas = next(file.locate() for file in importlib.metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas")
    target = re.search(r"\.target (\w+)", ptx.read_text())[1]
    command = [ptxas, "-v", f"-arch={target}", ptx, "-o", ptx.with_suffix(".cubin")]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return max(map(int, re.findall(r"(\d+) bytes spill", report)))
