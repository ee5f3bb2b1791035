import gc
import os

import jax
import pytest

# Tests neither read nor fill the user's cache of kernels.
os.environ["TDJAX_CACHE_DIR"] = ""
# pytest's workers, which start after this, already take a core each.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The tests spend their time in tracing and compiling small programs. Tracing makes many objects,
# and XLA compiles in two thirds of the time if it does not optimise.
gc.set_threshold(50_000, 20, 100)
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
