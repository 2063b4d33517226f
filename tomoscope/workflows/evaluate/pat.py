"""SSIM and PSNR of the PAT methods by element count, on simulated phantoms, next to the paper's figures."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from tomoscope.analysis.pat_metrics import compute_psnr, compute_ssim, count_disc_errors
from tomoscope.core.arrays import Array
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.reconstruction import reconstruct
from tomoscope.simulator.pat_scan import SimulatedScan

type ScoreRow = dict[str, str | float]

PHANTOMS, ELEMENT_COUNTS = ("discs", "vessels", "mouse"), (8, 16, 32, 64, 128)
COMPARED_METHODS = ("flat", "ubp", "interpolate", "pa-gan")
_PAPER_SCORES = {("discs", 128): "-/33.6", ("vessels", 16): "0.84/24.1"}  # from its text; measured data


def evaluate_pat_methods(
    output_directory: Path | None, phantom_count: int, seed: int, weights: Path | None
) -> list[ScoreRow]:
    """Return a row for each phantom type and element count, with the mean SSIM/PSNR against the full view."""
    rows: list[ScoreRow] = []
    curves, examples = {}, {}
    for phantom in PHANTOMS:
        scores, correct_counts = defaultdict(list), defaultdict[int, int](int)
        for phantom_index in range(phantom_count):
            scan = SimulatedScan(PatSimulation.parse({"phantom": phantom, "seed": seed + phantom_index}))
            reference = reconstruct(scan, "ubp")
            for element_count in ELEMENT_COUNTS:
                images = {
                    "flat": np.full_like(reference.image, reference.image.mean()),
                    "ubp": reconstruct(scan, "ubp", element_count).image,
                    "interpolate": reconstruct(scan, "interpolate", element_count).image,
                    "pa-gan": reconstruct(scan, "pa-gan", element_count, weights=weights).image,
                }
                for method, image in images.items():
                    scores[element_count, method].append(
                        (compute_ssim(image, reference.image), compute_psnr(image, reference.image))
                    )
                discs = [disc[:3] for disc in scan.scene.phantom.discs]
                error_counts = count_disc_errors(images["pa-gan"], reference.image, reference.axes_mm()[0], discs)
                correct_counts[element_count] += not any(error_counts)
                if phantom_index == 0 and element_count == 32:
                    examples[phantom] = {method: images[method] for method in COMPARED_METHODS[1:]}
                    examples[phantom]["full view"] = reference.image
        means = {key: np.mean(values, axis=0) for key, values in scores.items()}
        curves[phantom] = {
            method: [means[element_count, method][1] for element_count in ELEMENT_COUNTS] for method in COMPARED_METHODS
        }
        for element_count in ELEMENT_COUNTS:
            row: ScoreRow = {"phantom": phantom, "elements": element_count}
            row |= {method: "{:.2f}/{:.1f}".format(*means[element_count, method]) for method in COMPARED_METHODS}
            row["paper"] = _PAPER_SCORES.get((phantom, element_count), "")
            row["discs right"] = f"{correct_counts[element_count]}/{phantom_count}" if phantom == "discs" else ""
            rows.append(row)
    if output_directory is not None:
        _save_figure(output_directory, curves, examples)
    return rows


def _save_figure(
    output_directory: Path, curves: dict[str, dict[str, list[float]]], examples: dict[str, dict[str, Array]]
) -> None:
    figure = Figure(figsize=(15, 9), layout="constrained")
    for phantom, (*panels, chart) in zip(PHANTOMS, figure.subplots(len(PHANTOMS), 5, squeeze=False), strict=True):
        reference = examples[phantom]["full view"]
        for axes, (name, image) in zip(panels, examples[phantom].items(), strict=True):
            axes.imshow(image, cmap="gray", origin="lower", vmin=reference.min(), vmax=reference.max())
            axes.set(title=name if image is reference else f"{name}, 32 elements", xticks=[], yticks=[])
        for method, values in curves[phantom].items():
            chart.plot([str(element_count) for element_count in ELEMENT_COUNTS], values, ".-", label=method)
        chart.set(title=f"{phantom} (simulated)", xlabel="elements", ylabel="PSNR, dB")
    figure.legend(
        *chart.get_legend_handles_labels(), loc="outside lower right", ncols=len(COMPARED_METHODS), frameon=False
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    figure.savefig(output_directory / "pat.png", dpi=90)
