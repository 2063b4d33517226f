import numpy as np
import pytest

from tomoscope.pat.detector_array import (
    DetectorArray,
    build_circle_positions,
    build_paper_ring,
    select_element_indices,
    transform_to_image_plane,
)

ARC = build_circle_positions(np.radians(np.linspace(-45, 225, 256)), 40.5)


def test_paper_ring_has_published_geometry():
    x, y, _ = build_paper_ring().T
    assert np.hypot(x, y) == pytest.approx(40.73)
    assert np.degrees(np.arctan2(y, x))[[0, 255, 256, 511]] == pytest.approx([3.838, 176.162, -176.162, -3.838])


def test_element_selection_is_evenly_spaced_from_zero():
    assert select_element_indices(512, 32).tolist() == list(range(0, 512, 16))
    assert set(np.diff(select_element_indices(512, 100))) == {5, 6}


@pytest.mark.parametrize("element_count", [8, 13, 32, 256])
def test_rings_and_arcs_are_distinguished_in_any_order(element_count):
    for positions, is_closed in ((build_paper_ring(), True), (ARC, False)):
        selected_indices = np.random.default_rng(0).permutation(select_element_indices(len(positions), element_count))
        layout = DetectorArray(positions[selected_indices] + np.array([5, -3, 0]))
        assert layout.is_closed == is_closed
        assert layout.circle[0] == pytest.approx([5, -3])
        assert layout.coverage_deg == (360 if is_closed else pytest.approx(270 * selected_indices.max() / 255))


def test_densified_arc_keeps_elements_and_radius():
    sparse_array = DetectorArray(ARC[::32])
    dense_array = sparse_array.add_virtual_elements()
    assert np.array_equal(dense_array.positions_mm[:8], sparse_array.positions_mm)
    assert np.hypot(*dense_array.positions_mm[:, :2].T) == pytest.approx(40.5)
    assert dense_array.coverage_deg == pytest.approx(sparse_array.coverage_deg, abs=0.02)
    assert dense_array.pitch_deg == pytest.approx(0.7, abs=0.02)


def test_interpolation_wraps_on_ring_and_clamps_on_arc():
    ring = DetectorArray(build_circle_positions(np.radians(np.arange(0, 360, 10.0)), 40))
    assert (ring.build_interpolation_matrix(np.array([0, 12, 24])) @ [3, 6, 9])[[4, 12, 30]] == pytest.approx([4, 6, 6])
    assert (DetectorArray(ARC).build_interpolation_matrix(np.array([0, 100, 200])) @ [0, 1, 2])[
        [50, 255]
    ] == pytest.approx([0.5, 2])


def test_image_plane_matches_array_plane():
    assert transform_to_image_plane(build_paper_ring() + np.array([0, 0, 7]))[0] == pytest.approx(build_paper_ring())
    projected, axes = transform_to_image_plane(build_paper_ring()[:, [0, 2, 1]])
    assert axes == "xz"
    np.testing.assert_array_equal(projected, build_paper_ring())
    projected, axes = transform_to_image_plane(np.outer(np.arange(9.0), [1, 0, 0]))
    assert axes == "xz"
    assert DetectorArray(projected).is_linear
    assert DetectorArray(projected).circle is None
