"""Runs a sweep on Slurm, as job arrays that are submitted through submitit."""
