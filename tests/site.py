"""A swarm and its gateway on a thread of the test's process: real links and real HTTP, with the insides in view."""

import asyncio
import threading
from concurrent.futures import Future

import httpx
import openai
import torch

from gateway.catalog import Catalog
from gateway.main import http_url, run_gateway
from gateway.prompts.chat import ChatTemplate
from gateway.settings import HttpSettings
from swarm_core.checkpoints.opening import open_checkpoint
from swarm_core.net.addresses import bind
from swarm_core.progress import unreported
from swarm_core.routing.directory import Listing
from tests.swarm import LOCAL, Swarm
from tests.tiny import reference


class Site:
    def __init__(self, folder, **settings):
        self.folder, self.local = folder, reference(folder)
        self._settings = HttpSettings(**{"threads": 1, "drain_timeout": 0, **settings})
        self._ready, self._stop = Future(), Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))

    def __enter__(self):
        self._thread.start()
        url = self.url = self._ready.result(300)
        key = next(iter(self._settings.api_key), "unused")
        self.http = httpx.Client(base_url=url, timeout=120, headers={"Authorization": f"Bearer {key}"})
        options = {"base_url": f"{url}/v1", "api_key": key, "max_retries": 0, "timeout": 120}
        self.sdk = openai.OpenAI(**options, _strict_response_validation=True)
        self.offer = self.catalog.find(None)
        self.offer.ring.pace = lambda route: LOCAL
        self.name, self.tokenizer = self.offer.model.id, self.offer.model.tokenizer
        return self

    def __exit__(self, *_):
        self.http.close()
        self.sdk.close()
        self._stop.set_result(None)
        self._thread.join()

    @property
    def computed(self):
        """Tokens so far, without wrong guesses."""
        counts = self.offer.engine.laps.counts
        return self.servers[0].runner.computed // 2 - counts["guessed"] + counts["accepted"]

    def post(self, route, **body):
        response = self.http.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def use_template(self, template):
        self.tokenizer.chat_template = template
        self.offer.model.template = ChatTemplate(self.tokenizer)

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def says(self, text):
        """Parameters that make the model write this text and end: a longer match with it has a larger bias."""
        tokens = [*self.encode(text), self.tokenizer.eos_token_id]
        biases = [[tokens[max(0, end - 64) : end], 100.0 * min(end, 64)] for end in range(1, len(tokens) + 1)]
        return {"sequence_bias": biases, "do_sample": False}

    def generate(self, prompt, count, **settings):
        output = self.local.generate(torch.tensor([prompt]), max_new_tokens=count, **settings)
        return output[:, len(prompt) :].tolist()

    async def _run(self):
        try:
            async with Swarm(open_checkpoint(str(self.folder))) as swarm:
                self.servers = await swarm.serve((0, 2), (2, 4), pages=512)
                for server in self.servers:
                    listing = Listing(server.node, server.record())
                    await listing.update()
                    swarm.background(listing.keep_fresh())
                self.invite = swarm.invite.encode()
                self.catalog = Catalog(await swarm.node(None), [swarm.checkpoint], self._settings, None, unreported)
                listener = bind("127.0.0.1", 0)
                serving = run_gateway(self.catalog, listener, lambda _: self._ready.set_result(http_url(listener)))
                done, _ = await asyncio.wait(
                    [swarm.background(serving), asyncio.wrap_future(self._stop)], return_when=asyncio.FIRST_COMPLETED
                )
                done.pop().result()
        except BaseException as error:
            self._ready.set_exception(error)
