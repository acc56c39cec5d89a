"""`redline bench`: generates a workload, sends it, and computes its metrics and warnings."""
