"""Readers from files to lists of `Sample`: the user's directories and manifests, and one module per public dataset.

A public dataset's reader finds its label file by name anywhere below the data directory, so a download may be extracted
into a directory of any name.
"""
