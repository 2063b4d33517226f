import numpy as np

from tomoscope.fmt.readings import Readings


def compute_indices(azimuths_deg, heights_mm):
    azimuths_rad = np.radians(azimuths_deg)
    sources_mm = np.c_[np.cos(azimuths_rad), np.sin(azimuths_rad), heights_mm]
    ones = np.ones(len(sources_mm))
    return Readings(sources_mm, -sources_mm, ones, ones).compute_projection_indices().tolist()


def test_source_rings_on_a_tilted_body_have_equal_projection_indices():
    assert compute_indices([4, 118, 243, 355, 124, 236], [10] * 3 + [20] * 3) == [0, 1, 2] * 2


def test_sources_at_irregular_heights_are_ranked_by_azimuth():
    assert compute_indices([0, 90, 180, 270], [10, 10, 10.3, 9.8]) == [0, 1, 2, 3]
