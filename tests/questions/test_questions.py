"""Each kind of question against a computation from the boxes' corners, in random frames."""

import dataclasses
import itertools
import re

import numpy as np
import pytest
from scipy import optimize
from scipy.spatial.transform import Rotation

from pmvla_jax import View
from pmvla_jax.geometry.boxes import Box
from pmvla_jax.questions.generation import GENERATORS, generate
from pmvla_jax.questions.scene import Probe, Scene, Thing, annotate
from pmvla_jax.questions.scoring import score, summarise
from tests import synthetic
from tests.support import close

NAMES = ("mug", "lamp", "sofa", "book")
SIGNS = np.array(list(itertools.product((-1, 1), repeat=3)))


def corners(vector):
    roll, pitch, yaw = np.multiply(vector[6:], np.pi)
    rotation = synthetic.turn(2, yaw) @ synthetic.turn(1, pitch) @ synthetic.turn(0, roll)
    return vector[:3] + SIGNS * vector[3:6] / 2 @ rotation.T


def numbers(text):
    return np.array([float(number) for number in re.findall(r"-?\d+\.\d+", text)])


def random_scene(rng):
    def thing(name, visible=True):
        return Thing(
            name, (*rng.uniform(-1, 1, 3), *rng.uniform(0.05, 0.4, 3), *rng.uniform(-1, 1, 3)), visible
        )

    things = (*map(thing, NAMES), thing("cup"), thing("cup", False), thing("ghost", False))
    probes = (Probe(1, (250, 990), tuple(rng.normal(size=3))),)
    path = tuple(map(tuple, rng.normal(size=(3, 3))))
    if rng.random() < 0.5:
        return Scene("level", 2, things, probes=probes, path=path, instruction="go")
    return Scene("robot", 2, things, True, probes, path[0] if rng.random() < 0.5 else None, path, "go")


def check(kind, question, answer, scene, pose):
    def moved(points):
        return np.asarray(points) @ pose[:3, :3].T + pose[:3, 3]

    def same_box(line, thing):
        gaps = np.linalg.norm(corners(numbers(line))[:, None] - moved(corners(thing.vector)), axis=-1)
        return line.startswith(f"{thing.name}: [") and max(gaps.min(0).max(), gaps.min(1).max()) < 0.003

    by_name = {thing.name: thing for thing in scene.things if thing.visible}
    named = [by_name[name] for name in re.findall("|".join(NAMES), question)]
    shapes = [moved(corners(thing.vector)) for thing in named]
    centres = [shape.mean(axis=0) for shape in shapes]
    landmark = moved(scene.gripper if "gripper" in question and scene.gripper else [0, 0, 0])
    if kind != "boxes":
        assert not re.search("cup|ghost", question)
    match kind:
        case "position":
            close(numbers(answer), centres[0], 5.1e-4)
        case "box":
            assert same_box(answer, named[0])
        case "boxes":
            wanted = sorted(name for name in by_name if name in question or "object" in question)
            assert all(
                same_box(line, by_name[name]) for line, name in zip(answer.split("\n"), wanted, strict=True)
            )
            assert "object" not in question or scene.complete
        case "pixel":
            assert "(250, 990) in image 2" in question
            close(numbers(answer), moved(scene.probes[0].point), 5.1e-4)
        case "distance":
            assert answer.endswith(" m")
            close(numbers(answer), np.linalg.norm(centres[0] - [*centres, landmark][1]), 5.1e-4)
        case "gap":
            weight = 1e4  # The nearest two points, as convex combinations of the corners.
            system = np.r_[np.r_[shapes[0], -shapes[1]].T, weight * np.repeat(np.eye(2), 8, axis=1)]
            close(numbers(answer), optimize.nnls(system, [0, 0, 0, weight, weight])[1], 6e-4)
        case "size":
            close(
                numbers(answer),
                max(named[0].vector[3:6]) if "longest" in question else np.ptp(shapes[0][:, 2]),
                5.1e-4,
            )
        case "direction":
            close(
                numbers(answer), (centres[1] - centres[0]) / np.linalg.norm(centres[1] - centres[0]), 5.1e-3
            )
        case "ordering":
            distances = np.linalg.norm(centres - landmark, axis=1)
            order = [named[index].name for index in np.argsort(distances)]
            assert answer == (order[0] if question.startswith("Which") else ", ".join(order))
            assert np.diff(np.sort(distances)).min() > 0.02
        case "relation":
            x, y, z = centres[0] - centres[1]
            leads = {"in front of": x, "behind": -x, "left of": y, "right of": -y, "above": z, "below": -z}
            assert f"({answer}) {max(leads, key=leads.get)}" in question
            assert sorted(leads.values())[-1] > 1.5 * sorted(leads.values())[-2]
        case "path":
            start, bend, end = moved(scene.path)
            first, second = np.linalg.norm(bend - start), np.linalg.norm(end - bend)
            stops = np.linspace(0, first + second, 10)[:, None]
            wanted = np.where(
                stops < first,
                start + (bend - start) * stops / first,
                bend + (end - bend) * (stops - first) / second,
            )
            close(numbers(answer), wanted.ravel(), 5.1e-4)
        case _:
            raise AssertionError(f"No check for {kind}")


