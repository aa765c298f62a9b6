"""A background thread for slow jobs, so that a drag never waits for a solve."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple


class JobCancelled(BaseException):
    """Raised inside a cancelled job. It is not an Exception, so that error handlers do not catch it."""


class _Job(NamedTuple):
    name: str | None
    function: Callable[[], None]
    start_time: float  # the earliest one, on the clock of `time.monotonic`


class BackgroundWorker:
    """Runs jobs one at a time, in order of submission. A named job cancels earlier jobs of that name.

    Args:
        on_failure: Called on the worker's thread with each exception that a job raises.
        on_idle: Called on the worker's thread whenever no jobs remain.
    """

    def __init__(self, on_failure: Callable[[Exception], None], on_idle: Callable[[], None]) -> None:
        self._on_failure = on_failure
        self._on_idle = on_idle
        self._condition = threading.Condition()
        self._pending_jobs: list[_Job] = []
        self._running_job: _Job | None = None
        self._is_running_job_cancelled = False
        self._is_closed = False
        self._thread = threading.Thread(target=self._run_jobs, daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        with self._condition:
            return bool(self._running_job or self._pending_jobs)

    def submit_job(self, name: str | None, function: Callable[[], None], delay: float = 0.0) -> None:
        """Run `function` after at least `delay` seconds. A job without a `name` cannot be cancelled."""
        with self._condition:
            if name:
                self.cancel_job(name)
            self._pending_jobs.append(_Job(name, function, time.monotonic() + delay))
            self._condition.notify()

    def clear_delays(self) -> None:
        """Remove the delay of each pending job, so that it is due immediately."""
        with self._condition:
            if self._pending_jobs:
                self._pending_jobs = [job._replace(start_time=0.0) for job in self._pending_jobs]
                self._condition.notify()

    def cancel_job(self, name: str) -> None:
        """Remove the pending job with this `name`. A running one stops at `raise_if_cancelled`."""
        with self._condition:
            self._pending_jobs = [job for job in self._pending_jobs if job.name != name]
            if self._running_job and self._running_job.name == name:
                self._is_running_job_cancelled = True

    def raise_if_cancelled(self) -> None:
        """Raise JobCancelled if the running job was cancelled. Jobs call this at cancellation points."""
        if self._is_running_job_cancelled:
            raise JobCancelled

    def close(self) -> None:
        """Cancel the named jobs, wait for the unnamed ones, and stop the thread."""
        with self._condition:
            for job in [*self._pending_jobs, self._running_job]:
                if job and job.name:
                    self.cancel_job(job.name)
            self._is_closed = True
            self._condition.notify()
        self._thread.join()

    def _wait_for_job(self) -> _Job | None:
        """Block until a job is due and return it, or return None once the worker is closed and idle."""
        with self._condition:
            self._running_job = None
            self._is_running_job_cancelled = False
            while self._pending_jobs or not self._is_closed:
                now = time.monotonic()
                due_job = next((job for job in self._pending_jobs if job.start_time <= now), None)
                if due_job:
                    self._pending_jobs.remove(due_job)
                    self._running_job = due_job
                    return due_job
                if not self._pending_jobs:
                    self._on_idle()
                timeout = min((job.start_time - now for job in self._pending_jobs), default=None)
                self._condition.wait(timeout)
        return None

    def _run_jobs(self) -> None:
        while job := self._wait_for_job():
            try:
                job.function()
            except JobCancelled:
                pass
            except Exception as error:
                self._on_failure(error)
