"""The entry points of the `iarap` command, train.py and evaluate.py. Each command imports torch lazily."""

import sys

from iarap.cli.process import run_command


def main(arguments: list[str] | None = None) -> None:
    """Run the `iarap` command with `arguments`, by default those of the process, and exit."""
    from iarap.cli.app import app

    run_command(lambda: app(arguments, prog_name="iarap"))


def run_train_script() -> None:
    """Run train.py, which is the same as `iarap train`, and exit."""
    main(["train", *sys.argv[1:]])


def run_evaluate_script() -> None:
    """Run evaluate.py and exit. Its arguments are Hydra overrides if they include `paths=`."""
    if any(argument.startswith("paths=") for argument in sys.argv):
        from iarap.cli.commands import run_hydra_evaluation

        run_command(lambda: run_hydra_evaluation(sys.argv[1:]))
    else:
        main(["evaluate", *sys.argv[1:]])
