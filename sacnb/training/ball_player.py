"""The ball task as a player: a process of its own that speaks Unity's protocol."""

import os
import subprocess
import sys

from sacnb.errors import InputError
from sacnb.link.player import Player
from sacnb.link.port import Port
from sacnb.link.sockets import free_port

MOST_AGENTS, MOST_MS = 10_000, 1000


def check_scene(unity_ms: float, agents: int) -> None:
    if not 0 <= unity_ms <= MOST_MS:
        raise InputError(f"Unity's time for a step must be from 0 to {MOST_MS:,} ms, not {unity_ms:g}")
    if not (isinstance(agents, int) and 1 <= agents <= MOST_AGENTS):
        raise InputError(f"agents must be a whole number from 1 to {MOST_AGENTS:,}, not {agents!r}")


class BallPlayer(Player):
    """Each of its steps takes `unity_ms`. `answer` lets it work, `listen` waits for its message, `step` does both."""

    def __init__(self, unity_ms: float = 4, agents: int = 12, seed: int = 0, port: int | None = None) -> None:
        check_scene(unity_ms, agents)
        self._command = [sys.executable, "-m", "sacnb.training.ball_scene", str(unity_ms), str(agents)]
        super().__init__("localhost", lambda: None, base_port=port or free_port(), seed=seed)

    def _get_communicator(self, worker_id: int, base_port: int, timeout_wait: float) -> Port:
        """mlagents-envs launches only builds, so the process starts here, once its port is open."""
        port = super()._get_communicator(worker_id, base_port, timeout_wait)
        self._process = subprocess.Popen(
            [*self._command, "--mlagents-port", str(base_port)],
            stdin=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        return port
