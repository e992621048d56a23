"""The image's health check: whether the gateway or the node on SWARMGATE_PORT answers."""

import os
import socket
import sys

port = int(os.environ["SWARMGATE_PORT"])
try:
    with socket.create_connection(("127.0.0.1", port), timeout=5) as connection:
        connection.sendall(b"GET /livez HTTP/1.1\r\nHost: localhost\r\n\r\n")
        answer = connection.makefile("rb").readline(200)
except OSError as error:
    sys.exit(f"Nothing answers on port {port}: {error}")
# A block server or a bootstrap node speaks libp2p, which greets every caller.
if not (answer.startswith(b"HTTP/1.1 200 ") or b"/multistream/" in answer):
    sys.exit(f"Port {port} answered {answer!r}")
