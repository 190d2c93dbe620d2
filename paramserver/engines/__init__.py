"""Thin adapters to what starts processes on a cluster: torchrun, Slurm and Ray."""
