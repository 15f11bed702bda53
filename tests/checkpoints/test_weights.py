import dataclasses
import json
import math
import shutil

import huggingface_hub.constants
import jax
import numpy as np
import pytest
import yaml
from safetensors.numpy import save_file

from pmvla_jax import InputError
from pmvla_jax.checkpoints.initialisation import initial_parameters
from pmvla_jax.checkpoints.sources import open_checkpoint
from pmvla_jax.formats import qwen, tensor_files
from pmvla_jax.formats.architecture import SIZES, ExpertArchitecture
from pmvla_jax.formats.tensor_names import EMBEDDING, TIED_HEAD, parameter_table, tensor_shapes
from pmvla_jax.model.params import abstract_parameters, flatten
from tests.support import DATA, TINY, cli, copy_of, refusal, stored_tensors


def with_tensors(tensors, tmp_path):
    folder = copy_of(TINY, tmp_path)
    shutil.rmtree(folder / "checkpoints")
    (folder / "checkpoints").mkdir()
    save_file(tensors, folder / "checkpoints" / "steps_5_model.safetensors")
    return folder


def test_export_returns_every_tensor_bit_for_bit(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(tensor_files, "FILE_BYTES", 1 << 20)
    cli("export", "--no-check", TINY, tmp_path / "out")
    before, after = stored_tensors(TINY), stored_tensors(tmp_path / "out")
    assert before.keys() == after.keys()
    for name, tensor in before.items():
        assert (tensor.dtype, tensor.shape, tensor.tobytes()) == (
            after[name].dtype,
            after[name].shape,
            after[name].tobytes(),
        )
    assert open_checkpoint(tmp_path / "out").spec == tiny.spec
    (tmp_path / "out" / "pmvla.json").unlink()  # The authors' own files say all of it too.
    assert open_checkpoint(tmp_path / "out").spec == tiny.spec
    assert json.loads((tmp_path / "out/dataset_statistics.json").read_text()) == json.loads(
        (TINY / "dataset_statistics.json").read_text()
    )


def test_export_fills_an_empty_folder_widens_on_request_and_overwrites_nothing(tmp_path, capsys):
    (tmp_path / "out").mkdir()
    cli("export", "--no-check", TINY, tmp_path / "out", "--dtype", "float32")
    np.testing.assert_array_equal(
        stored_tensors(tmp_path / "out")[EMBEDDING], stored_tensors(TINY)[EMBEDDING].astype("f4"), strict=True
    )
    assert "not empty" in refusal(capsys, "export", TINY, tmp_path / "out")
    assert "averaged" in refusal(capsys, "export", TINY, tmp_path / "other", "--ema")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_the_4b_model_has_the_released_names_and_shapes():
    released = {
        name: tuple(shape) for name, shape in json.loads((DATA / "release_tensors.json").read_text()).items()
    }
    stock = qwen.read_architecture({"config.json": (DATA / "release_base_vlm_config.json").read_bytes()})
    assert stock == SIZES["4B"]
    architecture = dataclasses.replace(stock, expert=ExpertArchitecture(10, 11, 8))
    assert tensor_shapes(architecture) | {TIED_HEAD: released[EMBEDDING]} == released
    assert sum(math.prod(leaf.shape) for leaf in abstract_parameters(architecture).values()) == 5_441_995_812


@pytest.mark.parametrize("size", ["0.8B", "2B"])
def test_the_table_and_the_modules_agree(size):
    architecture = dataclasses.replace(
        SIZES[size], expert=ExpertArchitecture(15, 11, 16, add_positions=size == "2B")
    )
    modules = {path: leaf.shape for path, leaf in abstract_parameters(architecture).items()}
    assert modules == {entry.path: entry.shape for entry in parameter_table(architecture)}


def test_missing_extra_and_misshapen_tensors_are_listed(tmp_path):
    tensors = stored_tensors(TINY)
    tensors["stray.weight"] = tensors.pop("project_layers.3.1.bias")
    tensors["action_model.action_decoder.layer2.bias"] = np.zeros(32, np.float32)
    with pytest.raises(
        InputError,
        match=r"(?s)missing.*project_layers.3.1.bias.*extra.*stray.*misshapen.*layer2.bias: \(32,\)",
    ):
        open_checkpoint(with_tensors(tensors, tmp_path))


def test_one_file_with_the_tied_head_and_unconfirmed_sizes_loads(tmp_path):
    tensors = stored_tensors(TINY)
    tensors[TIED_HEAD] = tensors[EMBEDDING] = tensors[EMBEDDING][:769]
    for part in ("weight", "bias"):
        tensors[f"action_model.model.proj_out_2.{part}"] = tensors[f"action_model.model.proj_out_2.{part}"][
            :7
        ]
    checkpoint = open_checkpoint(
        with_tensors(tensors, tmp_path) / "checkpoints" / "steps_5_model.safetensors"
    )
    assert (
        checkpoint.spec.architecture.text.vocabulary,
        checkpoint.spec.architecture.expert.unused_outputs,
    ) == (769, 7)


def test_damaged_and_pickled_weights_are_refused(tmp_path):
    folder = copy_of(TINY, tmp_path)
    shard = next(folder.glob("checkpoints/*00002*"))
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(InputError, match=shard.name):
        open_checkpoint(folder)
    shutil.rmtree(folder / "checkpoints")
    (folder / "checkpoints").mkdir()
    (folder / "checkpoints" / "model.pt").touch()
    with pytest.raises(InputError, match="pickled"):
        open_checkpoint(folder)


def test_files_as_windows_saves_them(tmp_path, tiny):
    folder = copy_of(TINY, tmp_path)
    for path in (folder / "config.yaml", folder / "dataset_statistics.json", folder / "base_vlm/config.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert dataclasses.replace(open_checkpoint(folder).spec, qwen_files=tiny.spec.qwen_files) == tiny.spec


def test_a_config_cannot_run_code_and_a_newer_format_is_named(tmp_path):
    folder = copy_of(TINY, tmp_path)
    (folder / "pmvla.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="newer"):
        open_checkpoint(folder)
    (folder / "config.yaml").write_text("framework: !!python/object/apply:os.getpid []")
    with pytest.raises(InputError, match=r"config\.yaml"):
        open_checkpoint(folder)


def test_an_unknown_robot_is_never_guessed(tmp_path):
    folder = copy_of(TINY, tmp_path)
    config = yaml.safe_load((folder / "config.yaml").read_text())
    del config["datasets"]["vla_data"]["data_mix"]
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(InputError, match="which robot"):
        open_checkpoint(folder).spec.embodiment()


def test_a_hub_id_loads_from_the_hubs_cache(tmp_path, monkeypatch, tiny):
    repository, commit = tmp_path / "models--someone--policy", "0" * 40
    shutil.copytree(TINY, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert open_checkpoint("someone/policy").spec == tiny.spec
    with pytest.raises(InputError, match="not a folder, and the hub"):
        open_checkpoint("someone/else")
    with pytest.raises(InputError, match="does not exist"):
        open_checkpoint("tests/mistyped")


def test_the_head_is_transplanted_only_when_asked(tiny, tiny_params):
    expert = dataclasses.replace(tiny.spec.architecture.expert, action_dim=15, state_dim=17, horizon=16)
    spec = dataclasses.replace(
        tiny.spec, architecture=dataclasses.replace(tiny.spec.architecture, expert=expert)
    )
    wanted = abstract_parameters(spec.architecture)
    with pytest.raises(InputError, match=r'(?s)"head".*4 misshapen.*state_encoder.layer1.weight'):
        initial_parameters(spec, wanted, tiny, ("expert",), seed=0)

    before, after = (
        flatten(tiny_params),
        jax.device_get(initial_parameters(spec, wanted, tiny, ("head",), seed=0)),
    )
    kept = {
        "expert/state_encoder/up/kernel": np.s_[:, :9],
        "expert/action_input/kernel": np.s_[:, :10],
        "expert/decoder/down/kernel": np.s_[:10],
        "expert/decoder/down/bias": np.s_[:10],
    }
    for path, value in before.items():
        np.testing.assert_array_equal(after[path][kept.get(path, ...)], value[kept.get(path, ...)])
    fresh = after["expert/state_encoder/up/kernel"][:, 9:]
    assert 0.9 * 17**-0.5 < np.abs(fresh).max() <= 17**-0.5
