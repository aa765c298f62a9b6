"""The process-wide state of a command: environment, signals and exit status. The API never changes these."""

import io
import os
import signal
import sys
from collections.abc import Callable

from iarap.runtime.resources import classify_error

SIGNAL_EXIT_OFFSET = 128  # By shell convention, the exit status is this plus the signal number.


def _exit_on_signal(signal_number: int, _frame: object) -> None:
    raise SystemExit(SIGNAL_EXIT_OFFSET + signal_number)


def execute_command(command: Callable[[], object]) -> int:
    """Call `command` and return its exit status.

    An error that `classify_error` recognizes is printed as one message. Any other exception propagates.
    """
    try:
        command()
    except Exception as error:
        known_error = classify_error(error)
        if not known_error:
            raise
        print(f"iarap: {known_error}", file=sys.stderr)
        return known_error.exit_code
    except KeyboardInterrupt:
        return SIGNAL_EXIT_OFFSET + signal.SIGINT
    except SystemExit as system_exit:
        if isinstance(system_exit.code, str):
            raise
        return system_exit.code or 0
    return 0


def run_command(command: Callable[[], object]) -> None:
    """Configure the process, call `command`, and exit with its status."""
    # W&B's crash reports can only be disabled through the environment.
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # Make Hydra raise its errors, instead of printing them and exiting.
    os.environ["HYDRA_FULL_ERROR"] = "1"
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A path may contain characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, _exit_on_signal)
    raise SystemExit(execute_command(command))
