"""A modelled worker that can be asked to serve. It logs the tiles that it is given, and refuses."""

from modelled_host import Host
from servetune.runtime.base.errors import BadInput
from servetune.tuner.processes.loop import answer_calls
from servetune.tuner.processes.services import EngineService


class EngineHost(Host, EngineService):
    def context(self, config):
        return 64, []

    def serve(self, config, context, tiles):
        self._called("serve", [f"{shape} {tile}" for shape, tile in tiles])
        raise BadInput("it has no model")


if __name__ == "__main__":
    answer_calls(lambda *_: [EngineHost()])