@pytest.mark.parametrize("kind", GENERATORS)
def test_answers_are_right_in_random_frames(kind):
    rng, wordings = np.random.default_rng(0), []
    for _ in range(120):
        scene = random_scene(rng)
        if generated := generate(scene, rng, [kind]):
            asked, pose = generated
            assert (scene.frame == "robot") == (pose == np.eye(4)).all()
            close(Rotation.from_matrix(pose[:3, :3]).as_rotvec()[:2], 0, 1e-12)
            check(kind, asked.question, asked.answer, scene, pose)
            assert "-0.000" not in asked.answer
            assert score(kind, asked.answer, asked.answer).right
            wordings.append(asked.question[:6])
    assert len(wordings) > 15
    assert len(set(wordings)) > 1


def test_nothing_unseen_or_ambiguous_is_asked():
    depth, _ = synthetic.render(synthetic.FRONT)
    view = View(np.zeros((*depth.shape, 3), np.uint8), depth, synthetic.INTRINSICS, synthetic.FRONT)
    places = {"ball": synthetic.BALL, "under the table": (0.5, 0, -0.3), "out of frame": (0.5, 3, 0.1)}
    boxes = [(name, Box(np.array(place), np.full(3, 0.2), np.eye(3))) for name, place in places.items()]
    boxes.append(("behind the ball", Box(np.array([0.38, -0.01, 0.015]), np.full(3, 0.03), np.eye(3))))
    rng = np.random.default_rng(0)
    scene = annotate([view], boxes, rng, gripper=np.array([3.0, 0, 0.3]))
    assert [thing.name for thing in scene.things if thing.visible] == ["ball"]
    assert scene.gripper is None
    assert synthetic.distance_to_surface(np.array([probe.point for probe in scene.probes])).max() < 1e-5
    twin = dataclasses.replace(scene, probes=(), things=(*scene.things, Thing("ball", (), False)))
    assert generate(twin, rng) is None


CUBE = "cube: [0, 0, 0, 1, 1, 1, 0, 0, 0]"


@pytest.mark.parametrize(
    ("kind", "truth", "answer", "expected"),
    [
        ("box", CUBE, "Cube: [0.5, 0, 0, 1, 1, 1, 0, 0, 0.5]", (True, True, 1 / 3, 0.5)),
        ("box", CUBE, CUBE.replace("cube", "ball"), (True, False, 0, 0)),
        ("boxes", CUBE, f"{CUBE}\n{CUBE}", (True, False, 0.5, 0)),
        ("box", CUBE, "cube: [0, 0, 0, 1, 1]", (False, False, 0, None)),
        ("box", CUBE, "cube: [0, 0, 0, -1, 1, 1, 0, 0, 0]", (False, False, 0, None)),
        ("position", "[1.000, 0.000, 0.000]", "[1.0, 0.3, -0.4]", (True, False, None, 0.5)),
        ("position", "[1.000, 0.000, 0.000]", "[1.0, nan, 0]", (False, False, None, None)),
        ("distance", "0.300 m", "About 0.31 m.", (True, True, None, 0.01)),
        ("distance", "0.300 m", "0.3 or 0.4", (False, False, None, None)),
        ("direction", "1.00 0.00 0.00", "0 2 0", (True, False, None, 90)),
        ("relation", "B", "(b)", (True, True, None, None)),
        ("given", "No", "", (False, False, None, None)),
    ],
)
def test_scores(kind, truth, answer, expected):
    assert dataclasses.astuple(score(kind, truth, answer)) == pytest.approx(expected)


def test_an_unreadable_answer_counts_as_wrong():
    summary = summarise(("box", score("box", CUBE, answer)) for answer in (CUBE, "no idea"))
    assert summary["box"] == pytest.approx(
        {"count": 2, "accuracy": 0.5, "readable": 0.5, "iou": 0.5, "error": 0}
    )
