"""The published files of SigLIP2 and DINOv3, as the second encoder of an ablation."""

from etils import epath

from pmvla_jax.errors import InputError, blaming
from pmvla_jax.formats import qwen
from pmvla_jax.formats.architecture import EncoderArchitecture
from pmvla_jax.formats.documents import parse, read_json
from pmvla_jax.formats.locations import locate
from pmvla_jax.formats.tensor_files import TensorFiles
from pmvla_jax.formats.tensor_names import POINTMAP_TOWER

_SIGLIP_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
}
_SIGLIP_DEFAULTS |= {"patch_size": 16, "image_size": 224}
_UNUSED = ("text_model.", "logit_", "head.", "embeddings.mask_token")


def _folder(source: str) -> epath.Path:
    return locate(source, "model", only=("*.json", "*.safetensors"))


def read_encoder(source: str) -> EncoderArchitecture:
    """`source` is "linear", or a folder or hub id."""
    if source == "linear":
        return EncoderArchitecture("linear")
    document = read_json(_folder(source) / "config.json")
    with blaming(f"{source}/config.json", KeyError):
        if document["model_type"] in ("siglip", "siglip_vision_model"):
            config = _SIGLIP_DEFAULTS | document.get("vision_config", document)
            qwen.require(config, {"hidden_act": "gelu_pytorch_tanh"})
            own = {"kind": "siglip2", "positions": (config["image_size"] // config["patch_size"]) ** 2}
        elif document["model_type"] == "dinov3_vit":
            config = document
            qwen.require(config, {"hidden_act": "gelu", "use_gated_mlp": False, "key_bias": False})
            own = {
                "kind": "dinov3",
                "registers": config["num_register_tokens"],
                "rotary_base": config["rope_theta"],
            }
        else:
            raise InputError(
                f"{document['model_type']} is neither a fixed-resolution SigLIP2 nor a DINOv3 ViT."
            )
        keys = {"width": "hidden_size", "mlp_width": "intermediate_size", "depth": "num_hidden_layers"}
        keys |= {"heads": "num_attention_heads", "patch": "patch_size"}
        sizes = {field: config[key] for field, key in keys.items()}
        return parse(EncoderArchitecture, own | sizes | {"epsilon": config.get("layer_norm_eps", 1e-6)})


def open_encoder_weights(source: str) -> TensorFiles:
    """Under the pointmap tower's names."""
    tensors = TensorFiles(_folder(source), prefix=POINTMAP_TOWER)
    for wrapper in ("vision_model.", "model."):
        tensors.mirror(POINTMAP_TOWER + wrapper, POINTMAP_TOWER)
        tensors.forget(POINTMAP_TOWER + wrapper)
    for name in _UNUSED:
        tensors.forget(POINTMAP_TOWER + name)
    return tensors
