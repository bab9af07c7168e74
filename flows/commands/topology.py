import json

from flows.terminal import say
from gpu.cluster.topology import read_topology


def main() -> None:
    say(json.dumps(read_topology()))
