"""Count a model's multiplications, operators and waits on a stand-in for a GPU.

python -m benchmarks.launches
"""

import importlib
import logging

from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN

from benchmarks.tables import print_table
from benchmarks.workloads import MIXED, Batch, encoder, length_aware, step


def main() -> None:
    logging.disable(logging.WARNING)
    gpu = importlib.import_module("tests.second_device")  # It changes torch for the whole process.
    models = {
        "Branchformer": (encoder("branchformer"), MIXED),
        "Conformer": (encoder("conformer"), MIXED),
        "ECAPA-TDNN": (ECAPA_TDNN(80), Batch(MIXED.sizes, (80,))),
    }
    rows = []
    for name, (stock, batch) in models.items():
        pair = stock, length_aware(stock)
        for label, train in {"forward": False, "training": True}.items():
            counts = []
            for model in pair:
                with gpu.on():
                    run = step(model, batch, gpu.DEVICE, train)
                    gpu.COUNT.clear()
                    run()
                counts.append(gpu.COUNT.copy())
            theirs, ours = counts
            shares = (f"{ours[key] / theirs[key]:.2f}" for key in ("multiplications", "operators"))
            rows.append([f"{name}, {label}", *shares, ours["syncs"] - theirs["syncs"]])
    title = f"On a stand-in for a GPU, at {MIXED.speech:.0%} speech, over stock's"
    print_table(title, ["", "multiplications", "operators", "more waits"], rows)


if __name__ == "__main__":
    main()
