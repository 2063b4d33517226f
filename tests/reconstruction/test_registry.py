import pickle
import subprocess
import sys

import numpy as np
import pytest

from tomoscope import InputError, reconstruct
from tomoscope.core.pat_simulation import PatSimulation
from tomoscope.pat.detector_array import build_paper_ring
from tomoscope.reconstruction import registry
from tomoscope.reconstruction.pat.results import build_result
from tomoscope.simulator.pat_scan import SimulatedScan


def reconstruct_ones(measurements, options):
    return build_result(np.ones((options.pixels, options.pixels)), measurements, options)


@pytest.fixture(scope="module")
def scan():
    return SimulatedScan(PatSimulation(phantom="points"), build_paper_ring()[::32])


@pytest.mark.parametrize("method", registry.list_methods(), ids=lambda method: method.name)
def test_entry_point_is_callable(method):
    assert callable(method.load_function())


def test_method_of_other_modality_is_rejected():
    with pytest.raises(InputError, match="not a method for PAT scans; choose from pa-gan, ubp"):
        registry.get_method("l2", "pat")


def test_registry_imports_no_numerical_library():
    code = "import sys, tomoscope.reconstruction.registry; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_new_method_needs_only_a_function_and_an_entry(scan, monkeypatch):
    method = registry.Method("ones", "pat", "Ones", "a constant", f"{__name__}:reconstruct_ones")
    monkeypatch.setattr(registry, "_METHODS", (*registry.list_methods(), method))
    result = reconstruct(scan, "ones", pixels=8)
    assert result.method == "ones"
    assert result.image.sum() == 64


def test_result_metadata_residual_and_classical_image_are_pickled(scan):
    result = reconstruct(scan, pixels=32)
    restored = pickle.loads(pickle.dumps(result))
    assert restored.modality == "pat"
    assert restored.axes == ("y", "x")
    assert restored.request == {"pixels": 32}
    assert restored.residual == result.residual
    np.testing.assert_array_equal(restored.classical.image, result.classical.image)
