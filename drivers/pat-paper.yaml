# The PAT rig of the PA-GAN paper: a 512-element, 5 MHz ring, sampled at 40 MHz, and a pulsed laser.
# The laser's wiring is an example, and nothing in this file has been tried on hardware.
# Copy it, put in your own ports and measurements, and run:  tomoscope doctor my-rig.yaml
name: pat-paper  # calibrations are kept under this name, so give each instrument its own
modality: pat

ring:
  driver: stream  # the vendor's script sends frames to this port; or replay, or plugin (docs/rigs.md)
  port: 5760  # on 127.0.0.1, unless `host` says otherwise
  rate_hz: 10  # the laser's pulse rate
  timeout_s: 5  # a scan fails when no frame comes for this long
  # channels: [3, 0, 1, 2]  # when the wiring is not in element order: each element's row in a frame

laser:  # a shutter or Q-switch gate on a serial port's control line; or micro-manager
  driver: serial-line
  port: COM3
  line: dtr  # the light is on while this is asserted
  interlock_line: cts  # optional: asserted while the enclosure is closed
wavelength_range_nm: [680, 1064]  # a protocol outside it is refused

# linear_stage:  # optional: steps the animal through the ring, for stacks of slices
#   driver: zaber  # or smc100, or micro-manager
#   port: COM4
#   microstep_um: 0.047625  # Zaber only, from the stage's data sheet
#   limits_mm: [0, 50]  # the z of the lowest and highest slice
#   speed_mm_s: 5
#   settle_s: 0.5  # for the water to come to rest

samples: 2032  # in each trace
geometry:  # the drawing's values are enough to start: `tomoscope calibrate` measures the rest
  positions_mm:  # arcs, as here; or a list of [x, y, z]; or the name of a file of "x, y, z" lines
    - {elements: 256, radius_mm: 40.73, from_deg: 3.838, to_deg: 176.162}  # the first and last elements' angles
    - {elements: 256, radius_mm: 40.73, from_deg: 183.838, to_deg: 356.162}
  sampling_rate_mhz: 40
  delay_us: 0  # the time of the first sample after the pulse
  sound_speed_m_s: 1500
  # signal: hilbert  # derivative, direct or hilbert; chosen from the data when left out

protocol:  # this rig's defaults
  wavelengths_nm: [800]
