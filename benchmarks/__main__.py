"""Times dg_aot beside its peers, compares two runs, or writes the docs' tables."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import compare, docs, runner
from benchmarks.suite import Options, UsageError

_OTHER_COMMANDS = """
other commands:
  compare BEFORE AFTER  dg_aot's times in two folders of results, row by row and suite by suite
  docs                  rewrites the docs' tables and plots from benchmarks/results
  fit-cost              prints the constants of the GEMM's cost model, fitted on this GPU
"""


def _counts(text: str) -> list[int]:
    if not re.fullmatch(r"[1-9]\d*(,[1-9]\d*)*", text):
        raise argparse.ArgumentTypeError("give positive numbers with commas between, such as 4,300")
    return list(map(int, text.split(",")))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog=_OTHER_COMMANDS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add, usual = parser.add_argument, Options()
    operations = f"one of {', '.join(runner.OPERATIONS)}; or one suite, such as gemm.decode"
    add("names", nargs="+", metavar="OPERATION", help=operations)
    add("--out", type=Path, default=usual.out, help="the folder for results (default: %(default)s)")
    add("--quick", action="store_true", help="time fewer rows and columns")
    add("--only", metavar="REGEX", help="time the cases whose line in --list matches")
    add("--list", action="store_true", help="print the cases, and time none")
    add("--tokens", type=_counts, default=(), help="moe, four-bit: other counts, such as 4,300")
    add("--no-peers", action="store_false", dest="peers", help="time dg_aot alone")
    add("--peers-only", action="store_false", dest="ours", help="four-bit: time the peers alone")
    add("--workers", type=int, help="how many compile the peers' kernels first; 0 for none")
    add("--bare", action="store_true", help="recipes: no ordinary kernel ahead of each call")
    add("--layers", type=int, help="server: in place of the model's own number")
    add("--kernels", nargs="+", default=usual.kernels, help="server: the choices to time")
    add("--at-once", type=int, default=usual.at_once, help="server: engines that share the GPU")
    add("--rounds", type=int, default=usual.rounds, help="server: times for each median")
    add("--start-limit", type=float, help="server: seconds after which a start is given up")
    return parser


def _dispatch(arguments: Sequence[str]) -> int:
    match arguments:
        case ["compare", before, after]:
            print(compare.report(Path(before), Path(after)))
        case ["docs"]:
            docs.write()
        case ["fit-cost"]:
            from benchmarks import fit_cost

            print(fit_cost.fit_this_gpu())
        case ["compare" | "docs" | "fit-cost", *_]:
            raise UsageError(f"wrong arguments for {arguments[0]}\n{_OTHER_COMMANDS}")
        case _:
            given = vars(_parser().parse_intermixed_args(arguments))
            names, is_listing = given.pop("names"), given.pop("list")
            options = Options(**given)
            plan = runner.plan(names, options)
            if not is_listing:
                return runner.run(plan, options)
            print(*runner.lines_of(plan), sep="\n")
    return 0


def main(arguments: Sequence[str]) -> int:
    try:
        return _dispatch(arguments)
    except re.error as error:
        _parser().error(f"--only is no regular expression: {error}")
    except UsageError as error:
        _parser().error(str(error))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
