"""The share of a core that a server and its daemon use while a gateway is linked and asks for nothing.

python benchmarks/idle.py [--model MODEL]
"""

import argparse
import time

import psutil
from stacks import Stacks

SETTLE_S, IDLE_S = 15, 60  # The slowest chore, a record's renewal, comes every 20 s.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    model = parser.parse_args().model
    with Stacks() as stacks:
        stacks.gateway(model, stacks.swarm(model, 1))
        server = psutil.Process(stacks.servers[0].pid)

        def used_after(seconds: float) -> float:
            time.sleep(seconds)
            return sum(sum(process.cpu_times()[:2]) for process in (server, *server.children()))

        before = used_after(SETTLE_S)
        print(f"{(used_after(IDLE_S) - before) / IDLE_S:.2%} of a core")


if __name__ == "__main__":
    main()
