"""Every method beside retraining. It can be stopped and run again, and it writes the docs."""

import argparse
import sys
from pathlib import Path

import torch

from benchmarks.federations import Case
from benchmarks.quality import pages
from benchmarks.quality.rivals import RIVALS
from benchmarks.quality.trials import YARDSTICKS, Trial

TUNING_SEED = 100
SCENARIOS = ["digits/poisoned-client"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--cache-dir", type=Path, default=Path(".benchmark-cache"))
    parser.add_argument("--fedosd", type=Path, help="a clone of zibinpan/FedOSD")
    parser.add_argument("--only", nargs="+", help="such as digits/class. Prints; writes no docs")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    if options.fedosd:
        sys.path.append(str(options.fedosd))
    rivals = [name for name in RIVALS if name != "FedOSD" or options.fedosd]

    def trial_of(name: str, seed: int) -> Trial:
        setting, scenario = name.split("/")
        return Trial(Case(setting, seed, options.data_dir, options.cache_dir), scenario)

    results, variants = [], []
    for name in options.only or SCENARIOS:
        tuning = trial_of(name, TUNING_SEED)
        for seed in options.seeds:
            print(f"{name}, seed {seed}", file=sys.stderr)
            trial = trial_of(name, seed)
            *yardsticks, another = map(trial.retraining, range(YARDSTICKS + 1))
            rows = [{"method": pages.ANOTHER, **another}, *trial.ours()]
            rows += trial.rivals(tuning, rivals)
            results.append(pages.Result(name, yardsticks, rows))
            if (name, seed) == (SCENARIOS[0], options.seeds[0]):
                variants.append(pages.Result(name, yardsticks, list(trial.variants())))
    if options.only:
        print(pages.summary(results), pages.by_scenario(results), sep="\n")
    else:
        pages.write(results, variants)


main()
