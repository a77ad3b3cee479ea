"""Runs sections of the benchmark and prints their tables, or publishes them in the manual."""

import argparse

from benchmarks import commands, pages, results, running, summaries
from benchmarks.sections import SECTIONS


@commands.stopping_on_failure()
def main() -> None:
    usual = [name for name, section in SECTIONS.items() if section.is_usual]
    others = [name for name in SECTIONS if name not in usual]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        metavar="SECTION",
        help=f"default: {', '.join(usual)}; only when named: {', '.join(others)}",
    )
    parser.add_argument("--all", action="store_true", help="also the cases that are not published")
    parser.add_argument("--quick", action="store_true", help="one case of each group, two rounds")
    parser.add_argument("--rounds", type=commands.rounds)
    exclusive = parser.add_mutually_exclusive_group()
    exclusive.add_argument("--only", default="", metavar="TEXT", help="the cases that hold TEXT")
    exclusive.add_argument(
        "--publish", action="store_true", help="write docs/results/, and then the pages from it"
    )
    given = parser.parse_args()
    if unknown := [name for name in given.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; there are {', '.join(SECTIONS)}")
    count = 0
    for section in given.sections or usual:
        choice = running.Choice(given.only, given.all, given.quick)
        measured = running.run(section, choice, given.rounds)
        count += len(measured.rows)
        if given.publish:
            results.save(measured, results.FOLDER / f"{section}.json")
        print("", *summaries.in_full(measured.rows), "", sep="\n\n", flush=True)
    if not count:
        parser.error(f"no case has {given.only!r} in its name or its group's")
    if given.publish:
        pages.write()


if __name__ == "__main__":
    main()
