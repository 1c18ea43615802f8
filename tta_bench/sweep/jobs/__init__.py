"""The jobs of a sweep. Each declares a key, dependencies and resources."""
