# sim-pat with large hidden errors, for `tomoscope calibrate` to find.
name: sim-pat-uncalibrated
modality: pat

ring: {driver: stream, rate_hz: 10}
laser: {driver: serial-line, port: simulated-laser, line: dtr, interlock_line: cts}
wavelength_range_nm: [680, 1064]

samples: 2032
geometry:
  positions_mm:
    - {elements: 256, radius_mm: 40.73, from_deg: 3.838, to_deg: 176.162}
    - {elements: 256, radius_mm: 40.73, from_deg: 183.838, to_deg: 356.162}
  sampling_rate_mhz: 40
  sound_speed_m_s: 1500
  signal: hilbert

simulation:
  calibrated: false
  phantom: vessels
  rig_seed: 1
  position_error_mm: 0.2
  time_zero_error_us: 1.0
  delay_error_us: 0.03
  gain_error: 0.2
  dead_elements: 26
  reversed_elements: 5
  bath_c: 34
