# sim-fmt with large hidden errors, for `tomoscope calibrate` to find.
name: sim-fmt-uncalibrated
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

simulation:
  calibrated: false
  targets: case1
  rig_seed: 3
  geometry_errors: {axis_mm: 1.0, tilt_deg: 1.0, scale: 0.03, spot_mm: 1.0}
  camera_errors: {seed: 4, em_gain: 0.2, conversion_gain: 0.2, hot_pixels: 100, flat_field: 0.3, bleed_through: 0.00003}
