"""Stands in for a GPU, to count how often tracing would wait for one."""

import collections
import sys
import traceback

import torch

READS = ("cpu", "to", "item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__", "__array__")


def count_device_reads(on_host=()):
    """To our own code every tensor but those `on_host` seems to be on a GPU. Gives the reads by what was going on."""
    reads = collections.Counter()

    def is_on_device(tensor):
        is_ours = sys._getframe(2).f_globals["__name__"].startswith("otel_rollout")
        return is_ours and not any(tensor is each for each in on_host)

    def counting(name, original):
        def read(tensor, *args, **kwargs):
            if is_on_device(tensor) and (name != "to" or "cpu" in str((args, kwargs))):
                stack = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
                place = "update" if "_inner_training_loop" in stack else "end"
                reads["between batches" if "_prepare_inputs" in stack else place] += 1
            return original(tensor, *args, **kwargs)

        return read

    torch.Tensor.is_cpu = property(lambda tensor: not is_on_device(tensor))
    for name in READS:
        setattr(torch.Tensor, name, counting(name, getattr(torch.Tensor, name)))
    return reads
