"""The `jaxq` command."""

import typer

from jaxq import CheckpointError
from jaxq.cli import check, convert, evaluate, inspect
from jaxq.cli.console import UsageError, errors, printable

app = typer.Typer(
    help="FP8 and FP4 for JAX.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command("check")(check.check)
app.command("eval")(evaluate.evaluate)
app.command("inspect")(inspect.inspect)
app.command("convert")(convert.convert)


def main() -> None:
    try:
        app()
    except (UsageError, CheckpointError) as error:
        errors.print(f"error: {printable(str(error))}", soft_wrap=True)
        raise SystemExit(2) from None
