# The simulated FMT rig of sim-fmt.yaml, with a second laser and filter pair for a second dye.
name: sim-dyes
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

# ICG uses the laser and the filters above.
dyes:
  ICG: {excitation_nm: 780, emission_nm: 830}
  Cy5.5:
    laser: {driver: obis, port: simulated-second-laser}
    filters:
      excitation: {slot: 3, transmission: 0.01}
      fluorescence: {slot: 4, transmission: 0.9}
    excitation_nm: 675
    emission_nm: 720

geometry:
  pixel_mm: 0.08
  axis_column: 255.5
  base_row: 349.25
  source_height_mm: 7.5

protocol:
  dyes: [ICG, Cy5.5]

sample:
  probe: ICG
  dye_optics:
    Cy5.5: {mua_per_mm: 0.003, musp_per_mm: 1.15}

# With this section, no real device is touched. A fifth of each dye's signal appears in the other's channel.
simulation:
  seed: 0
  targets: none
  dyes:
    ICG:
      targets: [{centre_xyz_mm: [-5, 2, 7.5], height_mm: 3}]
    Cy5.5:
      targets: [{centre_xyz_mm: [5, -3, 7.5], height_mm: 3, yield_per_mm: 0.002}]
  crosstalk: {ICG: 0.2, Cy5.5: 0.2}
