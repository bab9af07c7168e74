"""An MCP server as a program, and clients for it."""

import sys

from mcp import Client, StdioServerParameters
from mcp.server import MCPServer

server, _counted = MCPServer("counter"), []
client = Client(StdioServerParameters(command=sys.executable, args=[__file__]))
absent = Client(StdioServerParameters(command=sys.executable, args=["-c", "exit(1)"]))


@server.tool()
def count(by: int) -> int:
    """Adds to a running total."""
    _counted.append(by)
    return sum(_counted)


if __name__ == "__main__":
    server.run()
