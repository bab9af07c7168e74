"""`grpoflow doctor`: tries a machine or a cluster with a tiny random model. `examination` lists the checks."""
