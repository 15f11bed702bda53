"""Stock Qwen3.5 of other shapes, as transformers saves it, against transformers."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import torch
import transformers

from pmvla_jax import InputError, Observation, Policy, View
from pmvla_jax.checkpoints.initialisation import initial_parameters
from pmvla_jax.checkpoints.sources import open_checkpoint
from pmvla_jax.formats import qwen
from pmvla_jax.formats.architecture import LAYER_GROUP, Architecture, TextArchitecture, VisionArchitecture
from pmvla_jax.formats.model_spec import ImageFormat
from pmvla_jax.model.decoding import generate
from pmvla_jax.model.execution import ExecutionConfig
from pmvla_jax.model.params import abstract_parameters, unflatten
from pmvla_jax.model.vla import PointmapVLA
from tests.support import close

TEXT = TextArchitecture(40, 56, LAYER_GROUP, 6, 2, 3, 3, 32, 8, 12, rotary_sections=(2, 1, 1), vocabulary=300)
VISION = VisionArchitecture(width=24, mlp_width=40, depth=2, heads=2, patch=8, positions=25)
CANVAS = (48, 80)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    for name, content in qwen.new_files(
        Architecture(TEXT, VISION), ["where is it"], least_pixels=1024
    ).items():
        (folder / name).write_bytes(content)
    torch.manual_seed(0)
    reference = transformers.Qwen3_5ForConditionalGeneration(
        transformers.AutoConfig.from_pretrained(folder)
    ).eval()
    with torch.no_grad():
        for name, weight in reference.named_parameters():
            weight.normal_(0, 0.3 if weight.ndim == 1 or "conv" in name else 1.5 * weight[0].numel() ** -0.5)
    reference.save_pretrained(folder)
    return reference, open_checkpoint(folder)


def test_logits_and_greedy_decoding_match_transformers(stock):
    reference, checkpoint = stock
    spec = dataclasses.replace(checkpoint.spec, images=ImageFormat(CANVAS))
    leaves = checkpoint.load(abstract_parameters(spec.architecture))
    params, policy = unflatten(leaves), Policy(spec, dict(leaves), "float32")
    images = np.random.default_rng(0).integers(0, 256, (3, *CANVAS, 3), np.uint8)
    asked = [(images, "Where is it? Tell me exactly."), (images[:1], "Hi")]
    examples = [
        policy.processor.question(Observation([View(image) for image in views]), text)
        for views, text in asked
    ]
    batch, scanned = policy.collate(examples), PointmapVLA(spec.architecture, ExecutionConfig("float32"))
    logits = jax.jit(
        lambda: scanned.apply({"params": params}, method=lambda m: m.backbone.compute_logits(m(batch).final))
    )()
    unrolled_ids = policy.generate(examples, limit=24)
    scanned_ids = jax.jit(
        lambda: generate(scanned, params, batch, jax.random.key(0), 0.0, limit=24, stop=-1)
    )()

    pixels = transformers.Qwen2VLImageProcessorPil.from_pretrained(checkpoint.folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    for row, (views, text) in enumerate(asked):
        turn = [
            {"role": "user", "content": [*[{"type": "image"}] * len(views), {"type": "text", "text": text}]}
        ]
        prompt = tokenizer.apply_chat_template(
            turn, tokenize=False, add_generation_prompt=True, enable_thinking=False
        )
        ids = tokenizer(prompt.replace(qwen.IMAGE, qwen.IMAGE * 15), return_tensors="pt").input_ids
        assert ids[0].tolist() == batch.tokens[row][batch.segments[row] > 0].tolist()
        inputs = {"input_ids": ids, "mm_token_type_ids": (ids == reference.config.image_token_id).long()}
        inputs |= pixels(list(views), return_tensors="pt")
        with torch.no_grad():
            close(logits[row, -ids.shape[1] :], reference(**inputs).logits[0].numpy(), 5e-4)
            wanted = reference.generate(**inputs, max_new_tokens=24, do_sample=False, eos_token_id=None)
        wanted = wanted[0, ids.shape[1] :].tolist()
        assert len(set(wanted)) > 8
        assert scanned_ids[row].tolist() == wanted
        assert unrolled_ids[row] == wanted


def test_a_run_adds_action_tokens_and_copies_the_tower(stock):
    reference, checkpoint = stock
    files = qwen.with_action_tokens(checkpoint.spec.qwen_files, 64)
    spec = dataclasses.replace(checkpoint.spec, qwen_files=files, architecture=qwen.read_architecture(files))
    wanted = abstract_parameters(spec.architecture)
    leaves = initial_parameters(spec, wanted, checkpoint, (), seed=0)

    ids, table = qwen.action_token_ids(files), leaves["backbone/embedding"]
    assert len(table) == 364
    assert json.loads(files["tokenizer.json"])["added_tokens"][-1]["id"] == ids[-1]
    np.testing.assert_array_equal(table[: ids.start], reference.lm_head.weight.detach()[: ids.start])
    assert 0.018 < table[ids.start :].std() < 0.022
    for path in (path for path in leaves if path.startswith("rgb_tower/")):
        np.testing.assert_array_equal(leaves[path], leaves[path.replace("rgb_tower", "pointmap_tower")])


def test_an_untied_head_is_refused(stock):
    files = stock[1].spec.qwen_files
    config = json.loads(files["config.json"]) | {"tie_word_embeddings": False}
    with pytest.raises(InputError, match="tie_word_embeddings"):
        qwen.read_architecture(files | {"config.json": json.dumps(config).encode()})
