"""The web viewer, and the report, which is the same app with a part of the data inside one file."""
