"""The `jaxq` command."""

import typer

from jaxq.cli import check, evaluate
from jaxq.cli.console import UsageError, errors

app = typer.Typer(
    help="FP8 and FP4 for JAX.", no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
app.command("check")(check.check)
app.command("eval")(evaluate.evaluate)


def main() -> None:
    try:
        app()
    except UsageError as error:
        errors.print(f"error: {error}", soft_wrap=True)
        raise SystemExit(2) from None
