"""Going on after a loss: python benchmarks/elastic.py [recovery] [idle] [churn].

Exits 1 if a target is missed, or on a hang, a wrong result or growth.
"""

import argparse
import sys

from _elastic import churn, idle, recovery

PARTS = ("recovery", "idle", "churn")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--backend", default="shm")
    parser.add_argument("-n", "--ranks", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--as", dest="role", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        rebuilds = options.role == "rebuilding"
        return churn.be_a_rank() if options.role == "churn" else recovery.be_a_rank(rebuilds)
    if set(options.parts) - set(PARTS) or options.ranks < 2 or options.kills < 4:
        parser.error(f"the parts are {', '.join(PARTS)}, and need 2 ranks and 4 kills at least")
    job, met = (options.backend, options.ranks), True
    for part in options.parts or PARTS:
        if part == "recovery":
            met &= recovery.run(__file__, *job, options.rounds, options.seed)
        elif part == "idle":
            met &= idle.run(*job, options.rounds)
        else:
            met &= churn.run(__file__, *job, options.kills, options.seed)
        print(flush=True)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
