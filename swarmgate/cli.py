"""Parse the command line, and run a command until it fails or is told to stop.

torch and hivemind take seconds to import, so commands import them only once their input is checked.
"""

import argparse
import asyncio
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from importlib.metadata import version
from typing import Any, NoReturn

import uvloop

from gateway.settings import GatewaySettings
from server.settings import ServerSettings
from swarm_core.errors import SwarmgateError
from swarm_core.machine import raise_open_file_limit
from swarm_core.settings import NodeSettings, Settings
from swarmgate import commands, members
from swarmgate.flags import add_flags, read_settings
from swarmgate.settings import PlanSettings, StatusSettings, UpSettings

Command = Callable[[Any], Coroutine[Any, Any, None]]
COMMANDS: dict[str, tuple[type[Settings], Command, str]] = {
    "up": (UpSettings, commands.up, "run a whole swarm and its gateway on this machine"),
    "serve": (ServerSettings, commands.serve, "run a block server"),
    "gateway": (GatewaySettings, commands.gateway, "serve a swarm's models over OpenAI's API"),
    "bootstrap": (NodeSettings, commands.bootstrap, "run a meeting point and relay that holds no blocks"),
    "plan": (PlanSettings, commands.plan, "say whether a model fits some machines, without downloading it"),
    "status": (StatusSettings, commands.status, "show a swarm's models, coverage and servers"),
}
ENVIRONMENT = {
    "OMP_WAIT_POLICY": "PASSIVE",  # Idle threads leave their cores to the next server on this host.
    "OPENBLAS_NUM_THREADS": "1",  # numpy multiplies nothing here.
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HIVEMIND_LOGLEVEL": "ERROR",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"swarmgate: {message}. See: {self.prog} --help\n")


def main() -> NoReturn:
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    raise_open_file_limit()
    gc.set_threshold(50_000)  # At the default, collections take a sixth of the time that the imports do.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    try:
        work = members.run_member() if sys.argv[1:] == [members.ARGUMENT] else _parse()
        uvloop.run(_until_stopped(work))
    except SwarmgateError as error:
        _exit(1, error)
    except KeyboardInterrupt:
        _exit(130)


def _parse() -> Coroutine[Any, Any, None]:
    epilog = "Each flag is also a variable, in the environment or in .env: --cache-size is SWARMGATE_CACHE_SIZE."
    parser = _Parser(prog="swarmgate", description="Run a language model across machines, behind one URL.")
    parser.add_argument("--version", action="version", version=version("swarmgate"))
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (kind, _, summary) in COMMANDS.items():
        # No abbreviations: a script that used one would break when a like flag is added.
        add_flags(
            subparsers.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False), kind
        )
    flags = vars(parser.parse_args(sys.argv[1:] or ["--help"]))
    kind, command, _ = COMMANDS[flags.pop("command")]
    return command(read_settings(kind, flags))


async def _until_stopped(work: Coroutine[Any, Any, None]) -> NoReturn:
    task = asyncio.create_task(work)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup must keep working.
            # The first signal starts a server's drain, and a second cuts it short.
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    await asyncio.wait([task])
    error = None if task.cancelled() else task.exception()
    if error and not isinstance(error, SwarmgateError):
        logging.getLogger(__name__).error("Swarmgate failed", exc_info=error)
    _exit(1 if error else 0, error)


def _exit(status: int, error: BaseException | None = None) -> NoReturn:
    """At once. A thread may be deep in a download or a compilation, and nothing of it needs finishing."""
    try:
        if isinstance(error, SwarmgateError):
            print(f"swarmgate: {error}", file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
