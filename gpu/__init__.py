"""The workers, and the cluster that they run on."""
