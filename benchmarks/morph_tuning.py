"""Tune the morphing baselines on generated pairs, with nine or ten trials for each.

python benchmarks/morph_tuning.py [MODEL ...]
"""

import argparse
from statistics import geometric_mean
from typing import NamedTuple

from common import print_header, print_row
from morph_shapes import build_tuning_pairs

import iarap

MAX_END_ERROR_RATIO = 1.5  # a trial is excluded if its end error exceeds the model's minimum by this factor
COMMON_OVERRIDES = ("frames=5", "morph.resolution=64", "trainer.threads=1")
STEPS = {"steps": [500]}
LEARNING_RATES = {"optimizer.lr": [0.01, 0.003, 0.03]}
NORMAL_WEIGHTS = {"loss.normals": [20, 2, 200]}
# The search starts from each setting's first value, and varies the settings in this order.
SEARCH_GRIDS: dict[str, dict[str, list]] = {
    "no_level_set": STEPS | LEARNING_RATES | {"loss.eikonal": [10, 0.1, 1, 100, 1000]} | NORMAL_WEIGHTS,
    "explicit_flow": STEPS | LEARNING_RATES | {"loss.eikonal": [0, 0.1, 1, 10, 100]} | NORMAL_WEIGHTS,
    "nise": STEPS | LEARNING_RATES | {"loss.level_set": [10, 0.1, 1, 100, 1000]} | NORMAL_WEIGHTS,
    "lipmlp": STEPS | LEARNING_RATES | {"loss.lipschitz": [1e-6, 1e-10, 1e-8, 1e-4, 1e-2]} | NORMAL_WEIGHTS,
    "insd": STEPS
    | LEARNING_RATES
    | {"loss.level_set": [200, 60, 600], "loss.divergence": [0.2, 2, 20], "loss.smoothness": [0.2, 0.02, 2]},
    "transport": {
        "steps": [500, 50, 150],
        "model.samples": [4000, 1000, 2000, 6000],
        "model.blur": [0.04, 0.05, 0.07, 0.1],
    },
    "eisenberger": {
        "model.prior": [1, 0.1, 10],
        "model.first_blur": [0.1, 0.05, 0.2],
        "model.blur": [0.02, 0.01, 0.04],
        "model.frequencies": [10, 6, 14],
        "model.two_way": [False, True],
    },
}


class Trial(NamedTuple):
    """Settings with their two metrics, which are geometric means over the pairs, in percent."""

    settings: dict[str, float]
    drift: float
    end_error: float


def select_best_trial(trials: list[Trial]) -> Trial:
    """Return the trial with the lowest drift plus end error, among those within `MAX_END_ERROR_RATIO`."""
    max_end_error = MAX_END_ERROR_RATIO * min(trial.end_error for trial in trials)
    eligible_trials = [trial for trial in trials if trial.end_error <= max_end_error]
    return min(eligible_trials, key=lambda trial: trial.drift + trial.end_error)


def list_overrides(settings: dict[str, float]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


def tune_model(model: str) -> Trial:
    """Run a coordinate search for `model`: vary one setting at a time, starting from the best trial."""
    grid = SEARCH_GRIDS[model]
    pairs = build_tuning_pairs().values()

    def run_trial(settings: dict[str, float]) -> Trial:
        overrides = list_overrides(settings)
        pair_metrics = [
            iarap.morph(*pair, *overrides, *COMMON_OVERRIDES, model=model).metrics for pair in pairs
        ]
        drift = geometric_mean(metrics["raw_volume_drift"] for metrics in pair_metrics)
        end_error = geometric_mean(metrics["end_error"] for metrics in pair_metrics)
        print_row(model, " ".join(overrides), drift, end_error)
        return Trial(settings, drift, end_error)

    trials = [run_trial({key: values[0] for key, values in grid.items()})]
    for key, values in grid.items():
        best_settings = select_best_trial(trials).settings
        trials += [run_trial(best_settings | {key: value}) for value in values[1:]]
    return select_best_trial(trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", choices=SEARCH_GRIDS, help="by default, all")
    arguments = parser.parse_args()
    print_header("Model", "Settings", "Drift (%)", "End error (%)")
    for model in arguments.models or SEARCH_GRIDS:
        trial = tune_model(model)
        print_row(f"**{model}**", " ".join(list_overrides(trial.settings)), trial.drift, trial.end_error)


if __name__ == "__main__":
    main()
