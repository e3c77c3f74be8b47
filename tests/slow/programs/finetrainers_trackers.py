"""finetrainers' real parallel backend and trackers, called as its trainer calls them.

The 0.2.0 wheel lacks one of its own packages, and imports video libraries. Those are replaced.
"""

import importlib.machinery
import importlib.util
import os
import sys
import tempfile
from unittest.mock import MagicMock

os.environ.setdefault("WANDB_MODE", "offline")
os.environ.setdefault("WANDB_SILENT", "true")

import diffusers  # noqa: F401  (these two must look for torchvision before it is replaced)
from transformers.utils import is_torchvision_available

is_torchvision_available()
for name in ("torchvision", "decord"):
    if importlib.util.find_spec(name) is None:
        sys.modules[name] = MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))
package_dir = importlib.util.find_spec("finetrainers").submodule_search_locations[0]
if not os.path.isdir(os.path.join(package_dir, "patches", "dependencies")):
    for suffix in ("", ".diffusers", ".diffusers.peft", ".diffusers.control"):
        sys.modules["finetrainers.patches.dependencies" + suffix] = MagicMock()

from finetrainers.parallel import AccelerateParallelBackend


def main():
    logs = 0
    for report_to in ("none", "wandb"):
        with tempfile.TemporaryDirectory() as work:
            backend = AccelerateParallelBackend(world_size=1, gradient_accumulation_steps=1)
            backend.initialize_trackers([report_to], experiment_name="demo", config={"lr": 1e-4}, log_dir=work)
            for step in (1, 2, 3):
                backend.log({"global_avg_loss": 1 / step, "grad_norm": 0.5}, step=step)
                logs += 1
            backend.destroy()
    print(f"runs=2 log_calls={logs} tracker_has_timed={hasattr(backend.tracker, 'timed')}")


if __name__ == "__main__":
    main()
