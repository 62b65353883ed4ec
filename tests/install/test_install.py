"""What a user gets: a wheel of the working tree, and the last commit by its git URL, each in a fresh environment."""

import dataclasses
import json
import os
import pathlib
import subprocess
import sys
import venv
import zipfile

import numpy as np
import pytest

from tests import oracle
from tests.models.families import saved_with_tokenizer
from tests.oracle import F32
from tests.support import ROOT, assert_product, assert_same_bits, exact_product, normal

VARIABLES = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | {
    "JAX_PLATFORMS": "cpu",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # Compiling is most of the time.
}


def run(*command, folder, status=0):
    done = subprocess.run(command, cwd=folder, env=VARIABLES, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@dataclasses.dataclass(frozen=True)
class Environment:
    """A virtual environment, and beside it the folder in which its programs run."""

    folder: pathlib.Path

    @classmethod
    def with_packages(cls, folder, *requirements):
        assert not folder.is_relative_to(ROOT)
        venv.create(folder / "venv", symlinks=True)
        python = folder / "venv/bin/python"
        run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirements, folder=folder)
        return cls(folder)

    def python(self, program, status=0):
        return run(self.folder / "venv/bin/python", "-c", program, folder=self.folder, status=status)

    def jaxq(self, *arguments, status=0):
        return run(self.folder / "venv/bin/jaxq", *arguments, folder=self.folder, status=status)

    def error_of(self, program):
        return self.python(program, status=1).stderr.splitlines()[-1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, folder=folder)
    [path] = folder.glob("*.whl")
    return path


@pytest.fixture(scope="module")
def without_extras(wheel, tmp_path_factory):
    return Environment.with_packages(tmp_path_factory.mktemp("without_extras"), wheel)


@pytest.fixture(scope="module")
def from_git_with_torch(tmp_path_factory):
    return Environment.with_packages(tmp_path_factory.mktemp("from_git"), f"git+{ROOT.as_uri()}", "torch==2.13.0")


def test_the_wheel_holds_both_packages_with_their_data_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    data = {"jaxq/ops/matmul/mosaic/packed/tiles.csv", "jaxq/py.typed", "torch_bridge/py.typed"}
    data |= {"jaxq/cli/sample.txt", "jaxq/cli/sample.md"}
    sources = [path for package in ("jaxq", "torch_bridge") for path in (ROOT / package).rglob("*.py")]
    assert names == data | {path.relative_to(ROOT).as_posix() for path in sources}


MAIN_JOB = """
import jaxq, numpy as np
x, w = np.load("x.npy"), np.load("w.npy")
q = jaxq.quantize(w, "fp8_row")
np.save("product.npy", jaxq.linear(x, q, act_format="fp8_row"))
jaxq.save({"layer.weight": q}, "saved")
np.save("loaded.npy", jaxq.dequantize(jaxq.load("saved")["layer.weight"], np.float32))
print(jaxq.__file__)
"""


@pytest.mark.parametrize("name", ["without_extras", "from_git_with_torch"])
def test_the_main_job(name, request):
    environment = request.getfixturevalue(name)
    folder, x, w = environment.folder, normal((8, 128), F32), normal((32, 128), F32, seed=1)
    np.save(folder / "x.npy", x)
    np.save(folder / "w.npy", w)
    assert pathlib.Path(environment.python(MAIN_JOB).stdout.strip()).is_relative_to(folder / "venv")
    rounded_x, rounded_w = (oracle.quantize(each, "fp8_row").exact for each in (x, w))
    assert_product(np.load(folder / "product.npy"), exact_product(rounded_x, rounded_w), 1e-5)
    assert_same_bits(np.load(folder / "loaded.npy"), rounded_w)

    environment.jaxq("convert", "saved", "converted", "--format", "mxfp4")
    [tensor] = json.loads(environment.jaxq("inspect", "converted", "--json").stdout)["tensors"]
    assert (tensor["name"], tensor["format"], tensor["bits_per_weight"]) == ("layer.weight", "mxfp4", 4.25)
    environment.python(
        "import jaxq, numpy as np; np.save('fp4.npy', jaxq.dequantize(jaxq.load('converted')['layer.weight'], 'f4'))"
    )
    assert_same_bits(np.load(folder / "fp4.npy"), oracle.quantize(rounded_w, "mxfp4").exact)


def test_check_needs_no_extra(without_extras):
    program = "import importlib.util as util; print(*map(util.find_spec, ['torch', 'flax', 'transformers']))"
    assert without_extras.python(program).stdout.split() == ["None"] * 3
    assert {result["ok"] for result in json.loads(without_extras.jaxq("check", "--json").stdout)["results"]} == {True}


@pytest.mark.parametrize(
    ("program", "extra"),
    [("import torch_bridge", "`torch` extra"), ("import jaxq.nnx", "[flax]"), ("import jaxq; jaxq.nnx", "[flax]")],
)
def test_an_import_names_the_extra_that_it_needs(program, extra, without_extras):
    assert extra in without_extras.error_of(program)


def test_the_commands_name_their_extras(without_extras, tmp_path):
    assert "its `text` extra" in without_extras.jaxq("generate", saved_with_tokenizer(tmp_path), "hi", status=2).stderr
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    errors = without_extras.jaxq("eval", tmp_path, status=2).stderr
    assert errors.endswith("needs torch; install jaxq with its `models` extra\n")


def test_the_decoder_generates_evaluates_and_calibrates_without_torch(wheel, tmp_path_factory):
    environment = Environment.with_packages(tmp_path_factory.mktemp("with_text"), f"{wheel}[text]")
    assert environment.error_of("import torch").endswith("No module named 'torch'")
    model = saved_with_tokenizer(environment.folder / "model")
    environment.jaxq("convert", model, "packed", "--format", "fp8_row", "--method", "gptq")
    assert (
        len(json.loads(environment.jaxq("generate", "packed", "hi", "--max-new-tokens=3", "--json").stdout)["tokens"])
        == 3
    )
    _, packed = json.loads(environment.jaxq("eval", "packed", "--reference", model, "--tokens=64", "--json").stdout)[
        "results"
    ]
    assert 0 < packed["kl"] < 0.05


def test_the_bridge_needs_transformers_only_for_load_model(from_git_with_torch):
    program = "import torch, torch_bridge; print(torch_bridge.fake_quantize(torch.tensor([1.07]), 'fp8', scale=1.0))"
    assert from_git_with_torch.python(program).stdout == "tensor([1.1250])\n"
    error = from_git_with_torch.error_of("import torch_bridge; torch_bridge.load_model('.')")
    assert error.endswith("load_model needs transformers; install jaxq with its `models` extra")
