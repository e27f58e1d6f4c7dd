"""All that a worker offers. The last two serve a worker that another one has started."""

from multiprocessing.connection import Connection

from servetune.tuner.trials.trial import Progress
from servetune.tuner.worker.device import Devices
from servetune.tuner.worker.engine_bench import EngineBench
from servetune.tuner.worker.handoff import ContextRole
from servetune.tuner.worker.head_training import Training
from servetune.tuner.worker.rank import FollowingRank
from servetune.tuner.worker.server_engine import ServerEngine
from servetune.tuner.worker.serving import Servings
from servetune.tuner.worker.specs import open_source
from servetune.tuner.worker.text import Texts
from servetune.tuner.worker.tiles import TileOperands, TileTiming


def all_services(report: Progress, connection: Connection) -> list[object]:
    operands = TileOperands()
    return [
        Devices(),
        Texts(open_source),
        Servings(report, before_serving=operands.release),
        ServerEngine(connection, before_serving=operands.release),
        TileTiming(report, operands),
        EngineBench(report),
        Training(report),
        FollowingRank(connection),
        ContextRole(connection),
    ]
