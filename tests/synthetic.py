"""A table with a ball on it, in closed form, so that tests know every pixel's true position. NumPy only."""

import numpy as np

SIZE, FPS = (48, 64), 10
LENGTHS, TASKS = (7, 9, 8), ("push the ball", "déplace la balle", "push the ball")
CAMERAS = ("front", "hand")
LENS = (60.0, 62.0, 33.0, 23.0)
INTRINSICS = np.array([[LENS[0], 0, LENS[2]], [0, LENS[1], LENS[3]], [0, 0, 1]])
BALL, RADIUS = np.array([0.5, 0.0, 0.1]), 0.1


def turn(axis, angle):
    a, b = (axis + 1) % 3, (axis + 2) % 3
    matrix = np.eye(3)
    matrix[[a, a, b, b], [a, b, a, b]] = np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)
    return matrix


def pose(rotation, position):
    return np.block([[rotation, np.reshape(position, (3, 1))], [np.array([[0, 0, 0, 1]])]])


FRONT = pose(turn(2, np.pi / 2) @ turn(0, -2.3), [1.2, 0.05, 0.7])
MOUNT = pose(turn(0, 0.1), [0.05, 0.0, 0.03])


def hand(episode, step):
    """The hand points down. Gives its yaw and its pose."""
    yaw = 0.3 * episode + 0.06 * step
    return yaw, pose(
        turn(2, yaw) @ turn(0, np.pi), [0.4 + 0.01 * step, 0.02 * episode - 0.01 * step, 0.7 - 0.01 * step]
    )


def render(camera, intrinsics=INTRINSICS, size=SIZE, distortion=None):
    """Depth, and which pixels show the ball."""
    rows, columns = np.indices(size) + 0.5
    rays = np.stack([columns, rows, np.ones(size)], axis=-1) @ np.linalg.inv(intrinsics).T
    if distortion:
        rays[..., :2] = distortion.undo(rays[..., :2])
    rays = rays @ camera[:3, :3].T
    table = np.where(rays[..., 2] < -0.15, -camera[2, 3] / np.minimum(rays[..., 2], -0.15), 0)
    offset = camera[:3, 3] - BALL
    a, b = (rays**2).sum(-1), rays @ offset
    reach = b**2 - a * (offset @ offset - RADIUS**2)
    return np.where(reach > 0, (-b - np.sqrt(np.abs(reach))) / a, table), reach > 0


def distance_to_surface(points):
    return np.minimum(np.abs(points[..., 2]), np.abs(np.linalg.norm(points - BALL, axis=-1) - RADIUS))


def brightness(episode, step):
    """Of the table, so that a picture tells which frame it is."""
    return 20 + 8 * (sum(LENGTHS[:episode]) + step)


def moment(episode, step):
    """State: position, quaternion xyzw, gripper. Action: position, Euler angles, gripper."""
    (yaw, now), (next_yaw, then) = hand(episode, step), hand(episode, step + 1)
    state = [*now[:3, 3], np.cos(yaw / 2), np.sin(yaw / 2), 0, 0, step / 10]
    wobble = 0.05 * np.sin([step + episode, 2 * step + 1, 3 * step + episode])
    action = [*then[:3, 3] + wobble / 5, *np.add((np.pi, 0, next_yaw), wobble), step > 4]
    views = {}
    for name, camera in zip(CAMERAS, (FRONT, now @ MOUNT), strict=True):
        depth, ball = render(camera)
        views[name] = (
            np.where(ball[..., None], (220, 30, 30), brightness(episode, step)).astype(np.uint8),
            depth,
        )
    return np.float32(state), np.float32(action), views


def robot_file(depth=True):
    """The robot of `moment`, as plain data."""
    position = {"column": "observation.state", "entries": [0, 3]}
    rotation = {"column": "observation.state", "entries": [3, 7], "rotation": "quaternion_xyzw"}
    cameras = {name: {"video": f"observation.images.{name}"} for name in CAMERAS}
    for name, fixed in zip(CAMERAS, (FRONT, MOUNT), strict=True) if depth else ():
        cameras[name] |= {
            "depth": f"observation.depth.{name}",
            "intrinsics": list(LENS),
            "pose": fixed.tolist(),
        }
    if depth:
        cameras["hand"]["moves_with"] = {"position": dict(position), "rotation": dict(rotation)}
    return {
        "name": "pusher",
        "cameras": cameras,
        "state": {
            "position": position,
            "rotation": rotation,
            "gripper": {"column": "observation.state", "entries": [7, 8]},
        },
        "action": {
            "position": {"column": "action", "entries": [0, 3], "relative_to": "position"},
            "rotation": {
                "column": "action",
                "entries": [3, 6],
                "rotation": "euler_xyz",
                "relative_to": "rotation",
            },
            "gripper": {"column": "action", "entries": [6, 7]},
        },
    }
