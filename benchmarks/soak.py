"""Stops, fails and kills jobs at seeded random moments, and checks how each ends and resumes."""

import argparse
import sys
from collections import Counter

from harness import scratch_directory

from support import random_errors, random_stops, reruns
from support.warm_up import warm_up

TRIALS = {
    "sigint": random_stops.ten_workers_trial,
    "ranks": random_stops.ranks_trial,
    "resume": random_stops.soak_trial,
    "configurations": reruns.configuration_trial,
    "crashes": reruns.crash_trial,
    "errors": random_errors.error_trial,
    "lost-ranks": random_errors.lost_rank_trial,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=TRIALS)
    parser.add_argument("count", type=int)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    warm_up()
    outcomes: Counter[str] = Counter()
    for seed in range(options.first_seed, options.first_seed + options.count):
        with scratch_directory():
            try:
                outcomes[TRIALS[options.trial](seed)] += 1
            except AssertionError as error:
                outcomes["WRONG"] += 1
                alone = f"{sys.argv[0]} {options.trial} 1 --first-seed {seed}"
                print(f"seed {seed}: {error}\nAlone: python {alone}\n", flush=True)
        if outcomes.total() % 50 == 0 or outcomes.total() == options.count:
            print(f"{outcomes.total()} of {options.count}: {dict(outcomes)}", flush=True)
    return bool(outcomes["WRONG"])


if __name__ == "__main__":
    sys.exit(main())
