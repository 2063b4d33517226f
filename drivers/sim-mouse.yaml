# The simulated FMT rig of sim-fmt.yaml, with a mouse on its stage. docs/mice.md describes it.
name: sim-mouse
modality: fmt

camera:
  adapter: Andor
  device: Andor
  temperature_c: -70
  max_em_gain: 300
  full_well_counts: 36000
  properties:
    Output_Amplifier: Electron Multiplying
    ReadoutMode: 10.000 MHz
stage: {driver: smc100, port: simulated-stage, speed_deg_s: 80}
wheel: {driver: fw102c, port: simulated-wheel}
laser: {driver: obis, port: simulated-laser}
backlight: {driver: micro-manager, adapter: DemoCamera, device: DShutter}

filters:
  excitation: {slot: 1, transmission: 0.01}
  fluorescence: {slot: 2, transmission: 0.9}
power_mw: 2
max_power_mw: 50

geometry:
  pixel_mm: 0.09
  axis_column: 255.5
  base_row: 485
  source_height_mm: 14

# All that a method is told about the mouse. Its surface comes from the scan's silhouettes.
sample:
  probe: ICG
  shape: silhouettes
  mua_per_mm: 0.03
  musp_per_mm: 1.0

# With this section, no real device is touched. The seed draws the mouse, its organs and the tubes' place.
simulation:
  seed: 0
  targets: tubes
