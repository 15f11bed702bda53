import numpy as np
import pytest

from pmvla_jax import InputError, View
from pmvla_jax.formats.model_spec import ImageFormat
from pmvla_jax.formats.release import processed_size
from pmvla_jax.geometry.cameras import intrinsics_from_fov
from pmvla_jax.inputs.images import resize, to_canvas
from pmvla_jax.model.vision import extract_patches
from tests.support import close


def test_the_first_resize_is_exact_and_the_second_within_a_level(cases, tiny):
    for image, expected in zip(cases["single"]["images"][0], cases["single"]["images_224"][0], strict=True):
        np.testing.assert_array_equal(resize(image, (224, 224)), expected)
    for case in (case for name, case in cases.items() if name != "text"):
        assert (case["image_grid_thw"] == [1, *(side // 16 for side in tiny.spec.images.canvas)]).all()
        for image, expected in zip(
            *(np.concatenate(case[key]) for key in ("images", "images_processed")), strict=True
        ):
            close(to_canvas(View(image), tiny.spec.images).image.astype(int), expected, 1)


def test_patches_are_cut_like_qwens(cases):
    case, chosen = cases["single"], [0, 1, 2, 37, 255]

    def both_frames(images):
        return (
            extract_patches(images, 16, 2)
            .reshape(1, 2, 256, 3, 1, 256)
            .repeat(2, axis=4)
            .reshape(1, 2, 256, 1536)
        )

    pixels = both_frames(case["images_processed"] / 127.5 - 1)
    close(pixels[:, :, chosen], case["pixel_patches_slice"], 1e-6)
    close(pixels.sum(-1), case["pixel_patch_sums"], 1e-3)
    np.testing.assert_array_equal(both_frames(case["pointmap"])[:, :, chosen], case["pointmap_patches_slice"])


def test_sizes_match_transformers():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

    for size in np.random.default_rng(0).integers(40, 1500, (200, 2)).tolist():
        assert processed_size(size, 32, (65_536, 500_000)) == smart_resize(*size, 32, 65_536, 500_000)


def test_padding_keeps_the_aspect_and_is_invalid():
    view = View(
        np.full((360, 640, 3), 200, np.uint8),
        np.ones((180, 320)),
        intrinsics_from_fov(60, 180, 320),
        np.eye(4),
    )
    canvas = to_canvas(view, ImageFormat((256, 320), "pad"))
    assert np.flatnonzero(canvas.image.any(axis=(1, 2))).tolist() == list(range(38, 218))
    np.testing.assert_array_equal(canvas.points.any(-1), canvas.image.any(-1))


IMAGE, DEPTH, INTRINSICS = np.zeros((8, 8, 3), np.uint8), np.ones((8, 8)), intrinsics_from_fov(60, 8, 8)


@pytest.mark.parametrize(
    ("view", "cause"),
    [
        (View(IMAGE / 255), "uint8"),
        (View(IMAGE.transpose(2, 0, 1)), "shape"),
        (View(IMAGE, DEPTH.astype(np.uint16), INTRINSICS, np.eye(4)), "metres"),
        (View(IMAGE, DEPTH), "needs both"),
        (View(IMAGE, DEPTH, INTRINSICS.T, np.eye(4)), "intrinsics"),
        (View(IMAGE, DEPTH, INTRINSICS, 2 * np.eye(4)), "not a rotation"),
        (View(IMAGE, DEPTH, INTRINSICS, np.eye(4) * np.nan), "NaN"),
        (View(IMAGE, points=np.full((8, 8, 3), np.nan), valid=DEPTH > 0), "NaN"),
    ],
)
def test_a_bad_view_is_named(view, cause, policy):
    with pytest.raises(InputError, match=f"View 1: .*{cause}"):
        policy.processor.canvases([View(IMAGE), view])


def test_points_round_to_float16_as_numpy_rounds_them():
    steps = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (steps[:-1] + steps[1:]) / 2
    sizes = np.concatenate([steps, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    points = np.stack([sizes, -sizes, sizes * 0.37], axis=-1)[None]
    view = View(np.zeros(points.shape, np.uint8), points=points)
    rounded = to_canvas(view, ImageFormat(points.shape[:2])).points
    np.testing.assert_array_equal(rounded.view(np.uint16), points.astype(np.float16).view(np.uint16))
