"""Real processes that place themselves, and are killed, frozen, stopped and restarted in mid-stream."""

import contextlib
import json
import signal

import httpx
import pytest

from tests.hosting import samples
from tests.hub import Hub
from tests.processes import Command, is_alive, wait_for
from tests.tiny import save_chat_model

ASK = {"prompt": "abc " * 100, "max_tokens": 1200, "temperature": 0, "stream": True}


class Swarm(contextlib.ExitStack):
    def __init__(self, folder, hub):
        super().__init__()
        self.invite, self.servers = folder / "invite", []
        self.hub, self.env = hub, hub.environment(folder)
        self.home = {"SWARMGATE_HOME": str(folder / "home")}

    def start(self, *arguments, **env):
        return self.enter_context(Command(*arguments, env=self.env | env))

    def bootstrap(self):
        self.first = self.start("bootstrap", "--new-swarm", "--invite-file", self.invite, **self.home)
        self.first.expect("Bootstrap node at")
        return self.invite.read_text()

    def serve(self, *arguments, model="our/tiny"):
        """A server is known in /swarm by the size of its cache."""
        cache = f"{8 + len(self.servers)}MiB"
        self.servers.append(self.start("serve", model, "--join", self.invite, "--cache-size", cache, *arguments))
        return self.servers[-1]

    def state(self, model="our/tiny"):
        models = httpx.get(f"{self.url}/swarm", timeout=60).json()["models"]
        return next((one["servers"] for one in models if one["id"] == model), [])

    def serving(self):
        return sorted(one["blocks"] for one in self.state() if one["load"] and one["state"] == "serving")

    def in_use(self):
        """The server of the last blocks of the one running request."""
        busy = wait_for(
            lambda: [one for one in self.state() if one["load"] and one["load"]["sessions"] and one["blocks"] == "2:4"]
        )
        return next(server for server in self.servers if f"{busy[0]['cache_tokens']:,} tokens" in server.output)

    def stream(self, disturb=None):
        wait_for(lambda: not any(one["load"] and one["load"]["sessions"] for one in self.state()))
        pieces = []
        with httpx.stream("POST", f"{self.url}/v1/completions", json=ASK, timeout=120) as response:
            for line in filter(None, response.iter_lines()):
                pieces.append(line if "[DONE]" in line else json.loads(line[6:])["choices"][0]["text"])
                if len(pieces) == 1 and disturb:
                    disturb()
        return pieces


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swarm")
    with Hub() as hub, Swarm(folder, hub) as running:
        hub.models = {
            "our/tiny": save_chat_model(folder / "tiny"),
            "our/other": save_chat_model(folder / "other", rms_norm_eps=0.1),
        }
        running.bootstrap()
        # With guesses, this repetitive reply can end between two of a server's reports, before it is seen in use.
        gateway = running.start("gateway", "--join", running.invite, "--port", 0, "--no-speculation")
        for _ in range(4):
            running.serve("--num-blocks", 2)
        running.url = gateway.ready()
        wait_for(lambda: len(running.serving()) == 4)
        yield running
        hub.shutdown()


@pytest.fixture(scope="module")
def undisturbed(swarm):
    return swarm.stream()


# These run in order, each on what the last left.


def test_servers_that_start_together_share_out_the_blocks(swarm):
    assert swarm.serving() == ["0:2", "0:2", "2:4", "2:4"]


def test_a_frozen_server_is_routed_round_and_taken_back(swarm, undisturbed):
    frozen = []

    def freeze():
        frozen.append(swarm.in_use().process)
        frozen[0].send_signal(signal.SIGSTOP)

    assert swarm.stream(freeze) == undisturbed
    assert len(swarm.serving()) == 3
    assert samples(httpx.Client(base_url=swarm.url))["swarmgate_failovers_total", ("model", "our/tiny")] >= 1
    frozen[0].send_signal(signal.SIGCONT)
    wait_for(lambda: len(swarm.serving()) == 4)


def test_a_terminated_server_drains_and_withdraws_its_record(swarm, undisturbed):
    leaving = []
    assert swarm.stream(lambda: leaving.append(swarm.in_use().process) or leaving[0].terminate()) == undisturbed
    assert leaving[0].wait(60) == 0
    with Command("status", "--join", swarm.invite, "--json") as status:
        assert status.process.wait(120) == 0
        (model,) = json.loads(status.output)["models"]
    assert (model["complete"], sorted(model["coverage"]), len(model["servers"])) == (True, [1, 1, 2, 2], 3)


def test_when_the_last_holder_is_killed_a_server_moves_over_and_the_reply_goes_on(swarm, undisturbed):
    assert swarm.stream(lambda: swarm.in_use().process.kill()) == undisturbed
    assert swarm.serving() == ["0:2", "2:4"]


def test_nodes_outlive_the_first_and_its_invite_survives_its_restart(swarm, undisturbed):
    invite, family = swarm.invite.read_text(), swarm.first.family()
    swarm.first.process.kill()
    wait_for(lambda: not any(map(is_alive, family)))
    assert swarm.stream(lambda: swarm.in_use().daemon().kill()) == undisturbed
    assert swarm.bootstrap() == invite

    swarm.serve(model="our/other")  # With no flag but the invite, it takes all that fits.
    wait_for(lambda: len(httpx.get(f"{swarm.url}/v1/models").json()["data"]) == 2)
    wait_for(lambda: httpx.post(f"{swarm.url}/v1/completions", json={"model": "other", "prompt": "a"}).is_success)
    assert [one["blocks"] for one in swarm.state("our/other")] == ["0:4"]
