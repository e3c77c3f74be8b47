"""Turns any Python value into bounded, masked JSON text."""
