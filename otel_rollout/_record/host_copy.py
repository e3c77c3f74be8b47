"""Brings tensors to the host's memory, with one wait for the device however many there are."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from otel_rollout._payload.arrays import is_array


def _is_tensor(value: Any) -> bool:
    return hasattr(type(value), "is_cpu")


def _holds_arrays(value: Any) -> bool:
    """A list of numbers is known by its first, and is not gone through."""
    first = next((each for each in value if each is not None), None) if isinstance(value, list | tuple) else None
    return isinstance(first, list | tuple | Mapping) or is_array(first)


def _tensors_in(value: Any) -> Iterator[Any]:
    if _is_tensor(value):
        yield value
    elif isinstance(value, Mapping) or _holds_arrays(value):
        # A batch has thousands of rows, which may be on the host already.
        passed_over = (type(None), getattr(sys.modules.get("numpy"), "ndarray", None))
        for each in value.values() if isinstance(value, Mapping) else value:
            if type(each) not in passed_over:
                yield from _tensors_in(each)


def _plain(tensor: Any) -> Any:
    if "numpy" not in sys.modules:
        return tensor.tolist()
    # numpy has no bfloat16.
    return (tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor).numpy()


def _copy_together(tensors: list[Any]) -> Iterator[Any]:
    torch = sys.modules["torch"]
    # 32-bit floats hold every token id exactly.
    dtype = torch.float64 if any(each.dtype == torch.float64 for each in tensors) else torch.float32
    joined = torch.cat([each.detach().reshape(-1).to(dtype) for each in tensors]).cpu()
    for piece, tensor in zip(joined.split([each.numel() for each in tensors]), tensors, strict=True):
        yield (
            piece.reshape(tensor.shape) if tensor.is_floating_point() else piece.reshape(tensor.shape).to(tensor.dtype)
        )


def to_host(values: Any) -> Any:
    """The same lists and dicts, with each torch tensor in them as a numpy array. A GPU is read only once."""
    copies, by_device = {}, defaultdict(list)
    for key, tensor in {id(each): each for each in _tensors_in(values)}.items():
        if tensor.is_cpu:
            copies[key] = _plain(tensor.detach())
        else:
            by_device[tensor.device].append(tensor)
    for tensors in by_device.values():
        copies.update(zip(map(id, tensors), map(_plain, _copy_together(tensors)), strict=True))

    def copied(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: copied(each) for name, each in value.items()}
        return list(map(copied, value)) if _holds_arrays(value) else copies.get(id(value), value)

    return copied(values) if copies else values
