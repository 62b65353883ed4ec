"""Reads a user's text."""

from pathlib import Path

from jaxq.checkpoint.location import resolve
from jaxq.cli.console import UsageError

_LARGEST_TEXT = 16 * 2**20


def read_text(path: Path) -> str:
    try:
        with resolve(path).open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_TEXT + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8") from error
    if len(text) > _LARGEST_TEXT:
        raise UsageError(f"{path} has more than {_LARGEST_TEXT:,} characters; pass its beginning")
    if "\0" in text:
        raise UsageError(f"{path} holds NUL characters, as UTF-16 and binary files do; save it as UTF-8")
    if not text.strip():
        raise UsageError(f"{path} is empty; pass a file with some text")
    return text
