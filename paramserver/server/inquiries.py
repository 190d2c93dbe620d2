"""Answers `paramserver check` and `status` on the I/O thread. They hold the token, and are not workers."""

from collections.abc import Callable

from paramserver.protocol import messages
from paramserver.protocol.release import RELEASE

_REMEMBERED = 64


class Inquiries:
    def __init__(self) -> None:
        self.figures: Callable[[], str] = lambda: "null"
        """The status as JSON. It is null while the server is starting."""
        self._probed: dict[bytes, int] = {}

    def answer(
        self, route: bytes, question: messages.Inquiry | messages.Probe, data: memoryview | None
    ) -> tuple[messages.Message, memoryview | None]:
        if isinstance(question, messages.Inquiry):
            return messages.Status(messages.VERSION, RELEASE, self.figures()), None
        self._probed[route] = spent = self._probed.pop(route, 0) + question.wanted + len(data or b"")
        if len(self._probed) > _REMEMBERED:
            del self._probed[next(iter(self._probed))]
        if spent > messages.PROBE_TOTAL:
            return messages.Refusal(f"a connection may probe with {messages.PROBE_TOTAL:,} bytes at most."), None
        return messages.Probe(), memoryview(bytes(question.wanted))
