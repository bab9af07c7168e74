"""One exception for each exit status of the command line, with its message."""


class Error(Exception):
    """The base of the others."""


class BadInput(Error):
    """A recipe, a file or an argument has to be changed."""


class Failed(Error):
    """The run has stopped. The same call goes on from there."""


class Paused(Error):
    """The Slurm job that the run is in is about to end. The same call goes on from there."""
