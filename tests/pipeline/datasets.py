"""Making and damaging datasets."""

import json

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from scipy.spatial.transform import Rotation

from pmvla_jax.formats.embodiment import ROBOCASA
from tests import synthetic

ROBOCASA_RGB, ROBOCASA_DEPTH = "robocasa_kitchen_mg300_r6/robocasa-MG_300", "robocasa-MG_300-pointmap"
BASE = synthetic.pose(synthetic.turn(2, 0.8), [2.0, -1.0, 0.7])


def robot_path(tmp_path, document=None):
    (tmp_path / "robot.yaml").write_text(yaml.safe_dump(document or synthetic.robot_file(), sort_keys=False))
    return tmp_path / "robot.yaml"


def write_video(path, frames, fps):
    path.parent.mkdir(parents=True, exist_ok=True)
    grey = frames[0].ndim == 2
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1" if grey else "mpeg4", rate=fps)
        codec = stream.codec_context
        (codec.height, codec.width), codec.pix_fmt = frames[0].shape[:2], "gray16le" if grey else "yuv420p"
        codec.gop_size = 1 if grey else 4
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray16le" if grey else "rgb24")))
        container.mux(stream.encode())


def read_video(path, form):
    with av.open(path) as container:
        return [frame.to_ndarray(format=form) for frame in container.decode(video=0)]


def edit_column(path, name, change):
    """`change(values, episodes)` edits the rows in place."""
    table = pq.read_table(path)
    values = np.array(table[name].to_pylist())
    change(values, table["episode_index"].to_numpy())
    pq.write_table(
        table.set_column(table.column_names.index(name), name, pa.array(values.tolist(), table[name].type)),
        path,
    )


def write_v3(folder, lengths, columns, videos, modality, tasks=("open the drawer",)):
    frames = np.concatenate([np.arange(length) for length in lengths])
    index = {
        "episode_index": np.repeat(range(len(lengths)), lengths),
        "timestamp": np.float32(frames / 20),
        "task_index": 0 * frames,
    }
    episodes = {"episode_index": range(len(lengths)), "length": lengths}
    episodes |= {f"data/{part}_index": [0] * len(lengths) for part in ("chunk", "file")}
    episodes |= {f"videos/{key}/from_timestamp": np.cumsum([0, *lengths[:-1]]) / 20 for key in videos}
    tables = {
        "data/0/0.parquet": index | {name: list(values) for name, values in columns.items()},
        "meta/episodes/chunk-000/file-000.parquet": episodes,
        "meta/tasks.parquet": {"task_index": range(len(tasks)), "task": tasks},
    }
    for name, table in tables.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({key: list(values) for key, values in table.items()}), folder / name)
    for key, pictures in videos.items():
        write_video(folder / key / f"0.{'mkv' if pictures[0].ndim == 2 else 'mp4'}", pictures, 20)
    info = {"codebase_version": "v3.0", "fps": 20, "features": {key: {"dtype": "video"} for key in videos}}
    info |= {
        "data_path": "data/{chunk_index}/{file_index}.parquet",
        "video_path": "{video_key}/{file_index}.mp4",
    }
    (folder / "meta/info.json").write_text(json.dumps(info | {"depth_path": "{video_key}/{file_index}.mkv"}))
    (folder / "meta/modality.json").write_text(json.dumps(modality))


def write_robocasa(root, lengths=(5, 6)):
    """The authors' RoboCasa pair: small RGB, larger depth, and a turned base inside the RGB half's state."""
    rng, count, names = np.random.default_rng(0), sum(lengths), [camera.name for camera in ROBOCASA.cameras]
    base = np.r_[BASE[:3, 3], Rotation.from_matrix(BASE[:3, :3]).as_quat()]
    state = np.float32(np.c_[rng.normal(size=(count, 11)), np.tile(base, (count, 1))])
    actions = np.float32(rng.uniform(-1, 1, (count, 15)))

    def slices(groups):
        stops = np.cumsum([group.size for group in groups]).tolist()
        return {g.name: {"start": stop - g.size, "end": stop} for g, stop in zip(groups, stops, strict=True)}

    modality = {
        "state": slices(ROBOCASA.state[2:] + ROBOCASA.state[:2]),
        "action": slices(ROBOCASA.action),
        "video": {name: {"original_key": f"observation.images.{name}"} for name in names},
        "annotation": {"human.task_description": {}},
    }
    modality["action"]["base_motion"]["absolute"] = False
    columns = {
        "observation.state": state,
        "action": actions,
        "annotation.human.task_description": np.ones(count, int),
    }
    videos = {
        f"observation.images.{name}": [np.full((24, 32, 3), 60 * i, np.uint8)] * count
        for i, name in enumerate(names)
    }
    write_v3(root / ROBOCASA_RGB, lengths, columns, videos, modality, ("not this one", "open the drawer"))

    columns, videos, entries = {}, {}, {}
    for number, name in enumerate(names):
        camera = synthetic.hand(number, 3 * number)[1] if number else synthetic.FRONT
        world = BASE @ camera
        pose = np.r_[world[:3, 3], Rotation.from_matrix(world[:3, :3]).as_quat(scalar_first=True)]
        columns[name] = np.float32(np.tile(np.r_[synthetic.LENS, pose], (count, 1)))
        entries[f"{name}_camera_intrinsics"] = {"original_key": name, "start": 0, "end": 4}
        entries[f"{name}_camera_extrinsics"] = {"original_key": name, "start": 4, "end": 11}
        videos[f"depth.{name}"] = [np.rint(1e4 * synthetic.render(camera)[0]).astype(np.uint16)] * count
    write_v3(
        root / ROBOCASA_DEPTH,
        lengths,
        columns,
        videos,
        {"state": entries, "depth": {name: {} for name in names}},
    )
    return state, actions
