"""The options that several commands take."""

from pathlib import Path
from typing import Annotated, Literal

import typer

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a model on the Hub.")]
Token = Annotated[
    str | None, typer.Option(help="For a gated or private model. By default HF_TOKEN, or that of `hf auth login`.")
]
Method = Annotated[
    Literal["nearest", "search", "gptq"],
    typer.Option(help="How weights are rounded. search needs no data; gptq runs the model, and is the most accurate."),
]
Calibration = Annotated[
    Path | None, typer.Option(help="A UTF-8 file to calibrate on. By default the model writes its own text.")
]
Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="For the calibration's text.")]
