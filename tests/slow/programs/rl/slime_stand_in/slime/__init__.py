"""A stand-in for slime 0.3.1, which is not on PyPI. It has the names, signatures and order of calls that we rely on."""
