import gc
import os
import re
import sys

import hypothesis
import jax
import pytest
from jax._src import compiler

from jaxq import cli
from tests.support import HAS_TRITON

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share one GPU.
os.environ["JAXQ_CACHE"] = "off"
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=8)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Tracing allocates so much that Python would keep searching the frameworks' own objects for garbage."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _optimizations(request, monkeypatch):
    """On a CPU, compiling is most of the time. Tests of rounding keep the optimizer, which could spoil it."""
    marker = request.node.get_closest_marker("unoptimized")
    is_quick = marker is not None and jax.default_backend() == "cpu"
    jax.config.update("jax_disable_most_optimizations", is_quick)
    if is_quick and marker.kwargs.get("old_emitters", True):
        monkeypatch.setattr(compiler, "get_compile_options", _quick_options)


def _quick_options(*args, env_options_overrides=None, _original=compiler.get_compile_options, **options):
    """XLA's old emitters take a third less time, but minutes for a rare fusion. XLA_FLAGS would hold for every test."""
    flags = {"xla_cpu_parallel_codegen_split_count": 1}
    if jax.__version_info__ < (0, 11):
        flags["xla_cpu_use_fusion_emitters"] = False
    return _original(*args, env_options_overrides=flags | (env_options_overrides or {}), **options)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test that names Triton is skipped where there is none."""
    try:
        return (yield)
    except (ValueError, RuntimeError, AssertionError) as error:  # The bridge raises the second.
        if re.search("backend='triton' (cannot be imported|is hidden)", str(error)) and not HAS_TRITON:
            pytest.skip("Pallas Triton is gone, or hidden")
        raise


@pytest.fixture(scope="session", params=["xla", "triton", pytest.param("mosaic", marks=pytest.mark.gpu)])
def backend(request):
    """Each back end of the ops other than products. Triton is compiled on a GPU, and interpreted without one.

    Mosaic is slow to interpret, so on a CPU `tests/gpu/test_simt.py` stands in for these cases.
    """
    return request.param


@pytest.fixture
def hub(monkeypatch, tmp_path):
    from tests.checkpoint.hub import serving  # Slow to import.

    with serving(monkeypatch, tmp_path) as server:
        yield server


@pytest.fixture
def jaxq_command(capsys, monkeypatch):
    """Runs the command, and returns its exit status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxq", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def compiles():
    events = []

    def listen(event, *_, **__):
        events.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
