"""redbirdpy's side of new_body.py. It has no fluorescence model, so its negated absorption Jacobian is used."""

import sys
import time

import iso2mesh
import numpy as np
import redbirdpy


def compute_inward_normals(points):
    return -np.c_[points[:, :2], np.zeros(len(points))] / np.hypot(*points[:, :2].T)[:, None]


inputs, edge_mm = np.load(sys.argv[1]), float(sys.argv[2])
radius, detectors = float(inputs["radius"]), inputs["detectors"]
sources, source_indices = np.unique(inputs["sources"], axis=0, return_inverse=True)
node, _, elem = iso2mesh.meshacylinder(
    [0, 0, 0], [0, 0, float(inputs["height"])], radius, edge_mm, edge_mm**3 / 3, round(2 * np.pi * radius / edge_mm)
)

start_s = time.perf_counter()
config = {
    "node": node[:, :3], "elem": elem[:, :4], "seg": np.ones(len(elem), int), "omega": 0,
    "prop": np.array([[0, 0, 1, 1], inputs["optics"]]),
    "srcpos": sources, "srcdir": compute_inward_normals(sources),
    "detpos": detectors, "detdir": compute_inward_normals(detectors),
}  # fmt: skip
config, pairs = redbirdpy.utility.meshprep(config)
detected_fluence, fields = redbirdpy.forward.runforward(config, sd=pairs, method="direct")
rows = np.arange(len(detectors))
selected_pairs = np.c_[1 + source_indices, 1 + len(sources) + rows, np.ones(len(rows))]
excitation = detected_fluence[rows, source_indices]
matrix = -redbirdpy.forward.jacmuafast(selected_pairs, fields, config["nvol"]) / excitation[:, None]
seconds = time.perf_counter() - start_s

yields = np.exp(-np.square(config["node"] - inputs["targets"][:, None]).sum(-1) / (2 * inputs["sigma"] ** 2))
np.savez(sys.argv[3], seconds=seconds, nodes=len(node), excitation=excitation, ratios=yields @ matrix.T)
