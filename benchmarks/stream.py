"""Stores a 512 x 2030 stream that another process sends over the socket, as a vendor's script would.

    python benchmarks/stream.py [--rate 100] [--seconds 30] [--directory DIR] [--peer-python PYTHON_WITH_TENSORSTORE]

The scan goes through the stream driver, the runner and the store, with every frame synced before the next.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tomoscope import open_scan
from tomoscope.core.instrument.profile import load_profile
from tomoscope.core.protocol import PatProtocol
from tomoscope.workflows.live import Listener, Session

FRAMES_SCRIPT = """
import sys, time
import numpy as np
frames = np.random.default_rng(0).normal(0, 200, (8, 512, 2030)).astype("<i2")
"""
SENDER_SCRIPT = f"""{FRAMES_SCRIPT}
import itertools, socket, struct
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as connection:
    print(flush=True)
    start = time.perf_counter()
    for counter in itertools.count():
        time.sleep(max(start + counter / float(sys.argv[2]) - time.perf_counter(), 0))
        connection.sendall(struct.pack("<4sIIIfff", b"TMS1", counter, 512, 2030, 800, 20, 30))
        connection.sendall(frames[counter % 8])
"""
TENSORSTORE_SCRIPT = f"""{FRAMES_SCRIPT}
import tensorstore
count, blosc = int(sys.argv[2]), dict(cname="lz4", clevel=1, shuffle="bitshuffle", typesize=2)
metadata = dict(
    shape=[count, 512, 2030], data_type="int16",
    chunk_grid=dict(name="regular", configuration=dict(chunk_shape=[1, 512, 2030])),
    chunk_key_encoding=dict(name="default", configuration=dict(separator=".")),
    codecs=[dict(name="bytes"), dict(name="blosc", configuration=blosc), dict(name="crc32c")],
)
spec = dict(driver="zarr3", kvstore=dict(driver="file", path=sys.argv[1]), metadata=metadata)
store = tensorstore.open(spec, create=True).result()
start = time.perf_counter()
for counter in range(count):
    store[counter].write(frames[counter % 8]).result()
print(count / (time.perf_counter() - start))
"""


def record_stream(path, rate_hz, frame_count):
    profile = load_profile("pat-paper")
    ring = profile.ring.copy_with(port=0, rate_hz=rate_hz)
    storage_times = []
    with Session(profile.copy_with(ring=ring, laser=None, samples=2030)) as session:
        command = [sys.executable, "-c", SENDER_SCRIPT, str(session.rig.ring.address[1]), str(rate_hz)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as sender:
            try:
                sender.stdout.readline()
                listener = Listener(frame=lambda frame: storage_times.append(time.perf_counter()))
                outcome = session.run(PatProtocol(frames=frame_count), path, listener=listener)
            finally:
                sender.kill()
    arrival_times = np.array([record.time_s for record in open_scan(path).records("sinogram")])
    latencies_s = np.array(storage_times) - arrival_times
    storage_rate_hz = (frame_count - 1) / (storage_times[-1] - storage_times[0])
    print(f"{outcome.frames} frames stored at {storage_rate_hz:.1f} Hz, {outcome.dropped} dropped")
    print(f"The longest backlog was {np.ptp(latencies_s):.2f} s; the buffer holds {ring.buffer_frames / rate_hz:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rate", type=float, default=100)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--directory", help="on the disk to test; it needs 150 MB for each second")
    parser.add_argument("--peer-python")
    options = parser.parse_args()
    frame_count = round(options.rate * options.seconds)
    with tempfile.TemporaryDirectory(dir=options.directory) as directory:
        record_stream(Path(directory) / "scan.zarr", options.rate, frame_count)
        if options.peer_python:
            command = [
                options.peer_python,
                "-c",
                TENSORSTORE_SCRIPT,
                f"{directory}/peer.zarr",
                str(min(frame_count, 1000)),
            ]
            print(f"tensorstore, synced, with nothing else to do: {float(subprocess.check_output(command)):.1f} Hz")


if __name__ == "__main__":
    main()
