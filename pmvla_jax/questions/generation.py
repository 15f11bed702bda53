"""Questions about a scene, with answers in the authors' forms.

A question names only things that a camera sees and that no other thing shares a name with, and it compares
only what differs clearly. A generator gives None when the scene offers no such question.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from pmvla_jax.geometry import boxes
from pmvla_jax.geometry.cameras import Pose, transform_points
from pmvla_jax.inputs.processor import QuestionAnswer
from pmvla_jax.questions.scene import Scene, Thing, pseudo_base

PATH_POINTS = 10
MOST_LISTED = 6
_CLEAR_GAP = 0.02  # Metres by which two compared lengths differ, and a tenth of the shorter one besides.
_RELATIONS = ("in front of", "behind", "left of", "right of", "above", "below")  # +x, -x, +y, -y, +z, -z.

Pair = tuple[str, str] | None


def numbers(values: Iterable[float], decimals: int = 3, separator: str = ", ") -> str:
    return separator.join(f"{value:z.{decimals}f}" for value in values)


@dataclasses.dataclass(frozen=True)
class _Asker:
    scene: Scene
    to_base: Pose
    rng: np.random.Generator

    @functools.cached_property
    def nameable(self) -> list[Thing]:
        """In random order."""
        counts = collections.Counter(thing.name for thing in self.scene.things)
        things = [thing for thing in self.scene.things if thing.visible and counts[thing.name] == 1]
        return [things[index] for index in self.rng.permutation(len(things))]

    def say(self, *wordings: str) -> str:
        return wordings[self.rng.integers(len(wordings))]

    def point(self, point: Sequence[float] | np.ndarray) -> str:
        return f"[{numbers(transform_points(self.to_base, np.asarray(point)))}]"

    def box_line(self, thing: Thing) -> str:
        return f"{thing.name}: [{numbers(thing.box.transformed(self.to_base).canonical().to_vector())}]"

    def offset(self, start: Thing, end: Thing) -> np.ndarray:
        return self.to_base[:3, :3] @ (end.centre - start.centre)

    def landmark(self) -> tuple[str, np.ndarray]:
        if self.scene.gripper is not None:
            return "gripper", np.array(self.scene.gripper)
        return "robot base" if self.scene.frame == "robot" else "camera", np.zeros(3)


def _position(ask: _Asker) -> Pair:
    if not ask.nameable:
        return None
    name = ask.nameable[0].name
    question = ask.say(
        f"Where is the {name}?", f"Locate the centre of the {name}.", f"Give the position of the {name}."
    )
    return question, ask.point(ask.nameable[0].centre)


def _box(ask: _Asker) -> Pair:
    if not ask.nameable:
        return None
    name = ask.nameable[0].name
    question = ask.say(
        f"Give the 3D box of the {name}.", f"Detect the {name} in 3D.", f"Which 3D box holds the {name}?"
    )
    return question, ask.box_line(ask.nameable[0])


def _boxes(ask: _Asker) -> Pair:
    seen = [thing for thing in ask.scene.things if thing.visible]
    if not seen:
        return None
    name = seen[ask.rng.integers(len(seen))].name
    everything = ask.scene.complete and ask.rng.random() < 0.5
    chosen = seen if everything else [thing for thing in seen if thing.name == name]
    unboxed = any(thing.name == name and not thing.vector for thing in ask.scene.things)
    if unboxed or len(chosen) > MOST_LISTED:
        return None
    chosen.sort(key=lambda thing: (thing.name, np.linalg.norm(transform_points(ask.to_base, thing.centre))))
    what = "object" if everything else name
    question = ask.say(f"Give the 3D box of every {what}.", f"Detect each visible {what} in 3D.")
    return question, "\n".join(map(ask.box_line, chosen))


def _pixel(ask: _Asker) -> Pair:
    if not ask.scene.probes:
        return None
    probe = ask.scene.probes[ask.rng.integers(len(ask.scene.probes))]
    pixel = f"pixel {probe.pixel}" + (f" in image {probe.view + 1}" if ask.scene.view_count > 1 else "")
    return ask.say(f"What is the 3D position of {pixel}?", f"Lift {pixel} to 3D."), ask.point(probe.point)


def _distance(ask: _Asker) -> Pair:
    places = [(f"centre of the {thing.name}", thing.centre) for thing in ask.nameable[:2]]
    if len(places) < 2 or ask.rng.random() < 0.5:
        places.insert(0, ask.landmark())
    if len(places) < 2:
        return None
    (first, start), (second, end) = places[:2]
    question = ask.say(
        f"How far is the {first} from the {second}?", f"Measure from the {first} to the {second}."
    )
    return question, f"{np.linalg.norm(end - start):.3f} m"


def _gap(ask: _Asker) -> Pair:
    if len(ask.nameable) < 2:
        return None
    first, second = ask.nameable[:2]
    pair = f"the {first.name} and the {second.name}"
    question = ask.say(f"What is the smallest gap between {pair}?", f"How much room is there between {pair}?")
    return question, f"The gap is {boxes.gap(first.box, second.box):.3f} m."


def _size(ask: _Asker) -> Pair:
    if not ask.nameable:
        return None
    name, box = ask.nameable[0].name, ask.nameable[0].box
    if ask.rng.random() < 0.5:
        return f"How long is the longest side of the {name}, in metres?", f"{box.size.max():.3f}"
    return ask.say(
        f"How tall is the {name}, in metres?", f"Give the height of the {name} in metres."
    ), f"{box.height():.3f}"


def _direction(ask: _Asker) -> Pair:
    if len(ask.nameable) < 2:
        return None
    start, end = ask.nameable[:2]
    offset = ask.offset(start, end)
    if (length := np.linalg.norm(offset)) < _CLEAR_GAP:
        return None
    route = f"from the {start.name} to the {end.name}"
    question = ask.say(f"Give the unit vector {route}.", f"Which direction leads {route}?")
    return question, numbers(offset / length, 2, " ")


def _ordering(ask: _Asker) -> Pair:
    things = ask.nameable[:4]
    landmark, origin = ask.landmark()
    distances = np.array([np.linalg.norm(thing.centre - origin) for thing in things])
    if len(things) < 2 or not _clearly_increasing(np.sort(distances)):
        return None
    names, ordered = (
        ", ".join(thing.name for thing in things),
        [things[i].name for i in np.argsort(distances)],
    )
    if ask.rng.random() < 0.5:
        return f"Which has its centre nearest the {landmark}: {names}?", ordered[0]
    return f"Order by distance from the {landmark}, nearest first: {names}.", ", ".join(ordered)


def _relation(ask: _Asker) -> Pair:
    if len(ask.nameable) < 2:
        return None
    subject, other = ask.nameable[:2]
    offset = ask.offset(other, subject)
    if not _clearly_increasing(np.sort(np.abs(offset))[1:] * (1.5, 1)):
        return None
    axis = int(np.argmax(np.abs(offset)))
    right = _RELATIONS[2 * axis + int(offset[axis] < 0)]
    wrong = [relation for relation in _RELATIONS if relation != right]
    options = ask.rng.permutation([right, *ask.rng.permutation(wrong)[:3]]).tolist()
    choices = " ".join(f"({letter}) {option}" for letter, option in zip("ABCD", options, strict=True))
    question = ask.say(
        f"With x to the front, y left and z up, the {subject.name} is mostly where, from the {other.name}?",
        f"Along the base's axes, how does the {subject.name} mostly lie to the {other.name}?",
    )
    return f"{question} {choices}", "ABCD"[options.index(right)]


def _path(ask: _Asker) -> Pair:
    path, task = np.array(ask.scene.path), ask.scene.instruction.strip().rstrip(".")
    if len(path) < 2 or not task:
        return None
    travelled = np.r_[0, np.cumsum(np.linalg.norm(np.diff(path, axis=0), axis=-1))]
    if travelled[-1] < _CLEAR_GAP:
        return None
    stops = np.linspace(0, travelled[-1], PATH_POINTS)
    points = np.stack([np.interp(stops, travelled, axis) for axis in path.T], axis=-1)
    question = ask.say(
        f"Task: {task}. Which path should the gripper take?", f"Plan the gripper's path to {task}."
    )
    return question, f"[{', '.join(map(ask.point, points))}]"


def _clearly_increasing(lengths: np.ndarray) -> bool:
    return bool(np.all(np.diff(lengths) > _CLEAR_GAP + 0.1 * lengths[:-1]))


GENERATORS: dict[str, Callable[[_Asker], Pair]] = {
    "position": _position,
    "box": _box,
    "boxes": _boxes,
    "pixel": _pixel,
    "distance": _distance,
    "gap": _gap,
    "size": _size,
    "direction": _direction,
    "ordering": _ordering,
    "relation": _relation,
    "path": _path,
}
KINDS = (*GENERATORS, "given")


def generate(
    scene: Scene, rng: np.random.Generator, kinds: Sequence[str] = KINDS
) -> tuple[QuestionAnswer, Pose] | None:
    """A question of one of `kinds`, and the pose from the scene's frame to the answer's.

    The same pose has to move the pointmaps.
    """
    ask = _Asker(scene, pseudo_base(rng) if scene.frame == "level" else np.eye(4), rng)
    for index in rng.permutation(len(kinds)):
        kind = kinds[index]
        if kind == "given":
            if scene.given:
                return scene.given[rng.integers(len(scene.given))], np.eye(4)
        elif pair := GENERATORS[kind](ask):
            return QuestionAnswer(*pair, kind), ask.to_base
    return None
