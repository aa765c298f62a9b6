"""The exceptions that are reported to the user without a traceback, each with its exit status."""

import errno
from pathlib import Path
from typing import NamedTuple

PROCESS_KILLED_MESSAGE = (
    "The job's process was killed, most likely for lack of memory. Run smaller jobs, or fewer in parallel."
)
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Remedy(NamedTuple):
    """The suggested fix for an error or a defect.

    Attributes:
        text: The advice for users of the command and the API.
        setting: The setting or argument that `text` says to change. An interface that lacks it, such as the
            editor, substitutes different advice.
    """

    text: str
    setting: str | None = None


class IarapError(Exception):
    """A failure that the command reports as one message, without a traceback.

    Attributes:
        cause: The description of the failure.
        remedy: How to fix it, if `cause` does not include that.
        exit_code: The exit status of the command.
    """

    exit_code = 1

    def __init__(self, cause: str, remedy: Remedy | None = None) -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy.text}" if self.remedy else self.cause


class InputError(IarapError, ValueError):
    """An input is invalid. The message names the file or the setting, the cause and the remedy."""

    exit_code = 2


class DivergedError(IarapError):
    """Training produced non-finite values, so there is no result."""

    def __init__(self, cause: str | None = None, remedy: Remedy | None = None) -> None:
        if cause is None:
            cause = "Training diverged, so no result was written."
            remedy = Remedy("Lower optimizer.lr, or check the units of the handles.", setting="optimizer.lr")
        super().__init__(cause, remedy)


class OutOfMemoryError(IarapError):
    """The machine or its GPU ran out of memory, or the system killed a job's process."""

    exit_code = 4


def check_time(time: float) -> None:
    """Raise InputError unless the `time` of an animation or a morph is in [0, 1]."""
    if not 0 <= time <= 1:
        raise InputError(f"The time must be a number from 0 to 1, got {time}.")


def build_write_error(path: Path | str, error: OSError) -> InputError:
    """Return the error to report when writing `path` fails with `error`."""
    action = "Free disk space, or choose" if error.errno in DISK_FULL_ERRNOS else "Choose"
    remedy = Remedy(f"{action} another output path.", setting="out")
    return InputError(f"{path}: cannot be written ({error.strerror or error}).", remedy)
