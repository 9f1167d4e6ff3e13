"""What runs in worker processes. The gateway imports `messages` from here, and nothing else."""
