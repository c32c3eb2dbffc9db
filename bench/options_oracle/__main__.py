"""Run some of the cases: `python -m bench.options_oracle 0-199`, or `17 203 --jobs 1`."""

import argparse

from bench.options_oracle.runner import main


def case_numbers(text: str) -> range:
    first, _, last = text.partition("-")
    return range(int(first), int(last or first) + 1)


parser = argparse.ArgumentParser("python -m bench.options_oracle", description=__doc__)
parser.add_argument("cases", nargs="+", type=case_numbers, help="numbers, and ranges that include both ends")
parser.add_argument("--jobs", type=int, default=2, help="how many processes to use")
parser.add_argument("--verbose", action="store_true", help="print every case, and not only the failures")
arguments = parser.parse_args()
main([number for span in arguments.cases for number in span], arguments.jobs, arguments.verbose)
