"""PATATO's back-projection of a saved recording to 512 x 512: prints the median seconds and the peak memory in GB."""

import resource
import sys
import time

import numpy as np
import patato

recording, pixels, field_m = np.load(sys.argv[1]), (512, 512, 1), (0.0256, 0.0256, 0.0)
traces, positions_m = recording["traces"].astype(np.float32), recording["positions_mm"] / 1e3
method, seconds = patato.ReferenceBackprojection(pixels, field_m), []
for _ in range(6):
    start_s = time.perf_counter()
    np.asarray(method.reconstruct(traces, 40e6, positions_m, pixels, field_m, 1500.0))
    seconds.append(time.perf_counter() - start_s)
print(np.median(seconds[1:]), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
