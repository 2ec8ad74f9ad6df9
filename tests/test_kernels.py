import os
import subprocess
import sys

SCRIPT_WITHOUT_NRT_OPTION = """
import logging
from numba.core.cpu import CPUTargetOptions
from segeval.masks.components import label_components
from segeval.masks.mask import Mask

for base in CPUTargetOptions.__mro__:
    if "_nrt" in vars(base):
        del base._nrt
logging.basicConfig(level="INFO")
print(label_components(Mask.from_box((0, 0, 0), (2, 3, 1)), (0, 1), 1).labels.max())
"""


def test_kernels_compile_and_load_without_private_numba_option(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_BOUNDSCHECK": "0"}
    command = [sys.executable, "-c", SCRIPT_WITHOUT_NRT_OPTION]
    for is_first_run in (True, False):
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (process.returncode, process.stdout) == (0, "1\n"), process.stderr
        assert ("Compiling" in process.stderr) == is_first_run
