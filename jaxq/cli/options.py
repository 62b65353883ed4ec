"""The options that several commands take."""

from typing import Annotated

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a model on the Hub.")]
Token = Annotated[
    str | None, typer.Option(help="For a gated or private model. By default HF_TOKEN, or that of `hf auth login`.")
]
