"""PA-GAN, U-Net and FD U-Net, trained from scratch for the same time on the same data, on the validation cases."""

import argparse
import tempfile

from tomoscope.workflows.train import train


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=0.5, help="for each network")
    minutes = parser.parse_args().minutes
    for name in ("unet", "fd-unet", "pa-gan"):
        with tempfile.TemporaryDirectory() as output_directory:
            state = train(name, output_directory, minutes=minutes).state
        psnr_db, gain_db = state.validation["psnr_db"], state.validation["gain_over_interpolate_db"]
        print(
            f"{name:8} {state.steps:5} steps  PSNR {psnr_db:.1f} dB  {gain_db:+.1f} dB over interpolation", flush=True
        )


if __name__ == "__main__":
    main()
