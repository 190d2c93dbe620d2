"""Answers `paramserver check`, `status` and workers' supervisors on the I/O thread. They have not joined the run."""

from collections.abc import Callable

from paramserver.protocol import messages
from paramserver.protocol.errors import ProtocolError
from paramserver.protocol.release import RELEASE
from paramserver.server.supplies import Supplies

Question = messages.Inquiry | messages.Probe | messages.Offer | messages.Fetch

_REMEMBERED = 64


class Inquiries:
    def __init__(self, supplies: Supplies | None = None) -> None:
        self.figures: Callable[[], str] = lambda: "null"
        """The status as JSON. It is null while the server is starting."""
        self.supplies = supplies
        """Under `parallel`."""
        self._probed: dict[bytes, int] = {}

    def answer(
        self, route: bytes, question: Question, data: memoryview | None
    ) -> tuple[messages.Message, memoryview | None]:
        if isinstance(question, messages.Inquiry):
            return messages.Status(messages.VERSION, RELEASE, self.figures()), None
        if not isinstance(question, messages.Probe):
            if not self.supplies:
                raise ProtocolError(f"a {type(question).__name__} message, which only a parallel script answers")
            if isinstance(question, messages.Fetch):
                return self.supplies.fetched(question)
            return self.supplies.answer(route, question), None
        self._probed[route] = spent = self._probed.pop(route, 0) + question.wanted + len(data or b"")
        if len(self._probed) > _REMEMBERED:
            del self._probed[next(iter(self._probed))]
        if spent > messages.PROBE_TOTAL:
            return messages.Refusal(f"a connection may probe with {messages.PROBE_TOTAL:,} bytes at most."), None
        return messages.Probe(), memoryview(bytes(question.wanted))
