"""A solver that simulates an out-of-memory kill in one job of a sweep."""

import os
import signal

from iarap.solvers.graph_solver import GraphSolver

KILLED_SEED = 1


class SelfKillingSolver(GraphSolver):
    """The graph solver, except that it kills its process if the job's seed is `KILLED_SEED`."""

    def solve(self, problem):
        if problem.seed == KILLED_SEED:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().solve(problem)
