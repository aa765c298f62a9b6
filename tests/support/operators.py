"""Recording the torch operators that a training step runs."""

from torch.utils._python_dispatch import TorchDispatchMode

# On a GPU, each of these operators synchronizes the host with the device or copies between them.
SYNCHRONIZING_OPS = (
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "_linalg_check_errors",
    "lift_fresh",
    "equal",
)


class OperatorRecorder(TorchDispatchMode):
    """Records the names of the torch operators that run within the context."""

    def __init__(self):
        super().__init__()
        self.operator_names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operator_names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})
