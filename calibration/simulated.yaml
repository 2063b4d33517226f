# The calibration that the simulated rigs come with. Their hidden errors are too small to need the other fits.
fmt:
  created: 2027-01-02T00:00:00Z
  dyes:
    - {name: ICG, mm2_per_pmol: 0.001, range_pmol: [2, 200]}
    - {name: Cy5.5, mm2_per_pmol: 0.001, range_pmol: [2, 200]}
  crosstalk:
    fractions: {ICG: {Cy5.5: 0.2}, Cy5.5: {ICG: 0.2}}
  bleed: {ratio: 0, throughput: 1.598e9}
  reference:
    values: {throughput: 1.598e9, amount_mm2: 0.02135, read_noise_counts: 10.87, x_mm: 4, y_mm: 3, z_mm: 7.5}
pat:
  created: 2027-01-02T00:00:00Z
  reference:
    values: {signal: 64500, noise: 11.64}
