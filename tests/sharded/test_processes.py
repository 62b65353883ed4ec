"""Two processes on `jax.distributed`. Each runs this file."""

import pathlib
import socket
import sys

import jax
import numpy as np
import pytest

import jaxq
from tests.ops.experts.test_moe import assert_close, exact, matrices, routing
from tests.oracle import F32
from tests.support import assert_product, exact_product, normal, run_ranks

PROJECTIONS = ("w1", "w3", "w2")


@pytest.mark.skipif(sys.platform != "linux", reason="counts bytes in /proc")
def test_each_process_reads_and_computes_its_share(tmp_path):
    tensors = {"dense.weight": jaxq.quantize(normal((512, 2048)), "nvfp4")}
    for name, stack in zip(PROJECTIONS, matrices(4, "mxfp4", width=256), strict=True):
        tensors |= {f"experts.{e}.{name}.weight": jax.tree.map(lambda leaf, e=e: leaf[e], stack) for e in range(4)}
    jaxq.save(tensors, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    run_ranks(__name__, port, tmp_path)


def half_is_read(read):
    """The second call imports nothing, so the kernel's count of its bytes is the checkpoint's alone."""

    def bytes_read():
        return int(pathlib.Path("/proc/self/io").read_text().split()[1])

    read()
    before, result = bytes_read(), read()
    assert (bytes_read() - before) / sum(leaf.nbytes for leaf in jax.tree.leaves(result)) == pytest.approx(
        0.5, abs=0.03
    )
    return result


def main(rank, port, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    mesh = jax.make_mesh((2, 2), ("process", "device"))

    def on(*spec):
        return jax.NamedSharding(mesh, jax.P(*spec))

    whole, split = jaxq.load(folder), jaxq.load(folder, shardings={"dense.*": on(None, "process")})
    x, w = normal((3, 2048), F32), half_is_read(lambda: split["dense.weight"])
    assert_product(jaxq.linear(x, w), exact_product(x, whole["dense.weight"]), 1e-5)

    experts = half_is_read(lambda: jaxq.load_experts(split, "experts", sharding=on("process", "device")))
    x, (ids, weights) = normal((5, 192)), routing(5, 4, 2)
    want = exact(x, matrices(4, "mxfp4", width=256), ids, weights, "swiglu").sum(1)
    assert_close(jaxq.moe(x, experts, ids, weights), want)

    x, w = normal((8, 32), F32), normal((16, 32), F32, seed=1)
    gradient = jax.jit(jax.grad(lambda w, x: (jaxq.training.linear(x, w) ** 2).sum()))
    got = gradient(jaxq.shard(w, on()), jaxq.shard(x, on(("process", "device"))))
    assert_product(got, np.asarray(gradient(w, x)), 1e-5)


if __name__ == "__main__":
    main(*sys.argv[1:])
