"""Zero-code tracing of frameworks. Each module holds one `INTEGRATION`, found through an entry point."""
