"""Which peers failed lately. They are avoided for longer each time, and forgiven."""

FIRST_S, LONGEST_S = 5.0, 300.0
FORGIVEN_S = 600.0


class Health:
    def __init__(self) -> None:
        self._failures: dict[str, tuple[int, float]] = {}  # How many, and when the last was.

    def failed(self, peer: str, now: float) -> None:
        self._failures = {known: entry for known, entry in self._failures.items() if now - entry[1] < FORGIVEN_S}
        count, last = self._failures.get(peer, (0, -FIRST_S + now))
        # One failure is reported by every step that it hit.
        self._failures[peer] = (count + (now - last >= 1), now)

    def avoids(self, peer: str, now: float) -> bool:
        count, last = self._failures.get(peer, (0, now))
        return count > 0 and now - last < min(FIRST_S * 2 ** min(count - 1, 10), LONGEST_S)
