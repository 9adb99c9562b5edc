"""Finds the bright tiles in each of several cameras, which may come and go, and publishes them as boxes.

python examples/python/boxes.py door yard gate
producer door pattern:video --video-layout 640x360:mono --fps 30
consumer door.boxes boxes.jsonl
"""

import asyncio
import sys

import numpy as np

import penstock

TILE, BRIGHT, MOST = 16, 200, 100


def detect(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Stands in for a model. It returns the corners and the scores of from 0 to MOST boxes."""
    rows, columns = picture.shape[0] // TILE, picture.shape[1] // TILE
    means = picture[: rows * TILE, : columns * TILE].reshape(rows, TILE, columns, TILE).mean(axis=(1, 3))
    y, x = np.argwhere(means > BRIGHT)[:MOST].T
    return (np.stack([x, y, x + 1, y + 1], axis=1) * TILE).astype(np.int32), (means[y, x] / 255).astype(np.float32)


async def watch(camera: str) -> None:
    async with (
        penstock.subscribe(camera, follow=True) as frames,
        penstock.publish(f"{camera}.boxes", max_rows=MOST) as out,
    ):
        async for frame in frames:
            boxes, scores = detect(np.from_dlpack(frame))
            await out.send_async({"boxes": boxes, "scores": scores}, like=frame)


async def main(cameras: list[str]) -> None:
    await asyncio.gather(*map(watch, cameras))


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(f"usage: {sys.argv[0]} CAMERA_STREAM...")
    asyncio.run(main(sys.argv[1:]))
