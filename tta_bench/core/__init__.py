"""Utilities that import nothing else from the package."""
