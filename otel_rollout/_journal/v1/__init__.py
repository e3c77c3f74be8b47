"""Format 1: a line for each record, then one Parquet file for each segment."""
