"""Runs an algorithm over a stream of batches."""
