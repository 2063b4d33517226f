# The phantoms that `tomoscope calibrate` and `tomoscope qc` ask for. To use others, put the lines that differ in
# calibration/phantoms.yaml under your tomoscope folder (see docs/calibration.md).

# FMT. A scattering cylinder with a central bore. With the bore plugged it is the blank.
block: {diameter_mm: 30, height_mm: 15, mua_per_mm: 0.002, musp_per_mm: 1.0, refractive_index: 1.37}
# The dye in that bore, for a dilution series.
bore: {centre_xyz_mm: [0, 0, 7.5], diameter_mm: 3, height_mm: 3}
# The QC phantom is a second block with a sealed, stable fluorophore. Its mark, on +x, faces the laser at 0 degrees.
standard: {centre_xyz_mm: [4, 3, 7.5], diameter_mm: 3, height_mm: 3}
# Thin enough to show where the laser meets it, and taller than the laser's height by 6 mm or more.
rod: {diameter_mm: 12, height_mm: 40, mua_per_mm: 0.02, musp_per_mm: 1.0, refractive_index: 1.37}

# PAT. The (x, y) at which a point source is held in the array's plane. QC uses the first.
points_mm: [[0, 0], [12, 0], [12, 12], [0, 12], [-12, 12], [-12, 0], [-12, -12], [0, -12], [12, -12]]
