"""Times any one model beside any of the peers."""

import argparse

from benchmarks import commands, peers, summaries, zoo
from bnorm.bench import tables


@commands.stopping_on_failure()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.one_model", description=__doc__)
    parser.add_argument("model", type=zoo.Model.parse, help="such as 'timm:fbnetc_100 8x3x224x224'")
    parser.add_argument("--peers", nargs="+", choices=peers.PEERS, default=["stock", "tuned"])
    parser.add_argument("--inference", action="store_true", help="in place of a training step")
    parser.add_argument("--rounds", type=commands.rounds, default=9)
    given = parser.parse_args()
    if not given.inference and set(given.peers) & set(peers.FOR_INFERENCE_ONLY):
        parser.error(f"{' and '.join(peers.FOR_INFERENCE_ONLY)} need --inference")
    row = peers.measure(given.model, not given.inference, given.peers, given.rounds)
    print(summaries.sides(row), tables.cases([row | {"case": str(given.model)}]), sep="\n\n")


if __name__ == "__main__":
    main()
