"""The Python interface to sweeps: running one, and replaying one of its streams."""
