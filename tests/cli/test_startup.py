import subprocess
import sys

import pytest

SLOW_IMPORTS = {"torch", "PySide6", "numba", "matplotlib"}
PROGRAM = """
import sys
from tomoscope.cli import main
try:
    main(sys.argv[1:])
except SystemExit as system_exit:
    print(system_exit.code, *sys.modules)
"""


@pytest.mark.parametrize("command", ["--help", "--version", "info"])
def test_startup_avoids_slow_imports(command, cli, tmp_path):
    arguments = [command]
    if command == "info":
        assert cli("acquire", "--output", tmp_path / "scan.zarr").status == 0
        arguments.append(tmp_path / "scan.zarr")
    process = subprocess.run([sys.executable, "-c", PROGRAM, *arguments], capture_output=True, text=True, check=True)
    status, *modules = process.stdout.splitlines()[-1].split()
    assert (status, SLOW_IMPORTS.intersection(modules)) == ("0", set())
