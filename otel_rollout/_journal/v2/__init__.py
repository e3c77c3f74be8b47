"""Format 2: format 1 with checksums, and with each long value of a rollout stored once."""
