# To change a limit, put the lines that differ in calibration/limits.yaml under your tomoscope folder, or in a file
# given to `tomoscope qc --limits`.

# A fit with a larger residual is refused.
residuals:
  dark: 10        # counts a second: unevenness of the dark signal
  flat: 2         # percent: what a smooth surface leaves
  gain: 2         # percent: the worst bend of signal against exposure
  axis: 0.05      # mm: the outline against a cylinder's
  spot: 5         # percent: the glow against the diffusion model
  bleed: 3        # times the expected unevenness of a blank's Born ratio
  crosstalk: 3    # the same, in the worst dye's channel
  dye: 10         # percent: the worst tube against the line
  ring: 10        # ns: arrival times against the fitted array
  reference: 10   # percent: what one tube, or one pulse shape, leaves unexplained

# QC passes when every value lies within its [lowest, highest]. Changes are from the reference and the calibration.
fmt:
  laser_output: [-8, 8]        # percent
  fluorescence: [-8, 8]        # percent, after the laser is divided out
  target_position: [0, 0.5]    # mm from the reference's
  axis_shift: [-0.2, 0.2]      # mm
  axis_tilt: [-0.3, 0.3]       # degrees
  pixel_scale: [-0.5, 0.5]     # percent
  read_noise: [-20, 20]        # percent
  new_hot_pixels: [0, 20]
pat:
  laser_output: [-8, 8]        # percent
  timing: [0, 20]              # ns, r.m.s. over the elements
  source_position: [0, 1]      # mm from where it should be
  noise: [-30, 30]             # percent
  new_dead_elements: [0, 0]
  noisy_elements: [0, 2]       # with over three times the median noise
