# The FMT rig of the MAP-PGAN paper: an Andor iXon DU-897 at -70 C, a rotation stage and a near-infrared laser.
# The stage, laser and wheel named here are examples, and nothing in this file has been tried on hardware.
# Copy it, put in your own ports and measurements, and run:  tomoscope doctor my-rig.yaml
name: fmt-paper  # calibrations are kept under this name, so give each instrument its own
modality: fmt

camera:
  adapter: Andor  # any Micro-Manager adapter; or name a file with `config: my-rig.cfg`
  device: Andor  # with `config`, the camera's label in that file
  adapter_folder: C:/Program Files/Micro-Manager-2.0  # leave out to use MICROMANAGER_PATH
  temperature_c: -70  # a scan waits until the sensor holds this within temperature_tolerance_c (2)
  max_em_gain: 300  # higher gains are refused; they age the register and add nothing
  full_scale: 16383  # the converter's top count: 16383 at 14 bits, 65535 at 16
  # full_well_counts: 36000  # with a 16-bit converter, a pixel fills before the count does
  # binning: 2
  # roi: [0, 0, 512, 512]  # x, y, width, height
  properties:  # set in an order that suits the iXon, then read back; a wrong value lists the right ones
    Output_Amplifier: Electron Multiplying
    ReadoutMode: 10.000 MHz

stage:
  driver: smc100  # or zaber, or micro-manager
  port: COM3  # on Linux, prefer /dev/serial/by-id/..., which survives a reboot
  speed_deg_s: 20  # the stage's own speed; it sets the timeouts and the estimates
  limits_deg: [-10, 370]  # mind the anaesthesia line

# linear_stage:  # optional: carries the laser's spot, for scans at several heights
#   driver: smc100  # or zaber (with microstep_um), or micro-manager
#   port: COM3  # a daisy chain has one port
#   address: 2
#   limits_mm: [2, 40]  # the spot's height above the sample's base
#   zero_height_mm: 0  # the height at the controller's position 0
#   speed_mm_s: 2.5

wheel:
  driver: fw102c  # or micro-manager
  port: COM4

laser:
  driver: obis  # or cobolt, serial-line or micro-manager
  port: COM5

backlight:  # optional; silhouettes need it
  driver: serial-line
  port: COM6
  line: dtr

filters:  # slots count from 1; transmission is the share of that channel's light that gets through
  excitation: {slot: 1, transmission: 0.01}  # neutral density, OD 2
  fluorescence: {slot: 2, transmission: 0.9}  # the paper's is a band-pass at 840 nm

power_mw: 2  # the default
max_power_mw: 20  # a protocol that asks for more is refused

# dyes:  # optional: several dyes in one scan; what a dye omits is taken from above
#   ICG: {}
#   Cy5.5:
#     laser: {driver: cobolt, port: COM7}
#     filters: {excitation: {slot: 1, transmission: 0.01}, fluorescence: {slot: 3, transmission: 0.9}}

geometry:  # a ruler's accuracy is enough to start: `tomoscope calibrate` measures these
  pixel_mm: 0.08  # one stored pixel, at the sample
  axis_column: 255.5
  base_row: 349  # the row of the sample's base
  source_height_mm: 7.5  # the laser spot, above the base

protocol:  # this rig's defaults
  projections: 3
  max_exposure_ms: 1500
