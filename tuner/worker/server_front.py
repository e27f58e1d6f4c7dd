"""The entry of the process that speaks HTTP for a server, and holds its tokenizer."""

import asyncio
import gc
import resource
import signal
from collections.abc import Awaitable, Callable
from functools import partial
from multiprocessing.connection import Connection

from servetune.runtime.base.notices import Notice
from servetune.runtime.server.front import serve_http
from servetune.runtime.server.intake import Intake
from servetune.runtime.server.settings import ServerSettings
from servetune.runtime.weights.text import ModelText
from servetune.tuner.config.sections.serving import ModelConfig
from servetune.tuner.processes.loop import answer_calls, received_socket
from servetune.tuner.processes.services import FrontService


class ServerFront(FrontService):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def serve(self, model: ModelConfig, settings: ServerSettings) -> str | None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the command says when to drain
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # 1024 is below a full queue
        listener, link = received_socket(self._connection), received_socket(self._connection)
        text = ModelText(model.path, model.random_weights, model.revision)
        intake = Intake(text, settings)
        gc.freeze()  # a full collection over transformers' modules would stall every stream
        gc.collect()  # or the next would wait for a quarter as much garbage as there are frozen objects
        on_ready = partial(self._connection.send, ("ready", _notices(text)))
        return asyncio.run(
            self._until_told_to_drain(partial(serve_http, intake, settings, listener, link, on_ready))
        )

    async def _until_told_to_drain(
        self, serve: Callable[[asyncio.Future[None]], Awaitable[str | None]]
    ) -> str | None:
        loop = asyncio.get_running_loop()
        stop: asyncio.Future[None] = loop.create_future()

        def on_message() -> None:
            loop.remove_reader(self._connection)
            stop.set_result(None)

        loop.add_reader(self._connection, on_message)
        lost = await serve(stop)
        if stop.done():
            self._connection.recv()  # or it would be taken for a call
        return lost


def _notices(text: ModelText) -> list[Notice]:
    if text.tokenizer is None:
        return ["The model has no tokenizer, so prompts and answers are token ids."]
    defaults = ", ".join(f"{name}={value}" for name, value in text.sampling_defaults.items())
    return [f"Unless a request says otherwise, generation_config.json sets {defaults}."] if defaults else []


if __name__ == "__main__":
    answer_calls(lambda _, connection: [ServerFront(connection)])
