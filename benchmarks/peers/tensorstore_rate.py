"""Prints the frames a second that tensorstore stores, synced, with tomoscope's chunks and codecs.

python tensorstore_rate.py FRAMES.npy OUTPUT_DIRECTORY SECONDS
"""

import sys
import time

import numpy as np
import tensorstore

frames, output_directory, seconds = np.load(sys.argv[1]), sys.argv[2], float(sys.argv[3])
shape = list(frames.shape[1:])
metadata = {
    "shape": [10**6, *shape],
    "data_type": frames.dtype.name,
    "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [1, *shape]}},
    "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
    "codecs": [
        {"name": "bytes"},
        {"name": "blosc", "configuration": {"cname": "lz4", "clevel": 1, "shuffle": "bitshuffle"}},
        {"name": "crc32c"},
    ],
}
specification = {"driver": "zarr3", "kvstore": {"driver": "file", "path": output_directory}, "metadata": metadata}
array = tensorstore.open(specification, create=True).result()
frame_count, start = 0, time.perf_counter()
while time.perf_counter() - start < seconds:
    array[frame_count].write(frames[frame_count % len(frames)]).result()
    frame_count += 1
print(frame_count / (time.perf_counter() - start))
