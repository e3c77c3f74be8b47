"""Runs at the start of each Python that a slow test starts. The fast tests cover Python's own settings."""

import atexit
import gc

# A quarter of the time of a program that imports torch, verl or MLflow would go on looking for garbage among their
# modules, as they load and again at exit.
gc.set_threshold(50_000, 20, 20)
atexit.register(gc.freeze)
