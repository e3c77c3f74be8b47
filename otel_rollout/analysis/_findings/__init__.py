"""What went wrong with the learning. Each check is a function that yields findings; `collect` runs and orders them."""
