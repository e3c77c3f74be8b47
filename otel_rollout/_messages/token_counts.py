"""Counts token ids in lists, arrays and tensors, without their padding."""

from typing import Any

from otel_rollout._base.interruptions import ignoring

_MAX_ELEMENTS = 1 << 22


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "shape")


def _is_readable(array: Any) -> bool:
    """Reading a tensor on a device would wait for that device."""
    on_host = array.is_cpu if hasattr(type(array), "is_cpu") else hasattr(type(array), "__array_interface__")
    return (
        bool(on_host)
        and len(array.shape) in (1, 2)
        and array.shape[0] * array.shape[-1] ** (len(array.shape) - 1) <= _MAX_ELEMENTS
    )


def _rows(value: Any) -> Any:
    if _is_array(value):
        return [value] if len(value.shape) == 1 else value
    if not isinstance(value, (list, tuple)):
        return None
    nested = value and (isinstance(value[0], (list, tuple)) or (_is_array(value[0]) and len(value[0].shape)))
    return value if nested else [value]


def _as_list(row: Any) -> Any:
    if _is_array(row):
        return row.tolist() if _is_readable(row) else None
    return row if not row or hasattr(row[0], "__index__") else None


def _unpadded_length(row: Any, pad_id: int, pad_ends: bool) -> int:
    begin, end = 0, len(row)
    while end and row[end - 1] == pad_id:
        end -= 1
    while begin < end and row[begin] == pad_id:
        begin += 1
    return end - begin + (pad_ends and end < len(row))


def sequence_lengths(ids: Any, mask: Any = None, pad_id: int | None = None, pad_ends: bool = False) -> list[int] | None:
    """The real tokens in each sequence of a batch, or None where that cannot be known.

    `pad_ends` is for generated ids whose padding is the end-of-text token: the model wrote the first one.
    """
    if type(ids) is list and mask is None and pad_id is None and ids and type(ids[0]) is type(ids[-1]) is int:
        return [len(ids)]
    with ignoring(Exception):  # the user's own array type
        source = ids if mask is None else mask
        if _is_array(source):
            if mask is None and pad_id is None:
                # The rows of a batch are padded to one length, with an id that we were not told.
                shape = tuple(source.shape)
                return [int(shape[-1])] if len(shape) == 1 or shape[:-1] == (1,) else None
            if not _is_readable(source):
                return None
            if mask is not None:
                counts = (mask != 0).sum(-1).tolist()
                return counts if isinstance(counts, list) else [counts]
        if (rows := _rows(source)) is None:
            return None
        rows = [_as_list(row) for row in rows]
        # A list that the encoder cut ends with a mark.
        if any(row is None or (row and isinstance(row[-1], str)) for row in rows):
            return None
        if mask is not None:
            return [len(row) - row.count(0) for row in rows]
        return [len(row) if pad_id is None else _unpadded_length(row, pad_id, pad_ends) for row in rows]
    return None


def count_tokens(ids: Any, mask: Any = None, pad_id: int | None = None, pad_ends: bool = False) -> int | None:
    lengths = None if ids is None else sequence_lengths(ids, mask, pad_id, pad_ends)
    return None if lengths is None else sum(lengths)
