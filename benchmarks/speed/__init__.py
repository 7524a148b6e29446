"""Single-threaded timings of every method and interface, against other libraries."""

import os

# The libraries read these variables when they are imported.
for _name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS", "RAYON_NUM_THREADS":
    os.environ[_name] = "1"
