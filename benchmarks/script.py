"""What `paramserver server` is given. That command runs in a forked process, which already holds the loop to run."""

from benchmarks import cluster

cluster.server_script()
