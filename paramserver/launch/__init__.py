"""How a script is started: the command line, child processes, discovery, torchrun, Slurm and Ray."""
