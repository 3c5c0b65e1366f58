"""Meters, the tracer and the process monitor: all of the profiler that measures."""
