"""DreamZero's own classes with a few narrow layers and random weights, and what it takes to run them without CUDA."""

import time
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from unittest import mock

import torch
from safetensors.torch import save_file
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

HEAD = "action_head_cfg.config"
CANVAS = {"5B": {"height": 64, "width": 128}, "14B": {"height": 16, "width": 32}}  # 2 tokens a frame, once 5B halves it
WAN22 = "model/dreamzero/action_head=wan_flow_matching_action_tf_wan22"


def module(name):
    return import_module(f"groot.vla.model.dreamzero.{name}")


class _CudaIsCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        on_cpu = {"device": "cpu"} if str((kwargs or {}).get("device")) == "cuda" else {}
        return function(*args, **(kwargs or {}) | on_cpu)


class _Event:
    def __init__(self, **_):
        self.record()

    def record(self):
        self.time = time.perf_counter()

    def elapsed_time(self, later):
        return 1000 * (later.time - self.time)


def _attention(q, k, v, dtype=torch.bfloat16, **_):
    return scaled_dot_product_attention(*(one.transpose(1, 2).to(dtype) for one in (q, k, v))).transpose(1, 2).to(q)


@contextmanager
def _patched(*patches):
    with ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value, create=name == "_device"))
        yield


@contextmanager
def without_cuda():
    head = module("action_head.wan_flow_matching_action_tf").WANPolicyHead
    noise = head.generate_noise
    patches = [
        (head, "_device", property(lambda self: "cpu", lambda self, value: None)),
        (head, "generate_noise", lambda *args, **kwargs: noise(*args, **kwargs | {"device": "cpu"})),
        (module("modules.wan2_1_attention"), "flash_attention", _attention),
        (module("modules.wan2_1_submodule"), "flash_attention", _attention),
        (torch.cuda, "Event", _Event),
        (torch.cuda, "synchronize", lambda: None),
        (torch._dynamo.config, "disable", True),
    ]
    with _patched(*patches), _CudaIsCpu():
        yield


def narrowed():
    """The widths that no config reaches are made small."""
    clip, vae = module("modules.wan_video_image_encoder"), module("modules.wan_video_vae")
    small_clip = {"image_size": 28, "vision_layers": 2, "vision_mlp_ratio": 1, "vocab_size": 8, "text_layers": 0}
    return _patched(
        (clip, "clip_xlm_roberta_vit_h_14", partial(clip.clip_xlm_roberta_vit_h_14, **small_clip)),
        (vae.VideoVAE_.__init__, "__defaults__", (4, *vae.VideoVAE_.__init__.__defaults__[1:])),
        (vae.VideoVAE38_.__init__, "__defaults__", (4, 48, 4, *vae.VideoVAE38_.__init__.__defaults__[3:])),
    )


def launch_line(size, weights, tokenizer):
    """The settings of DreamZero's shipped scripts, and then the narrow ones."""
    backbone = [WAN22] if size == "5B" else []
    line = f"""
        data=dreamzero/droid_relative report_to=none wandb_project=none num_frames=33 action_horizon=24 num_views=3
        num_frame_per_block=2 num_action_per_block=24 num_state_per_block=1 max_chunk_size=4 bf16=true
        tokenizer_path={tokenizer} dit_version={weights} text_encoder_pretrained_path={weights}/text_encoder.pth
        image_encoder_pretrained_path={weights}/image_encoder.pth vae_pretrained_path={weights}/vae.pth
        +training_args.use_cpu=true +training_args.disable_tqdm=true frame_seqlen=2
    """.split()
    widths = {
        "diffusion_model_cfg": {
            "dim": 48,
            "ffn_dim": 48,
            "num_heads": 2,
            "num_layers": 2,
            "text_dim": 16,
            "hidden_size": 16,
        },
        "text_encoder_cfg": {"vocab": 2048, "dim": 16, "dim_attn": 16, "dim_ffn": 16, "num_heads": 1, "num_layers": 1},
    }
    line += [f"++{HEAD}.{part}.{key}={value}" for part, keys in widths.items() for key, value in keys.items()]
    if size == "5B":
        line += [
            f"{HEAD}.vae_cfg.dim=4",
            *(f"{HEAD}.target_video_{key}={value // 2}" for key, value in CANVAS[size].items()),
        ]
    return [*backbone, *line]


def composed(line):
    from hydra import compose, initialize_config_dir

    with initialize_config_dir(f"{import_module('groot.vla').__path__[0]}/configs", version_base=None):
        return compose("conf", line)


def write_weights(config, folder):
    """In place of Wan's. What starts at zero is made random, or the transformer would predict nothing."""
    from hydra.utils import instantiate

    torch.manual_seed(0)
    head = config.action_head_cfg.config
    torch.save(instantiate(head.text_encoder_cfg).state_dict(), folder / "text_encoder.pth")
    torch.save(instantiate(head.image_encoder_cfg).model.state_dict(), folder / "image_encoder.pth")
    torch.save(instantiate(head.vae_cfg).model.state_dict(), folder / "vae.pth")
    weights = instantiate(head.diffusion_model_cfg).state_dict()
    weights = {name: value + 0.1 * torch.randn_like(value) for name, value in weights.items()}
    for name in weights:  # so that the prompt weighs on the loss as it does in a trained model
        weights[name] *= 4 if name.startswith("text_embedding") else 1
    save_file(weights, folder / "diffusion_pytorch_model.safetensors")
