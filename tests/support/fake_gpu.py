"""An emulated GPU: its tensors are stored on the CPU, but follow CUDA's rules for mixing devices."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.overrides import TorchFunctionMode

GPU = torch.device("cuda", 0)
CPU = torch.device("cpu")
# These functions accept tensors on two devices, or read only their metadata.
CROSS_DEVICE_FUNCTIONS = {
    "copy_",
    "__set__",
    "_has_compatible_shallow_copy_type",  # called by `Module.to`
    "view_as",
    "expand_as",
    "reshape_as",
}


class GpuTensor(torch.Tensor):
    """A CPU tensor that is tagged as being on the GPU."""

    # As for a Parameter, results do not inherit this class. `FakeGpu` tags them instead.
    __torch_function__ = torch.nn.Parameter.__torch_function__


class FakeGpuGenerator(torch.Generator):
    """A CPU generator whose `device` property returns the constructor's `device` argument."""

    def __new__(cls, device=CPU):
        return super().__new__(cls)

    def __init__(self, device=CPU):
        self.reported_device = torch.device(device)

    @property
    def device(self):
        return self.reported_device


def is_on_gpu(value):
    return isinstance(value, GpuTensor)


def find_tensors(value):
    """Return the tensors in `value`, which may be a nested list, tuple or dict."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        return find_tensors(list(value.values()))
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in find_tensors(item)]
    return []


def tag_device(tensor, on_gpu):
    if is_on_gpu(tensor) == on_gpu:
        return tensor
    return tensor.as_subclass(GpuTensor if on_gpu else torch.Tensor)


def tag_gpu_result(result):
    """Return the `result` of a torch function, with each of its tensors tagged as being on the GPU."""
    if isinstance(result, torch.Tensor):
        return tag_device(result, on_gpu=True)
    if isinstance(result, list | tuple) and find_tensors(result):
        return type(result)([tag_gpu_result(item) for item in result])
    return result


def emulate_tensor_to(tensor, *args, **kwargs):
    """Emulate `tensor.to(*args, **kwargs)`, which returns a copy if the device changes."""
    on_gpu = is_on_gpu(tensor)
    dtype = tensor.dtype
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            on_gpu = is_on_gpu(value)
            dtype = value.dtype
        elif isinstance(value, str | torch.device):
            on_gpu = torch.device(value).type == "cuda"
        elif isinstance(value, torch.dtype):
            dtype = value
    needs_copy = on_gpu != is_on_gpu(tensor) or kwargs.get("copy", False)
    return tag_device(tensor.to(dtype, copy=needs_copy), on_gpu)


def check_same_device(function_name, args, tensors):
    """Raise RuntimeError if `tensors` mix devices in a manner that CUDA rejects.

    A CPU tensor may be combined with GPU tensors if it is a scalar, an index, or assigned to a slice.
    """
    if function_name in CROSS_DEVICE_FUNCTIONS:
        return
    if function_name in ("__getitem__", "__setitem__"):
        indexed_tensor, index, *assigned_values = args
        index_tensors = find_tensors(index)
        has_gpu_index = any(is_on_gpu(tensor) and tensor.dim() > 0 for tensor in index_tensors)
        if has_gpu_index and not is_on_gpu(indexed_tensor):
            raise RuntimeError("A CPU tensor is indexed by a GPU tensor")
        if not index_tensors:
            return
        tensors = [value for value in (indexed_tensor, *assigned_values) if isinstance(value, torch.Tensor)]
    has_gpu_tensor = any(map(is_on_gpu, tensors))
    if has_gpu_tensor and any(tensor.dim() > 0 and not is_on_gpu(tensor) for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {function_name}")


class FakeGpu(TorchFunctionMode):
    """A context manager that emulates the device "cuda".

    `function_names` records the names of the torch functions that ran on the emulated device.
    """

    def __init__(self):
        super().__init__()
        self.function_names = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        kwargs = dict(kwargs or {})
        if name == "cpu":
            return emulate_tensor_to(*args, CPU, **kwargs)
        if name in ("to", "type_as"):
            return emulate_tensor_to(*args, **kwargs)

        tensors = find_tensors((args, kwargs))
        on_gpu = any(map(is_on_gpu, tensors))
        if on_gpu and function == torch.Tensor.device.__get__:
            return GPU
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("A GPU tensor cannot be converted to NumPy")
        if kwargs.get("device") is not None and name != "_parse_to":  # `Module.to` parses its arguments
            on_gpu = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = CPU
        else:
            check_same_device(name, args, tensors)
        generator = kwargs.get("generator")
        if generator and (generator.device.type == "cuda") != on_gpu:
            raise RuntimeError(f"The generator is on another device, in {name}")

        result = function(*args, **kwargs)
        if not on_gpu or name == "copy_":
            return result
        self.function_names.add(name)
        return tag_gpu_result(result)


class FakeGpuAccelerator(CPUAccelerator):
    """A CPU accelerator that accepts a CUDA device."""

    def setup_device(self, device):
        pass


def build_fake_gpu_trainer(accelerator, devices, strategy, **arguments):
    """Return a Lightning Trainer that uses the emulated GPU instead of the CUDA accelerator."""
    if accelerator == "cpu":
        return Trainer(accelerator=accelerator, devices=devices, strategy=strategy, **arguments)
    assert accelerator == "cuda"
    assert devices == [0]
    assert strategy == "auto"
    return Trainer(strategy=SingleDeviceStrategy(GPU, FakeGpuAccelerator()), **arguments)
