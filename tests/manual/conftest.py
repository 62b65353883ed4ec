import jax
import pytest


@pytest.fixture
def run_examples(tmp_path, monkeypatch):
    """Runs examples as one program, in an empty folder. They share this process, to import the frameworks once."""
    monkeypatch.chdir(tmp_path)

    def run(title, examples, **names):
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # As a user has them.
            exec(compile("\n".join(examples), f"the examples of {title}", "exec"), {"__name__": "example", **names})

    return run
