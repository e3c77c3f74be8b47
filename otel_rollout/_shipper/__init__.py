"""The detached process that carries a host's journal to the backends, and what talks to it."""
