"""Every decision of a run, with no torch, socket, thread or clock: `handle(event, now) -> instructions`."""
