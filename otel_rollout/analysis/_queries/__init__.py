"""Each question about a run, as a function that returns plain data."""
