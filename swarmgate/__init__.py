"""The `swarmgate` command. The only package that imports both the gateway and the server."""

from swarmgate.platforms import system_problem

# Here, since on such a system the command's own imports would fail before it could say anything.
if system_problem():
    raise SystemExit(system_problem())

__all__: "list[str]" = []
