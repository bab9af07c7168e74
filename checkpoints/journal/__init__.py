"""The journal: every completion and score of a run, kept so that none is paid for twice."""
