"""What a gateway knows of one sequence's cache on its route. No I/O."""

import secrets
from dataclasses import dataclass, field

from swarm_core.protocol.messages import Route, Step


@dataclass(eq=False)
class Session:
    route: Route
    id: bytes = field(default_factory=lambda: secrets.token_bytes(16), repr=False)  # To know it is to be allowed.
    confirmed: int = 0  # Tokens that every hop holds.
    _serial: int = 0

    def step(self, size: int, keep: int) -> Step:
        """The next step. After a failure it starts at the same place, which rolls back the hops that got ahead."""
        self._serial += 1
        return Step(self.id, self._serial, self.confirmed, size, keep)

    def confirm(self, step: Step) -> None:
        self.confirmed = step.start + step.size
