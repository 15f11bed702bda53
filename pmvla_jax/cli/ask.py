"""`pmvla ask`"""

import argparse
from typing import Any

from pmvla_jax.cli.arguments import add_model
from pmvla_jax.errors import InputError, blaming


def add_to(commands: Any) -> None:
    parser = commands.add_parser("ask", help="answer a question about an RGB-D frame, and draw any boxes")
    add_model(parser)
    parser.add_argument("question")
    parser.add_argument("--image", required=True, action="append", help="repeat these three for more views")
    parser.add_argument("--depth", action="append", default=[], help="a 16-bit PNG, a .npy or a .npz")
    parser.add_argument(
        "--camera", action="append", default=[], help="JSON with `intrinsics` and, if known, `camera_to_base`"
    )
    parser.add_argument(
        "--depth-scale", type=float, help="stored units a metre; floating-point depth defaults to 1"
    )
    parser.add_argument("--output", default="answer.png", help="where boxes are drawn (default: answer.png)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    import numpy as np

    from pmvla_jax import Observation, load_policy, runtime
    from pmvla_jax.evaluation.pictures import contact_sheet, draw_boxes
    from pmvla_jax.questions.scoring import read_boxes

    views = _views(options)
    runtime.use_compilation_cache()
    answer = load_policy(options.source, options.dtype).ask(Observation(views), options.question)
    print(answer)
    if boxes := read_boxes(answer):
        cells = [np.asarray(draw_boxes(view, boxes)) for view in views]
        contact_sheet([(options.question, cells)], max(cells[0].shape[0], 256)).save(options.output)


def _views(options: argparse.Namespace) -> list[Any]:
    import itertools

    from etils import epath

    from pmvla_jax.data.view_files import ViewFiles
    from pmvla_jax.formats.documents import parse, read_json

    if len(options.depth) != len(options.camera) or len(options.depth) not in (0, len(options.image)):
        raise InputError("Give one --depth and one --camera for each --image, or none at all.")
    views = []
    for image, depth, camera in itertools.zip_longest(options.image, options.depth, options.camera):
        fields = {"image": image, "depth": depth, "depth_scale": options.depth_scale}
        with blaming(camera or image, KeyError, TypeError):
            if camera:
                document = read_json(epath.Path(camera))
                fields |= {
                    "intrinsics": document["intrinsics"],
                    "camera_to_base": document.get("camera_to_base"),
                }
                if len(options.image) > 1 and not fields["camera_to_base"]:
                    raise InputError("several views need a camera_to_base each.")
            files = parse(ViewFiles, fields)
        views.append(files.load(epath.Path()).view)
    return views
