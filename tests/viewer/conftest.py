"""A viewer that is served from a thread, which starts sooner than `segeval view`."""

import socket
from threading import Thread

import numpy as np
import pytest
import uvicorn

import segeval
from segeval.viewer.cases import Viewer
from segeval.viewer.server import HOST, create_application
from tests.support.helpers import make_affine, make_block, save_nifti

SHAPE = (40, 40, 40)
AFFINE = make_affine((1, 1, 2), (5, 5, 5))  # not the identity, so that the planes have letters


@pytest.fixture
def serve_viewer():
    """Return a function that serves `Viewer(models, images)` on loopback and returns its URL."""
    servers = []

    def start_server(models, images=None):
        listener = socket.create_server((HOST, 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        application = create_application(Viewer(models, images), "secret")
        server = uvicorn.Server(
            uvicorn.Config(application, log_config=None, lifespan="off", ws="none")
        )
        thread = Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        servers.append((server, thread))
        return f"http://{HOST}:{listener.getsockname()[1]}/?token=secret"

    yield start_server
    for server, thread in servers:
        server.should_exit = True
        thread.join()


@pytest.fixture
def three_models(tmp_path):
    """The results of m1, m2 and m3, whose two structures are shifted by 1, 2 and 3 voxels.

    The cases are a and b. Only a has a scan in scans/, a CT of bone with one slice of air.
    """
    reference = make_block(np.s_[8:18, 8:18, 14:26], SHAPE)
    reference[24:32, 24:32, 14:26] = 2
    scan = make_block(np.s_[1:], SHAPE, 1000, np.int16)
    scan[0] = -1000
    save_nifti(tmp_path / "scans/a.nii.gz", scan, AFFINE)
    for case in "ab":
        save_nifti(tmp_path / f"refs/{case}.nii.gz", reference, AFFINE)
        for shift in (1, 2, 3):
            save_nifti(tmp_path / f"m{shift}/{case}.nii.gz", np.roll(reference, shift, 0), AFFINE)
    return {name: segeval.run(tmp_path / name, tmp_path / "refs") for name in ("m1", "m2", "m3")}
