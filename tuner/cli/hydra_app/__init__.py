"""Hydra: from a command line to one config for each job."""
