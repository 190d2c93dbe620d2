"""What the run is doing, as measured on the server.

`Monitor.snapshot()` gives plain values:
    mode, compress (the codec in use), version, epoch, loss, metrics, and under "workers", for each: id, name, share
    (samples in its last push), pushes, samples, staleness_mean, staleness_max, bytes_up, bytes_down, seconds_busy.
"""

from dataclasses import dataclass
from typing import Any

from paramserver.protocol.messages import Push
from paramserver.server.compression import Compression
from paramserver.server.peers import Peer
from paramserver.server.store import Store


@dataclass
class WorkerRecord:
    peer: Peer
    pushes: int = 0
    samples: int = 0
    share: int = 0
    staleness_sum: int = 0
    staleness_max: int = 0
    seconds_busy: float = 0.0


class Monitor:
    def __init__(self, store: Store, mode: str, compression: Compression) -> None:
        self.epoch = 0
        self.workers: dict[int, WorkerRecord] = {}
        self._store, self._mode, self._compression = store, mode, compression

    def joined(self, peer: Peer) -> None:
        self.workers[peer.id] = WorkerRecord(peer)

    def lost(self, peer: Peer) -> None:
        del self.workers[peer.id]

    def accepted(self, peer: Peer, push: Push, staleness: int) -> None:
        record = self.workers[peer.id]
        record.pushes += 1
        record.samples += push.samples
        record.share = push.samples
        record.staleness_sum += staleness
        record.staleness_max = max(record.staleness_max, staleness)
        record.seconds_busy += push.busy

    def snapshot(self) -> dict[str, Any]:
        return {
            "mode": self._mode,
            "compress": self._compression.name,
            "version": self._store.version,
            "epoch": self.epoch,
            "loss": self._store.totals.loss,
            "metrics": self._store.totals.metrics,
            "workers": [
                {
                    "id": record.peer.id,
                    "name": record.peer.name,
                    "share": record.share,
                    "pushes": record.pushes,
                    "samples": record.samples,
                    "staleness_mean": record.staleness_sum / max(1, record.pushes),
                    "staleness_max": record.staleness_max,
                    "bytes_up": record.peer.bytes_up,
                    "bytes_down": record.peer.bytes_down,
                    "seconds_busy": record.seconds_busy,
                }
                for record in self.workers.values()
            ],
        }
