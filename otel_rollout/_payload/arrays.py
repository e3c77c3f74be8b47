"""Arrays, tensors and images, recognised without importing their libraries."""

import math
from typing import Any

_MAX_ELEMENTS = 1024
_MAX_VECTOR_ELEMENTS = 1 << 18  # token ids, masks and logprobs of a long rollout
_MAX_BYTES = 8 << 20  # an array of strings pads each to the longest


def is_array(value: object) -> bool:
    return hasattr(type(value), "shape") and (hasattr(type(value), "dtype") or hasattr(type(value), "columns"))


def is_image(value: object) -> bool:
    return hasattr(type(value), "getbands")


def _in_host_memory(array: Any) -> bool:
    if hasattr(type(array), "is_cpu"):
        return bool(array.is_cpu) and not array.is_sparse
    return hasattr(type(array), "__array_interface__")


def array_values(array: Any) -> Any:
    """The array as Python values, or None if it is large or reading it would wait for a device."""
    if not _in_host_memory(array):
        return None
    size = math.prod(array.shape)
    if size * getattr(array, "itemsize", 1) > _MAX_BYTES or (not size and max(array.shape) > _MAX_ELEMENTS):
        return None
    if size <= _MAX_ELEMENTS or (size <= _MAX_VECTOR_ELEMENTS and size == max(array.shape)):
        return array.tolist()
    return None


def describe_array(array: Any) -> dict[str, Any]:
    description = {"type": type(array).__name__, "shape": list(array.shape)}
    for name in ("dtype", "device"):
        if hasattr(type(array), name):
            description[name] = str(getattr(array, name))
    return description


def describe_image(image: Any) -> dict[str, Any]:
    return {"type": type(image).__name__, "shape": [image.height, image.width], "dtype": image.mode}
