# A simulated FMT rig whose laser is on a linear stage, with an injected mouse. docs/first-scan.md describes it.
name: sim-torso
modality: fmt

camera:
  adapter: Andor
  device: Andor
  temperature_c: -70
  binning: 2
  max_em_gain: 300
  full_well_counts: 36000
  properties:
    Output_Amplifier: Electron Multiplying
    ReadoutMode: 10.000 MHz
stage: {driver: smc100, port: simulated-stage, speed_deg_s: 80}
linear_stage: {driver: smc100, port: simulated-linear-stage, limits_mm: [4, 44], speed_mm_s: 10}
wheel: {driver: fw102c, port: simulated-wheel}
laser: {driver: obis, port: simulated-laser}
backlight: {driver: micro-manager, adapter: DemoCamera, device: DShutter}

filters:
  excitation: {slot: 1, transmission: 0.01}
  fluorescence: {slot: 2, transmission: 0.9}
power_mw: 2
max_power_mw: 50

geometry:
  pixel_mm: 0.22
  axis_column: 127.5
  base_row: 243
  source_height_mm: 20

protocol:
  projections: 6
  heights_mm: [12, 20, 28]

sample:
  probe: ICG
  shape: silhouettes
  mua_per_mm: 0.02
  musp_per_mm: 0.8

# With this section, no real device is touched. The seed draws the mouse, its uptake and its tumours.
simulation:
  seed: 0
  targets: none
  dose: targeted
  uptake_s: 120
  half_life_s: 86400
  since_injection_s: 3600
