"""Our readers and writers against the libraries that define each format."""

import json

import numpy as np
import pytest

pytestmark = pytest.mark.slow

ROWS, COLS = 24, 256


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture
def weight(torch):
    torch.manual_seed(0)
    return torch.randn(ROWS, COLS) * torch.logspace(-3, -1, ROWS)[:, None]


@pytest.fixture
def read(read_matrix):
    return lambda folder, module, shape=(ROWS, COLS): read_matrix(folder, module, shape)


def save(folder, tensors, config):
    from safetensors.torch import save_file

    save_file({f"m.{name}": tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("group_size", [32, 128])
def test_reads_mlx(tmp_path, weight, read, bits, group_size):
    import mlx.core as mx

    layout = {"group_size": group_size, "bits": bits}
    planes = mx.quantize(mx.array(weight.numpy()), **layout)
    mx.save_safetensors(tmp_path / "model", dict(zip(["m.weight", "m.scales", "m.biases"], planes, strict=True)))
    (tmp_path / "config.json").write_text(json.dumps({"quantization": layout}))
    # One rounding apart at most, where MLX fuses the multiply and the add; the values are below 0.5.
    np.testing.assert_allclose(read(tmp_path, "m"), np.array(mx.dequantize(*planes, **layout)), rtol=0, atol=2**-24)


@pytest.mark.parametrize("name", ["int4", "int8"])
def test_mlx_reads_what_we_write(tmp_path, models, driver, read, name):
    import mlx.core as mx

    folder, module = tmp_path / name, "model.layers.0.mlp.down_proj"
    driver("quantize", models / "qwen3", folder, name)
    tensors = mx.load(str(folder / "model.safetensors"))
    scales, biases = (tensors[f"{module}.{plane}"].astype(mx.float32) for plane in ["scales", "biases"])
    layout = json.loads((folder / "config.json").read_text())["quantization"]
    theirs = np.array(mx.dequantize(tensors[f"{module}.weight"], scales, biases, **layout))
    np.testing.assert_array_equal(read(folder, module, theirs.shape), theirs)


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "NVFP4"])
def test_reads_compressed_tensors(tmp_path, torch, weight, read, preset):
    from compressed_tensors.compressors import FloatQuantizationCompressor, NVFP4PackedCompressor
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    if preset == "NVFP4":
        overall = 448 * 6 / weight.abs().max().reshape(1)
        scale = (weight.view(ROWS, -1, 16).abs().amax(-1) / 6 * overall).to(torch.float8_e4m3fn).float()
        compressor, scales = NVFP4PackedCompressor, {"weight_scale": scale, "weight_global_scale": overall}
    else:
        peak = weight.abs().max().reshape(1) if preset == "FP8" else weight.abs().amax(1, keepdim=True)
        compressor, scales = FloatQuantizationCompressor, {"weight_scale": peak / 448}
    tensors = compressor.compress({"weight": weight, **scales}, scheme)
    save(
        tmp_path,
        tensors,
        {"quant_method": "compressed-tensors", "config_groups": {"g": scheme.model_dump(mode="json")}},
    )
    theirs = compressor.decompress(tensors, scheme)["weight"]
    # It dequantizes NVFP4 to BF16 and FP8 to F32.
    np.testing.assert_allclose(read(tmp_path, "m"), theirs.float(), rtol=torch.finfo(theirs.dtype).eps / 2)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("FP8_BLOCK", {}),
        ("W8A8", {}),
        ("W8A8", {"symmetric": False}),
        ("W8A16", {}),
        ("W4A16", {}),
        ("W4A16", {"num_bits": 3}),
        ("W4A16_ASYM", {}),
        ("W4A16_ASYM", {"group_size": 32, "num_bits": 5}),
    ],
)
def test_reads_compressed_tensors_in_tiles_and_integers(tmp_path, torch, weight, read, preset, changes):
    from compressed_tensors import compressors
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = layout = scheme.weights.model_copy(update=changes)
    if preset == "FP8_BLOCK":
        weight = torch.cat([weight * 2**i for i in range(8)])
        tiles = [[tile.abs().max() for tile in band.split(128, 1)] for band in weight.split(128)]
        compressor, scales = compressors.FloatQuantizationCompressor, {"weight_scale": torch.tensor(tiles) / 448}
    else:
        groups = weight.view(ROWS, -1, layout.group_size or COLS)
        scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), layout)
        # As checkpoints have them, with few enough bits that every product is exact.
        scales = {"weight_scale": scale.bfloat16().float(), "weight_zero_point": zero}
        packed = preset != "W8A8"
        compressor = compressors.PackedQuantizationCompressor if packed else compressors.IntQuantizationCompressor
    tensors = compressor.compress({"weight": weight, **scales}, scheme)
    save(
        tmp_path,
        tensors,
        {"quant_method": "compressed-tensors", "config_groups": {"g": scheme.model_dump(mode="json")}},
    )
    np.testing.assert_array_equal(read(tmp_path, "m", weight.shape), compressor.decompress(tensors, scheme)["weight"])


