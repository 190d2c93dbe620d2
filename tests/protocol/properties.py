"""How property tests run: seeded, and with no clock."""

from hypothesis import settings

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
