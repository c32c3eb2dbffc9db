import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "ebjax"
ROOMS = [
    "version",
    "errors",
    "files",
    "datasets",
    "runtime",
    "solver",
    "weights",
    "statistics",
    "inference",
    "frames",
    "report",
    "results",
    "fitting",
    "simulation",
    "estimators",
    "studies",
    "cli",
]
MODULES = [
    path for path in sorted(PACKAGE.rglob("*.py")) if path.parent != PACKAGE or not path.name.startswith("__")
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", MODULES, ids=lambda path: str(path.relative_to(PACKAGE)))
def test_a_room_imports_only_what_is_below_it(path):
    room = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    for library, *inner in imports(path):
        if library == "ebjax" and room != "cli":
            assert ROOMS.index(inner[0]) <= ROOMS.index(room)
        assert library != "pandas" or room not in ROOMS[ROOMS.index("runtime") : ROOMS.index("frames")]
        assert library != "jaxopt" or path.name == "optimisers.py"
        assert library != "matplotlib" or room == "report"