@pytest.mark.parametrize("name", ["awq", "awq-32", "gptq"])
def test_reads_awq_and_gptq_as_compressed_tensors_unpacks_them(tmp_path, torch, read, name):
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
    from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
    from packed_weights import FORMATS

    packer, options, scheme = FORMATS[name]
    planes = {
        key: torch.tensor(value) for key, value in packer(np.random.default_rng(0), ROWS, COLS, **options)[0].items()
    }
    save(tmp_path, planes, scheme)
    if name == "gptq":
        codes = unpack_from_int32(planes["qweight"], 4, (COLS, ROWS), packed_dim=0)
        zeros = unpack_from_int32(planes["qzeros"], 4, (COLS // 128, ROWS)) + 1
    else:
        unpacked = AutoAWQConverter.unpack_awq(planes["qweight"], planes["qzeros"], 4)
        codes, zeros = (plane & 15 for plane in AutoAWQConverter.reverse_awq_order(*unpacked, 4))
    groups = torch.arange(COLS) // scheme["group_size"]
    np.testing.assert_array_equal(read(tmp_path, "m"), ((codes - zeros[groups]) * planes["scales"].float()[groups]).T)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
def test_reads_modelopt(tmp_path, torch, weight, read, algorithm):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    if algorithm == "FP8":
        codes, scale = FP8QTensor.quantize(weight)
        scales, theirs = {"weight_scale": scale}, codes.dequantize(torch.float32, scale=scale)
    else:
        codes, scale, overall = NVFP4QTensor.quantize(weight, 16)
        scales = {"weight_scale": scale, "weight_scale_2": overall}
        theirs = codes.dequantize(torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16})
    save(tmp_path, {"weight": codes._quantized_data, **scales}, {"quant_method": "modelopt", "quant_algo": algorithm})
    np.testing.assert_array_equal(read(tmp_path, "m"), theirs)


def test_transformers_runs_the_fp8_that_we_write(tmp_path, torch, models, driver, read):
    from transformers import AutoModelForCausalLM

    folder = tmp_path / "fp8"
    driver("quantize", models / "qwen3", folder, "fp8")
    theirs, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    ours = AutoModelForCausalLM.from_pretrained(models / "qwen3", dtype=torch.float32)
    for name, parameter in ours.named_parameters():
        if parameter.ndim == 2:
            parameter.data = torch.tensor(read(folder, name.removesuffix(".weight"), tuple(parameter.shape)))
    tokens = torch.arange(20)[None]
    torch.testing.assert_close(theirs(tokens).logits, ours(tokens).logits)


@pytest.mark.parametrize("protocol", [2, 4])
def test_reads_torch_views(tmp_path, torch, weight, read, protocol):
    state = torch.nn.Linear(3, 2).state_dict()
    state |= {
        "whole": weight,
        "rows": weight[5:9],
        "strided": weight.T[3::2, 1:],
        "parameter": torch.nn.Parameter(weight.bfloat16()),
        "fp8": weight.to(torch.float8_e4m3fn),
        "fp8_scale": torch.tensor(1.0),
        "empty": torch.zeros(0, 3),
    }
    torch.save(state, tmp_path / "pytorch_model.bin", pickle_protocol=protocol)
    (tmp_path / "config.json").write_text("{}")
    for name in ["weight", "whole", "rows", "strided", "parameter", "fp8"]:
        np.testing.assert_array_equal(read(tmp_path, name, tuple(state[name].shape)), state[name].detach().float())


def test_reads_zip64(tmp_path, models, read, monkeypatch):
    import zipfile

    source = models / "qwen3-eagle3-bin"
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    with (
        zipfile.ZipFile(source / "pytorch_model.bin") as old,
        zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    (tmp_path / "config.json").write_text("{}")
    np.testing.assert_array_equal(read(tmp_path, "fc", (128, 384)), read(source, "fc", (128, 384)))
