"""Opens an IPASC file in PATATO, and prints what it holds and where PATATO's own back-projection peaks, as JSON."""

import json
import sys

import numpy as np
import patato
from patato.io.ipasc.read_ipasc import IPASCInterface

data = patato.PAData(IPASCInterface(sys.argv[1]))
traces, positions_m = np.asarray(data.get_time_series().raw_data), data.get_scan_geometry()
pixels, field_m = (201, 201, 1), (0.02, 0.02, 0.0)
image = patato.ReferenceBackprojection(pixels, field_m).reconstruct(
    traces[:1, :1], data.get_sampling_frequency(), positions_m, pixels, field_m, 1500.0
)
row, column = np.unravel_index(np.argmax(image), pixels[:2])
peak_xy_mm = [round((int(index) - 100) * 0.1, 2) for index in (column, row)]
print(json.dumps({"shape": traces.shape, "sum": float(traces.sum(dtype=float)), "peak_xy_mm": peak_xy_mm}))
