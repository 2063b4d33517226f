"""Times redbirdpy on the paper's cylinder. Runs in the peer's own environment, with tetgen on the path."""

import json
import sys
import time

import numpy as np
import redbirdpy as redbird
from iso2mesh import meshacylinder

pairs = np.load(sys.argv[1])
(sources, source_indices), (detectors, detector_indices) = (
    np.unique(positions, axis=0, return_inverse=True) for positions in np.hsplit(pairs, 2)
)
nodes, _, elements = meshacylinder([0, 0, 0], [0, 0, 15], 15, 1.0, 0.2, 94)
inward = np.array([-1 / 15, -1 / 15, 0])
config, _ = redbird.utility.meshprep(
    {
        "node": nodes[:, :3],
        "elem": elements[:, :4],
        "seg": np.ones(len(elements), int),
        "prop": np.array([[0, 0, 1, 1], [0.002, 1, 0, 1.37]]),
        "srcpos": sources,
        "srcdir": sources * inward,
        "detpos": detectors,
        "detdir": detectors * inward,
        "omega": 0,
    }
)

start_s = time.perf_counter()
_, fields = redbird.forward.runforward(config)
columns = np.c_[source_indices, len(sources) + detector_indices] + 1
jacobian = -redbird.forward.jacmuafast(columns, fields, config["nvol"])
operator_s = time.perf_counter() - start_s

readings, solve_durations_s = jacobian.sum(1), []
for _ in range(7):
    start_s = time.perf_counter()
    redbird.recon.reginv(jacobian, readings, 1e-3)
    solve_durations_s.append(time.perf_counter() - start_s)
print(json.dumps({"nodes": len(nodes), "operator_s": operator_s, "solve_s": float(np.median(solve_durations_s))}))
