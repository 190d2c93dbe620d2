"""Cuts a call's spare samples for the machines that come for more. The script's thread and the driver's both ask."""

import threading
import time
from collections.abc import Callable
from functools import partial

from paramserver.core.spare import Spare
from paramserver.core.work import SERVER, WorkerId
from paramserver.parallel.replay import AssignedPiece
from paramserver.protocol.tensors.bundle import Bundle
from paramserver.shares.compute import Piece
from paramserver.shares.doubt import Doubt


class FurtherPieces:
    def __init__(self, spare: Spare, cut: Callable[[range], Piece], request: Callable[[list[Piece]], Bundle]) -> None:
        self.of_workers: list[AssignedPiece] = []
        """In the order in which they were sent."""
        self._spare, self._cut, self._request = spare, cut, request
        self._lock, self._began = threading.Lock(), time.perf_counter()

    def _take(self, how: Callable[[], range]) -> Piece | None:
        with self._lock:
            samples = how()
        return self._cut(samples) if samples else None

    def for_server(self) -> AssignedPiece | None:
        piece = self._take(partial(self._spare.take, SERVER, time.perf_counter() - self._began))
        return piece and AssignedPiece(piece, None)

    def for_worker(self, worker: WorkerId) -> tuple[int, Bundle | None] | None:
        """Its size and its request. There is none for a sample that cannot travel."""
        if not (piece := self._take(partial(self._spare.take, worker, time.perf_counter() - self._began))):
            return None
        self.of_workers.append(AssignedPiece(piece, worker))
        try:
            return piece.size, self._request([piece])
        except Doubt:
            return piece.size, None

    def rest(self) -> AssignedPiece | None:
        """Once the workers have answered, or failed to."""
        piece = self._take(self._spare.rest)
        return piece and AssignedPiece(piece, None)
