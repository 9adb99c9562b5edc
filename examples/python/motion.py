"""Publishes how much each part of a picture has changed, from the newest frame of a stream.

producer cam pattern:video --video-layout 640x360:mono --fps 30
python examples/python/motion.py cam cam.motion
consumer cam.motion motion.npy
"""

import sys

import numpy as np

import penstock

BLOCK = 8


def main(source: str, result: str) -> None:
    with penstock.subscribe(source, policy="latest") as frames, penstock.publish(result, kind="motion") as out:
        previous = None
        for frame in frames:
            picture = np.from_dlpack(frame)  # no copy: the array holds the slot until it is freed
            if previous is not None:
                rows, columns = picture.shape[0] // BLOCK, picture.shape[1] // BLOCK
                change = np.abs(picture.astype(np.float32) - previous)[: rows * BLOCK, : columns * BLOCK]
                blocks = change.reshape(rows, BLOCK, columns, BLOCK).mean(axis=(1, 3))
                out.send(blocks, like=frame)  # with the picture's number, times and trace
            previous = picture


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(f"usage: {sys.argv[0]} SOURCE_STREAM RESULT_STREAM")
    main(*sys.argv[1:])
