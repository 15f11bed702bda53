import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from pmvla_jax import InputError, pytorch
from pmvla_jax.checkpoints.export import export
from pmvla_jax.cli.export_check import compare
from pmvla_jax.formats.tensor_names import EMBEDDING, TIED_HEAD
from tests.golden import OFF_THE_KINK, case_examples
from tests.model.test_conformance import INFERENCE, predict
from tests.support import ROOT, TINY, cli, close, stored_tensors


@pytest.fixture(scope="module")
def ported():
    return pytorch.load_policy(TINY)


@pytest.mark.parametrize("name", INFERENCE)
def test_inference_matches_the_authors(name, cases, ported):
    case = cases[name]
    examples, real = case_examples(ported.processor, case), case["attention_mask"].astype(bool)
    close(ported.run(examples, case["noise"]), case["actions"], 1e-4)
    close(predict(ported, case), case["actions"], 5e-3)
    with torch.no_grad():
        hidden = torch.stack(ported.model.hidden_states(ported.tensors(ported.collate(examples)))).numpy()
    close(hidden[:, real], case["hidden_states"][:, real], 2e-3)


def test_loss_and_gradients_match_the_authors(cases):
    case, ported = cases["train"], pytorch.load_policy(TINY)
    weights = dict(ported.model.named_parameters())
    weights["action_model.action_decoder.layer1.bias"].data += torch.tensor(OFF_THE_KINK)
    batch = ported.collate(case_examples(ported.processor, case))._replace(
        actions=np.float32(case["target_actions"][:, None])
    )
    noise, times = torch.tensor(case["noise"]).unflatten(0, (8, 2)), torch.tensor(case["times"]).reshape(8, 2)
    loss = ported.model.loss(ported.tensors(batch), noise, times)
    loss.backward()
    close(loss.item(), case["loss"], 2e-5)
    for name, norm in zip(case["grad_names"], case["grad_norms"], strict=True):
        if name != TIED_HEAD:
            found = 0 if weights[name].grad is None else weights[name].grad.norm().item()
            np.testing.assert_allclose(found, norm, rtol=5e-4, atol=1e-6, err_msg=name)


def test_bfloat16_stays_near(cases):
    gaps = predict(pytorch.load_policy(TINY, "bfloat16"), cases["single"]) - cases["single"]["actions"]
    assert np.sqrt(np.mean(gaps**2)) < 0.03


@pytest.mark.slow
def test_it_runs_compiled_and_without_jax():
    code = """
import sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "flax", "orbax", "grain"]))
import numpy as np, pmvla_jax, torch
from tests.support import TINY, case_observation

policy, observation = pmvla_jax.pytorch.load_policy(TINY), case_observation(np.random.default_rng(0))
eager = policy.act(observation)
policy.model = torch.compile(policy.model, backend="aot_eager")
np.testing.assert_allclose(policy.act(observation), eager, atol=1e-4)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_an_export_that_differs_is_refused_and_leaves_nothing(tiny, tmp_path):
    def spoil_then_compare(draft):
        config = draft / "config.yaml"
        config.write_text(
            config.read_text().replace("num_inference_timesteps: 4", "num_inference_timesteps: 5")
        )
        compare(str(TINY), draft, tiny.spec, ema=False, rounded=False)

    with pytest.raises(InputError, match="Nothing was written"):
        export(tiny, tmp_path / "out", check=spoil_then_compare)
    assert not list(tmp_path.iterdir())


def test_transformers_loads_a_stock_export_and_generates(tmp_path):
    cli("export", TINY, tmp_path / "out", "--stock")
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        tmp_path / "out", dtype="float32", output_loading_info=True
    )
    assert not any(report.values())
    np.testing.assert_array_equal(
        model.lm_head.weight.detach(), stored_tensors(TINY)[EMBEDDING].astype(np.float32)
    )
    prompt = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("Where is it?", return_tensors="pt")
    assert (
        model.generate(**prompt, max_new_tokens=3, min_new_tokens=3).shape[1] == prompt.input_ids.shape[1] + 3
    )
