"""The hosts of a run, which meet in an all-gather on their CPUs, so that no meeting queues behind a search.

Every meeting opens with the same small message, so a host that fails or is stopped can say so at
whichever meeting the others have come to.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from a3jax.core.errors import InputError, Interrupted
from a3jax.engine import archive
from a3jax.engine.archive import Arrays
from a3jax.transforms.meshes import outside_mesh

# Messages are sent in chunks of these sizes only, since each size is one compilation.
_CHUNKS = (1 << 12, 1 << 16, 1 << 19, 1 << 22)


class _Status(enum.IntEnum):
    READY = 0
    WORKING = 1
    STOPPED = 2
    FAILED = 3


class HostLost(InputError):
    known_to_all_hosts = True


class Hosts:
    """All the processes of `jax.distributed`, or with `together=False` this one alone."""

    def __init__(self, together: bool = True) -> None:
        self.count: int = jax.process_count() if together else 1
        # Not `jax.process_index()`, since a TPU pod can number its hosts otherwise than their CPUs do.
        places = _meeting_place().devices.tolist() if self.count > 1 else []
        self.index = next((i for i, d in enumerate(places) if d.process_index == d.client.process_index()), 0)

    @property
    def leads(self) -> bool:
        return self.index == 0

    @property
    def notes(self) -> list[str]:
        """The remarks on the hosts that the report should make."""
        if self.count > 1 and _meeting_place().devices[0].platform != "cpu":
            return ["JAX's CPU backend is off, so the hosts met on their accelerators, which is slower."]
        return []

    def gather(self, arrays: Mapping[str, Any]) -> list[Arrays]:
        """Sends these arrays to all the hosts, and returns those of every host."""
        if self.count == 1:
            return [{name: np.asarray(value) for name, value in arrays.items()}]
        data, parts = archive.pack(arrays), None
        while parts is None:
            parts = self._exchange(_Status.READY, data)
        return [archive.unpack(part) for part in parts]

    def gather_json(self, value: Any) -> list[Any]:
        """Like `gather`, for a value that JSON can hold."""
        return [archive.to_json(host["json"]) for host in self.gather({"json": archive.from_json(value)})]

    def meet(self) -> None:
        """Waits until every host has come here."""
        self.gather({})

    def from_leader(self, read: Callable[[], Arrays]) -> Arrays:
        return self.gather(read() if self.leads else {})[0]

    def pulse(self) -> None:
        """Says that this host is still at work, so that no wait outlasts the collective's time limit."""
        if self.count > 1:
            self._exchange(_Status.WORKING, b"")

    @contextlib.contextmanager
    def in_step(self) -> Iterator[None]:
        """Passes any failure or interruption within on to the other hosts."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if self.count > 1 and not _known_to_all(error):
                status = _Status.FAILED if isinstance(error, Exception) else _Status.STOPPED
                with contextlib.suppress(InputError, Interrupted):
                    self._exchange(status, (str(error) or type(error).__name__).encode(errors="replace"))
                error.known_to_all_hosts = True  # type: ignore[union-attr]
            raise

    def _exchange(self, status: _Status, data: bytes) -> list[bytes] | None:
        """Holds one meeting. Returns every host's data, or None while any host is still at work."""
        statuses, high, low = self._all_gather(np.array([status, *divmod(len(data), 1 << 30)], np.int32)).T
        worst = statuses.max()
        if worst == _Status.WORKING:
            return None
        lengths = ((high.astype(np.int64) << 30) + low) * (statuses == worst)
        parts = self._all_gather_bytes(data, lengths)
        if worst == _Status.READY:
            return parts
        host = int(statuses.argmax())
        error: Any = InputError(f"On host {host}: {parts[host].decode()}")
        if worst == _Status.STOPPED:
            error = Interrupted(f"Host {host} was stopped.")
        error.known_to_all_hosts = True
        raise error

    def _all_gather_bytes(self, data: bytes, lengths: np.ndarray) -> list[bytes]:
        longest = int(lengths.max())
        size = next((size for size in _CHUNKS if size >= longest), _CHUNKS[-1])
        parts = [bytearray() for _ in lengths]
        for start in range(0, longest, size):
            chunk = np.frombuffer(data[start : start + size].ljust(size, b"\0"), np.uint8)
            for part, row, length in zip(parts, self._all_gather(chunk), lengths, strict=True):
                part += row[: max(length - start, 0)].tobytes()
        return [bytes(part) for part in parts]

    @outside_mesh()
    def _all_gather(self, array: np.ndarray) -> np.ndarray:
        mesh = _meeting_place()
        own = jax.device_put(array[None], mesh.devices[self.index])
        shape, by_host = (self.count, *array.shape), jax.NamedSharding(mesh, jax.P("hosts"))
        try:
            spread = jax.make_array_from_single_device_arrays(shape, by_host, [own])
            whole = jax.jit(_unchanged, out_shardings=jax.NamedSharding(mesh, jax.P()))(spread)
            return np.asarray(whole.addressable_data(0))
        except (jax.errors.JaxRuntimeError, ValueError) as error:  # Gloo's failures come as either
            cause = str(error).strip().partition("\n")[0][:300]
            raise HostLost(
                f"Another host has died or can't be reached. With an output folder, the same command "
                f"resumes the run. ({cause})"
            ) from error


@functools.cache
def _meeting_place() -> jax.sharding.Mesh:
    """One device of each host: a CPU, unless that backend is off or doesn't span the hosts."""
    try:
        by_host = {device.process_index: device for device in jax.devices("cpu")}
    except RuntimeError:
        by_host = {}
    if len(by_host) < jax.process_count():
        by_host = {device.process_index: device for device in jax.devices()}
    return jax.sharding.Mesh([by_host[host] for host in sorted(by_host)], "hosts")


def _unchanged(array: jax.Array) -> jax.Array:
    return array


def _known_to_all(error: BaseException | None) -> bool:
    """Whether the other hosts know of this error or of one that led to it. They then won't meet for it."""
    return error is not None and (hasattr(error, "known_to_all_hosts") or _known_to_all(error.__context__))
