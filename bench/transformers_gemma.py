"""A peer: transformers' denoising step at DiffusionGemma's published size, on random BF16 weights. Prints JSON."""

import argparse
import json
import statistics
import time

import torch
import transformers

HIDDEN, CONTEXT, CANVAS = 2816, 1024, 256
FEW_STEPS, MANY_STEPS = 4, 14


def published_config() -> transformers.PretrainedConfig:
    text = transformers.DiffusionGemmaTextConfig(
        hidden_size=HIDDEN,
        intermediate_size=2112,
        moe_intermediate_size=704,
        num_attention_heads=16,
        num_key_value_heads=8,
        num_global_key_value_heads=2,
        sliding_window=1024,
        num_experts=128,
        top_k_experts=8,
        use_bidirectional_attention="vision",
    )
    vision = transformers.Gemma4VisionConfig(num_hidden_layers=1)
    return transformers.DiffusionGemmaConfig(text_config=text, vision_config=vision)


def random_model() -> torch.nn.Module:
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("meta"):
        model = transformers.DiffusionGemmaForBlockDiffusion(published_config())
    model.tie_weights()

    # The encoder and the decoder share their parameters, and must still do so on the device.
    real = {}
    for parameter in model.parameters():
        values = torch.empty(parameter.shape, device="cuda")
        real[parameter] = torch.nn.Parameter(values.normal_(0, 0.02) if values.ndim > 1 else values.fill_(1), False)
    for module in model.modules():
        module._parameters.update({name: real[old] for name, old in module._parameters.items() if old is not None})
        for name, buffer in list(module._buffers.items()):
            if buffer is not None:
                module._buffers[name] = torch.ones(buffer.shape, dtype=buffer.dtype, device="cuda")
        if torch.is_tensor(getattr(module, "embed_scale", None)):
            module.embed_scale.fill_(HIDDEN**0.5)
    torch.set_default_dtype(torch.float32)
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="also with a static cache, which is compiled")
    arguments = parser.parse_args()

    model = random_model()
    prompt = torch.randint(10, 200000, (1, CONTEXT), device="cuda")

    def seconds(steps: int, **options: str) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        never_settle = {"confidence_threshold": 1e-30, "stability_threshold": 64}
        model.generate(prompt, max_new_tokens=CANVAS, max_denoising_steps=steps, **never_settle, **options)
        torch.cuda.synchronize()
        return time.perf_counter() - started

    def step_ms(**options: str) -> float:
        """The difference between two replies leaves out the prefill."""
        extra = [seconds(MANY_STEPS, **options) - seconds(FEW_STEPS, **options) for _ in range(4)]
        return statistics.median(extra[1:]) / (MANY_STEPS - FEW_STEPS) * 1e3

    touched: list[int] = []
    hooks = [
        layer.router.register_forward_hook(lambda _router, _input, output: touched.append(output[-1].unique().numel()))
        for layer in model.model.decoder.layers
    ]
    seconds(2)
    for hook in hooks:
        hook.remove()

    times = {"eager": step_ms()} | ({"compiled": step_ms(cache_implementation="static")} if arguments.compile else {})
    print(json.dumps({"version": transformers.__version__, "experts_mean": statistics.mean(touched), "ms": times}))


if __name__ == "__main__":
    main()
