"""Typed records, and the run folder that holds them."""
