# The simulated PAT rig: a 512-element ring and a pulsed laser. pat-paper.yaml explains each setting.
name: sim-pat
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

# With this section, no real device is touched.
simulation:
  seed: 0
  phantom: vessels
