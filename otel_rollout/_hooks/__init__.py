"""Patching other libraries when they are imported. It knows nothing of spans."""
