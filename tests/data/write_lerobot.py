"""Writes the `lerobot_*` datasets here with LeRobot itself, from `tests/synthetic.py`.

Run it from the repository's root, once with LeRobot 0.7 (format v3.0) and once with 0.3.3 (v2.1).
"""

import sys
from pathlib import Path

import numpy as np
from lerobot.datasets.lerobot_dataset import CODEBASE_VERSION, LeRobotDataset

sys.path.insert(0, ".")
from tests import synthetic

HEIGHT, WIDTH = synthetic.SIZE


def write(name, kind):
    def picture(channels, dtype, **info):
        return {
            "dtype": dtype,
            "shape": (HEIGHT, WIDTH, channels),
            "names": ["height", "width", "channels"],
            **info,
        }

    features = {
        "observation.state": {"dtype": "float32", "shape": (8,), "names": None},
        "action": {"dtype": "float32", "shape": (7,), "names": None},
    }
    for camera in synthetic.CAMERAS:
        features[f"observation.images.{camera}"] = picture(3, kind)
        if CODEBASE_VERSION == "v3.0":
            features[f"observation.depth.{camera}"] = picture(1, kind, info={"is_depth_map": True})
    dataset = LeRobotDataset.create(
        f"local/{name}",
        synthetic.FPS,
        features,
        root=Path(__file__).parent / name,
        use_videos=kind == "video",
    )
    for episode, length in enumerate(synthetic.LENGTHS if kind == "video" else synthetic.LENGTHS[:1]):
        for step in range(length):
            state, action, views = synthetic.moment(episode, step)
            frame = {"observation.state": state, "action": action}
            for camera, (image, depth) in views.items():
                frame[f"observation.images.{camera}"] = image
                if CODEBASE_VERSION == "v3.0":
                    frame[f"observation.depth.{camera}"] = np.rint(depth * 1000).astype(np.uint16)[..., None]
            if CODEBASE_VERSION == "v3.0":
                dataset.add_frame(frame | {"task": synthetic.TASKS[episode]})
            else:
                dataset.add_frame(frame, synthetic.TASKS[episode])
        dataset.save_episode()
    if CODEBASE_VERSION == "v3.0":
        dataset.finalize()


if __name__ == "__main__":
    if CODEBASE_VERSION == "v3.0":
        write("lerobot_v30_video", "video")
        write("lerobot_v30_image", "image")
    else:
        write("lerobot_v21", "video")
