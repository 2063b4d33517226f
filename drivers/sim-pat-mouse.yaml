# sim-pat with a living mouse: organs along z, fading light, breathing, and ICG after the injection.
name: sim-pat-mouse
modality: pat

ring: {driver: stream, rate_hz: 10}
laser: {driver: serial-line, port: simulated-laser, line: dtr, interlock_line: cts}
linear_stage: {driver: smc100, port: simulated-linear-stage, limits_mm: [0, 50], speed_mm_s: 10}
wavelength_range_nm: [680, 1064]

samples: 2032
geometry:
  positions_mm:
    - {elements: 256, radius_mm: 40.73, from_deg: 3.838, to_deg: 176.162}
    - {elements: 256, radius_mm: 40.73, from_deg: 183.838, to_deg: 356.162}
  sampling_rate_mhz: 40
  sound_speed_m_s: 1500
  signal: hilbert

protocol:
  wavelengths_nm: [700, 730, 760, 800, 850]
  heights_mm: [22]  # through the tumour and the kidneys
  repeats: 6

simulation:
  seed: 0
  phantom: torso
  breathing_mm: 0.5
  injected_at_start: false
