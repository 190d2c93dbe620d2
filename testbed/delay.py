"""Delay on a connection. Not every kernel has `tc netem`, so a forwarder on loopback holds the bytes back."""

import asyncio
import threading
import time


def delayed(host: str, port: int, seconds: float) -> str:
    """An address that leads to the given one, `seconds` later in each direction. It lasts as long as the process."""

    async def carry(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        held: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def release() -> None:
            while (item := await held.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                sink.write(item[1])
            sink.close()

        releasing = asyncio.create_task(release())
        while data := await source.read(1 << 20):
            held.put_nowait((time.monotonic() + seconds, data))
        held.put_nowait((0.0, b""))
        await releasing

    async def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        far_reader, far_writer = await asyncio.open_connection(host, port)
        await asyncio.gather(carry(reader, far_writer), carry(far_reader, writer))

    loop = asyncio.new_event_loop()
    server = loop.run_until_complete(asyncio.start_server(connected, "127.0.0.1", 0))
    threading.Thread(target=loop.run_until_complete, args=[server.serve_forever()], daemon=True).start()
    return f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
