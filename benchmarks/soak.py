"""Run many requests, some abandoned, while servers are killed and restarted. Fails on any error, difference or leak.

python benchmarks/soak.py [MODEL] [--requests 1000]

One server is down at a time, so a full route always exists. All traffic is on loopback.
"""

import argparse
import contextlib
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import psutil
from spares import SwarmWithSpares, wait_for
from speed import QUESTIONS

TOKENS, CLIENTS, ABANDONED = 24, 8, 0.2
LIMIT_S = 3600
# A killed server's record lasts two minutes, and the gateway goes on dialling it for one more.
QUIET_S = 240
SLACK = 3  # A lookup in the DHT, or a call on a peer, may be under way.


def resources(swarm: SwarmWithSpares) -> dict[str, int]:
    """Of the gateway, and the most of any server. The least of several looks, to miss what is only passing."""

    def look() -> dict[str, int]:
        loads, servers = swarm.loads().values(), [psutil.Process(process.pid) for process, _ in swarm.servers.values()]
        gateway = psutil.Process(swarm.gateway.pid)
        time.sleep(0.5)
        return {
            "sessions": sum(load["sessions"] + load["idle_sessions"] for load in loads),
            "pages": sum(load["pages_used"] for load in loads),
            "gateway tasks": swarm.state()["gateway"]["tasks"],
            "gateway descriptors": gateway.num_fds(),
            "gateway daemon's descriptors": gateway.children()[0].num_fds(),
            "server tasks": max(load["tasks"] for load in loads),
            "server descriptors": max(server.num_fds() for server in servers),
        }

    looks = [look() for _ in range(12)]
    return {name: min(one[name] for one in looks) for name in looks[0]}


def leaks(before: dict[str, int], after: dict[str, int]) -> list[str]:
    return [name for name in before if after[name] > (0 if name in ("sessions", "pages") else before[name] + SLACK)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=1000)
    options = parser.parse_args()
    deadline = time.monotonic() + LIMIT_S

    with SwarmWithSpares(options.model) as swarm, ThreadPoolExecutor(CLIENTS) as clients:
        expected = {question: "".join(swarm.stream(question, TOKENS)) for question in QUESTIONS}

        def request(number: int) -> str:
            chance = random.Random(number)
            question, read = chance.choice(QUESTIONS), chance.randint(1, 10) if chance.random() < ABANDONED else None
            try:
                if time.monotonic() > deadline:
                    raise TimeoutError("the soak ran out of time")
                with contextlib.closing(swarm.stream(question, TOKENS)) as pieces:
                    text = "".join(islice(pieces, read))
            except Exception as error:
                print(f"Request {number} failed: {error}", file=sys.stderr)
                return "failed"
            if read:
                return "abandoned" if expected[question].startswith(text) else "differed"
            return "completed" if text == expected[question] else "differed"

        time.sleep(10)  # Until the servers have met each other.
        before = resources(swarm)
        requests, kills, chance = [clients.submit(request, n) for n in range(options.requests)], 0, random.Random(0)
        # One server is never killed, so that whatever it leaks adds up.
        spared = next(iter(swarm.servers))
        while not requests[-1].done():
            swarm.replace(chance.choice([server for server in swarm.servers if server != spared]))
            kills += 1
            time.sleep(chance.uniform(0, 3))
        outcomes = Counter(one.result() for one in requests)
        with contextlib.suppress(TimeoutError):
            wait_for(lambda: not leaks(before, resources(swarm)), QUIET_S)
        after = resources(swarm)

    print(f"{kills} kills. Requests: {dict(outcomes)}")
    for name in before:
        print(f"{name}: {before[name]} before, {after[name]} after")
    if leaked := leaks(before, after):
        print(f"Leaked: {', '.join(leaked)}")
    sys.exit(bool(leaked or outcomes["failed"] or outcomes["differed"]))


if __name__ == "__main__":
    main()
