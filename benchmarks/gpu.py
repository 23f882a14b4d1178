"""Everything that needs a GPU, with no service: the CUDA tests, a site's loops, and ResNet-18.

It stops after nine minutes. Run it again to go on from the last training that it finished.
"""

import subprocess
import sys
import time

import torch

from benchmarks import edits, exact, trials
from benchmarks.documents import DOCS, table, write_block
from benchmarks.speed import loops
from benchmarks.speed.rows import HEADER

RESNET = "resnet18"


def main() -> None:
    parser = trials.parser_for(__doc__)
    parser.set_defaults(minutes=9, jobs=4)
    options, began = parser.parse_args(), time.monotonic()
    if not torch.cuda.is_available():
        raise SystemExit("torch finds no GPU.")
    if not (done := options.cache_dir / "gpu-loops-done").exists():
        tests = [sys.executable, "-m", "pytest", "-q", "--confcutdir", "tests/gpu", "tests/gpu"]
        subprocess.run(tests, cwd=DOCS.parent, check=True)
        rows = table(HEADER, (row.cells() for row in loops.loops()))
        write_block(DOCS / "performance.md", "gpu", f"On {torch.cuda.get_device_name()}:\n\n{rows}")
        done.parent.mkdir(parents=True, exist_ok=True)
        done.touch()
    options.minutes -= (time.monotonic() - began) / 60
    requests, cases = (
        [exact.Request(RESNET, exact.CLIENT, "12", retrainings=2)],
        [(RESNET, exact.SEED)],
    )
    results = trials.run([*edits.method_trials(cases), *exact.every_trial(requests)], options)
    text = f"{exact.page(requests, results)}\n{edits.methods_page(cases, results)}"
    write_block(DOCS / "benchmarks.md", "gpu", text)


if __name__ == "__main__":
    main()
