"""Submits a job to a cluster, through Slurm, XPK or a JobSet."""
