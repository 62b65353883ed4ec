import sys

import pytest

from jaxq import cli


@pytest.fixture
def jaxq_command(capsys, monkeypatch):
    """Runs the command, and returns its exit status, output and errors."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxq", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    return run
