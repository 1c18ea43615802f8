"""Timing, memory and fault-tolerance benchmarks. `make bench` runs the timings."""
