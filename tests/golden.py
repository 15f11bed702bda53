"""The authors' inputs and results, for the tests and for `benchmarks/accelerator.py`."""

from pathlib import Path

import numpy as np

from pmvla_jax.inputs.images import Canvas, to_canvas
from pmvla_jax.inputs.observation import View

# In the `train` case one input of the decoder's ReLU is zero to rounding, so it has two right gradients.
# Added to the bias before it, this keeps it below zero, where the authors had it.
OFF_THE_KINK = np.float32(-5e-6 * (np.arange(1024) == 17))


def load_cases():
    grouped = {}
    for key, array in np.load(Path(__file__).parent / "data" / "cases.npz").items():
        case, name = key.split("/", 1)
        grouped.setdefault(case, {})[name] = array
    return grouped


def case_examples(processor, case):
    """A conformance case from its processed images, which leaves the second resize out of the comparison."""
    examples = []
    for row, images in enumerate(case["images_processed"]):
        parts = zip(images, case["pointmap"][row], case["pointmap_valid"][row], strict=True)
        canvases = [
            Canvas(image, to_canvas(View(image, points=points, valid=valid), processor.spec.images).points)
            for image, points, valid in parts
        ]
        examples.append(
            processor.normalised_task(canvases, str(case["instruction"][row]), case["state"][row, 0], 10)
        )
    return examples
