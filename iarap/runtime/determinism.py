"""Isolation of a job from torch's global state: the random generator, the precision and the algorithms."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from threading import RLock

import torch

_GENERATOR_LOCK = RLock()  # all threads of a process use the same global generator


@contextmanager
def seed_generator(seed: int) -> Iterator[None]:
    """Seed torch's global generator with `seed` within the context, and restore its state on exit.

    Other threads can still sample from the generator within the context. Use `reserve_generator` to
    initialize weights.
    """
    with _GENERATOR_LOCK:
        previous_state = torch.get_rng_state()
        torch.default_generator.manual_seed(seed)
    try:
        with torch.inference_mode(False):
            yield
    finally:
        with _GENERATOR_LOCK:
            torch.set_rng_state(previous_state)


@contextmanager
def reserve_generator(seed: int = 0) -> Iterator[None]:
    """Apply `seed_generator(seed)`, and block other threads from seeding until the context exits."""
    with _GENERATOR_LOCK, seed_generator(seed):
        yield


@contextmanager
def _enforce_float32_matmul() -> Iterator[None]:
    """Use full float32 precision for matrix products within the context.

    torch has a global precision setting and one for each backend. Writing the global one overwrites the
    others, so all of them are restored.
    """
    with ExitStack() as stack:
        for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):  # type: ignore[attr-defined, unused-ignore]
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        with suppress(RuntimeError):  # the global setting is unreadable after a per-backend change
            stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield


@contextmanager
def enforce_determinism(device: torch.device) -> Iterator[None]:
    """Use full float32 precision and, on a CUDA `device`, deterministic algorithms within the context.

    TF32 and half precision keep three significant digits, which is too few for finite differences. The
    caller's settings are restored on exit.
    """
    with ExitStack() as stack, _enforce_float32_matmul(), torch.autocast(device.type, enabled=False):
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
            stack.callback(torch.set_deterministic_debug_mode, "default")
            torch.set_deterministic_debug_mode("warn")  # operators with no deterministic kernel still run
        yield
