"""The `jaxq` command."""

import re
from typing import Annotated, NoReturn

import jax
import typer

import jaxq
from jaxq.cli import check, convert, evaluate, generate, inspect
from jaxq.cli.console import UsageError, errors, printable

app = typer.Typer(
    help="FP8 and FP4 for JAX.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command("check")(check.check)
app.command("generate")(generate.generate)
app.command("eval")(evaluate.evaluate)
app.command("inspect")(inspect.inspect)
app.command("convert")(convert.convert)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"jaxq {jaxq.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Those that come before any command."""


def main() -> None:
    try:
        app()
    except (UsageError, jaxq.CheckpointError, OSError) as error:
        _fail(str(error))
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("RESOURCE_EXHAUSTED|Out of memory", str(error)):
            raise
        _fail(f"out of memory; free some, or use a larger machine ({str(error) or 'an allocation failed'})")


def _fail(message: str) -> NoReturn:
    errors.print(f"error: {printable(message)}", soft_wrap=True)
    raise SystemExit(2) from None
