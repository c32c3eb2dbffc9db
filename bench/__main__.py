"""Run the benchmarks named, or by default the ones that have targets."""

import argparse
import importlib
import os

# These pin OpenBLAS to an old kernel on some machines, which would slow the baseline.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

DEFAULT = [
    "fits",
    "bootstrap",
    "studies",
    "sensitivity",
    "options",
    "levels",
    "survival",
    "startup",
    "memory",
]
ON_REQUEST = ["interfaces", "reliability", "bounds", "coverage", "hainmueller", "gpu", "options-oracle"]

parser = argparse.ArgumentParser("python -m bench", description=__doc__)
parser.add_argument("names", nargs="*", help=", ".join(DEFAULT + ON_REQUEST))
for name in parser.parse_args().names or DEFAULT:
    if name not in DEFAULT + ON_REQUEST:
        parser.error(f"there is no benchmark {name!r}")
    module = importlib.import_module(f"bench.{name.replace('-', '_')}")
    print(f"# {module.__doc__}\n", flush=True)
    module.main()
