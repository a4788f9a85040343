"""For the tests' child processes. Collecting garbage takes a fifth of an engine's imports."""

import gc

gc.set_threshold(50_000)
