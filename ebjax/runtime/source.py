"""A digest of ebjax's own code, taken when it is imported: an upgrade may replace the files at any time after."""

import hashlib
from importlib.metadata import version
from pathlib import Path

import jax
import jaxlib

from ebjax.version import __version__

_PACKAGE = Path(__file__).parents[1]


def _on_disk() -> str:
    digest = hashlib.sha256(
        f"{__version__} {jax.__version__} {jaxlib.__version__} {version('jaxopt')}".encode()
    )
    for path in sorted(_PACKAGE.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


OUR_CODE = _on_disk()  # all that decides what ebjax computes


def is_as_imported() -> bool:
    """If not, a module that was imported late may be another release's. It raises while files are absent."""
    return _on_disk() == OUR_CODE
