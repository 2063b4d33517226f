import nibabel
import numpy as np
import pytest

from tomoscope.core.sample import Sample
from tomoscope.fmt.forward.body_factory import build_stage_labels, select_dye

LIVER = {"name": "liver", "mua_per_mm": 0.06, "musp_per_mm": 0.5}


@pytest.fixture
def volume_file(tmp_path):
    """A cylinder of label 1 about the z axis, with a sphere of label 5 at (5, 0, 10) mm."""
    x, y, z = np.indices((31, 31, 21)) - np.reshape([15, 15, 0], (3, 1, 1, 1))
    labels = np.where((x - 5) ** 2 + y**2 + (z - 10) ** 2 < 10, 5, np.hypot(x, y) < 12).astype(np.uint8)
    affine = nibabel.affines.from_matvec(np.eye(3), (-15, -15, 0))
    nibabel.save(nibabel.Nifti1Image(labels, affine), tmp_path / "labels.nii")
    return str(tmp_path / "labels.nii")


@pytest.mark.parametrize(("tissues", "name"), [({}, ""), ({5: LIVER}, "liver")])
def test_labels_follow_the_placement_with_or_without_tissue_optics(volume_file, tissues, name):
    sample = Sample(volume={"file": volume_file, "tissues": tissues, "turn_deg": 90, "shift_mm": (1, 0, 2)})
    labels = build_stage_labels(sample.volume)
    assert (labels.values, labels.names) == ((0, 1, 5), ("", "", name))
    assert labels.grid.compute_points()[labels.indices == 2].mean(0) == pytest.approx((1, 5, 12), abs=0.2)


def test_tissues_keep_their_contrast_at_the_wavelength_of_a_dye(volume_file):
    dye_optics = {"Cy5.5": {"mua_per_mm": 0.03, "musp_per_mm": 1.2}}
    sample = Sample(volume={"file": volume_file, "tissues": {5: LIVER}}, mua_per_mm=0.02, dye_optics=dye_optics)
    dye_sample = select_dye(sample, "cy5.5")
    liver = dye_sample.volume.tissues[5]
    assert (dye_sample.mua_per_mm, liver.mua_per_mm, liver.musp_per_mm) == pytest.approx((0.03, 0.09, 0.6))
    assert select_dye(sample, "ICG") == sample.model_copy(update={"probe": "ICG"})
