# The simulated FMT rig. Its devices sit under the real drivers; fmt-paper.yaml explains each setting.
name: sim-fmt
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
  pixel_mm: 0.08
  axis_column: 255.5
  base_row: 349.25
  source_height_mm: 7.5

sample: {probe: ICG}

# With this section, no real device is touched.
simulation:
  seed: 0
  targets: case1
