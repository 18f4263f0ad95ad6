"""Count the operators that a model would launch on a GPU, and its waits for one, on a stand-in.

python -m benchmarks.launches
"""

import importlib
import logging

from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN

from benchmarks.tables import print_table
from benchmarks.workloads import Batch, length_aware, step, transformer


def main() -> None:
    logging.disable(logging.WARNING)
    gpu = importlib.import_module("tests.second_device")  # It changes torch for the whole process.
    models = {  # The counts do not depend on the width.
        "Branchformer, 18 layers": transformer("branchformer", 16, 32, 18, 4, 64),
        "Conformer, 18 layers": transformer("conformer", 16, 32, 18, 4, 64),
        "ECAPA-TDNN": ECAPA_TDNN(16, channels=[32, 32, 32, 32, 96]),
    }
    rows = []
    for name, stock in models.items():
        pair = stock, length_aware(stock)
        for label, train in {"forward": False, "training": True}.items():
            counts = []
            for model in pair:
                with gpu.on():
                    run = step(model, Batch.even(8, 60, 0.75, 16), gpu.DEVICE, train)
                    gpu.COUNT.clear()
                    run()
                counts.append(gpu.COUNT.copy())
            theirs, ours = counts
            share = f"{ours['operators'] / theirs['operators']:.2f}"
            rows.append(
                [f"{name}, {label}", theirs["operators"], share, ours["syncs"] - theirs["syncs"]]
            )
    print_table(
        "On a stand-in for a GPU", ["", "stock's operators", "ours / stock's", "more waits"], rows
    )


if __name__ == "__main__":
    main()
