import json

import pytest

from ebjax.cli.main import main
from tests.cases import SMALL


@pytest.fixture
def ebjax_on(tmp_path, capsys, monkeypatch):
    """Runs a command in a scratch folder; gives its JSON, or its message if it failed."""
    monkeypatch.chdir(tmp_path)

    def run(name, *more, content=None, command=("balance", "--formula", SMALL, "--outcome", "y")):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        code = main([command[0], name, *command[1:], "--json", *more])
        out, err = capsys.readouterr()
        assert bool(code) != bool(out)
        return err if code else json.loads(out)

    return run
