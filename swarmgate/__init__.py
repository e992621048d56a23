"""The `swarmgate` command. The only package that imports both the gateway and the server."""

__all__: list[str] = []
