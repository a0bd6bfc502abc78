"""Choose the addresses to listen on for Unity, and check whether a player is connected."""

import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from sacnb.core.errors import InputError
from sacnb.core.interrupts import Callback

LOOPBACK = "localhost"
EDITOR_PORT = 5004
HOST_KEY = '"host: 0.0.0.0" to the hyperparameters'
PRESS_PLAY = "Press Play"  # every prompt for the Editor starts so
EDITOR_IS_GONE = "The Editor has quit or crashed: its connection is closed."
DIAL_SECONDS = 0.05
# Systems give outgoing connections a port above these. There, one player could take the next player's port.
QUIET_PORTS = range(10_000, 32_768)


def free_port(count: int = 1) -> int:
    """Return the first of `count` consecutive free ports."""
    for first in secrets.SystemRandom().sample(QUIET_PORTS[:-count], 100):
        with suppress(OSError):
            for port in range(first, first + count):
                listening_addresses(LOOPBACK, port)
            return first
    raise InputError("no free port was found on this computer's loopback address")


def _try_binding(address: str, port: int) -> None:
    """Raise OSError if the port is taken.

    The probe must not listen: a player that another thread starts holds a copy of it for a moment, and a listening
    copy would take the port.
    """
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, psutil.POSIX)  # on Windows it would share the port
        probe.bind((address, port))


def check_host(host: object) -> None:
    """Raise `InputError` unless this computer can listen on `host`."""
    try:
        _try_binding(str(host).strip("[]") or "''", 0)
    except (OSError, ValueError):
        raise InputError(f"host must be localhost, 0.0.0.0 or an address of this computer, not {host!r}") from None


def listening_addresses(host: str, port: int) -> list[str]:
    """Return the addresses for gRPC to bind, or raise OSError if one is taken.

    Unity dials `localhost`, which may resolve to either family, so loopback means both.
    """
    hosts = [host.strip("[]")]
    if host == LOOPBACK:
        hosts = ["127.0.0.1"]
        with suppress(OSError):  # IPv6 may be switched off
            _try_binding("::1", 0)
            hosts.append("::1")
    for address in hosts:
        _try_binding(address, port)
    return [f"[{address}]:{port}" if ":" in address else f"{address}:{port}" for address in hosts]


def is_connected(port: int) -> bool:
    """Return whether a player is connected to this process's port. A paused Editor stays connected."""
    with suppress(psutil.Error, OSError):
        # macOS lists the system's connections only for root, and Wine lists none for a process.
        connections = (psutil if psutil.WINDOWS else psutil.Process()).net_connections("tcp")
        return any(link.status == psutil.CONN_ESTABLISHED and link.laddr.port == port for link in connections)
    return False


def caller_of(port: int) -> int | None:
    """Return the id of the process that is connected to this port, or None if it cannot be seen from here."""
    with suppress(psutil.Error, OSError):
        connections = [link for link in psutil.net_connections("tcp") if link.status == psutil.CONN_ESTABLISHED]
        callers = {link.raddr[1] for link in connections if link.raddr and link.laddr and link.laddr[1] == port}
        for link in connections:
            if link.pid and link.raddr and link.laddr and link.raddr[1] == port and link.laddr[1] in callers:
                return link.pid
    return None


@contextmanager
def once_listening(host: str, port: int, announce: Callback) -> Iterator[None]:
    """During the block, call `announce` on a thread as soon as a port accepts connections. Any process may open it."""
    address = LOOPBACK if host.strip("[]") in ("0.0.0.0", "::") else host.strip("[]")
    has_ended = threading.Event()

    def dial() -> None:
        while not has_ended.wait(DIAL_SECONDS):
            with suppress(OSError):
                socket.create_connection((address, port), DIAL_SECONDS).close()
                announce()
                return

    dialler = threading.Thread(target=dial, daemon=True)
    dialler.start()
    try:
        yield
    finally:
        has_ended.set()
        dialler.join()


def waiting_for_play(host: str, option: str) -> str:
    """Return the prompt to press Play. `option` is the setting that would open the port to other computers."""
    if host != LOOPBACK:
        return f"{PRESS_PLAY} in the Unity Editor. sacnb listens on {host}, and anyone who reaches that can connect."
    return f"{PRESS_PLAY} in the Unity Editor. sacnb listens on this computer only: from a container, add {option}."


def pause_notice(seconds: float) -> str:
    return (
        f"The Editor has been paused or busy for {seconds:g} s. Training goes on when it does. Ctrl-C saves and ends."
    )
