"""Random matrices in each quantized format. A packer returns a module's tensors and the weights they stand for."""

import json
import struct

import numpy as np

DEVIATION = 0.05
TYPE_NAMES = {"float32": "F32", "float16": "F16", "int32": "I32", "int64": "I64", "int8": "I8", "uint8": "F8_E4M3"}
CODES = np.arange(256)
E4M3 = np.where(CODES & 0x78, (8 + CODES % 8) * 2.0 ** ((CODES >> 3 & 15) - 10), CODES % 8 * 2.0**-9)
E4M3 = np.where(CODES & 0x80, -E4M3, E4M3).astype(np.float32)


def save(folder, tensors, config):
    """Unsigned bytes are saved as E4M3."""
    header, data = {}, b""
    for name, values in tensors.items():
        offsets = [len(data), len(data) + values.nbytes]
        header[name] = {"dtype": TYPE_NAMES[values.dtype.name], "shape": values.shape, "data_offsets": offsets}
        data += values.tobytes()
    text = json.dumps(header).encode()
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def pack(codes, bits):
    """Each row as a little-endian stream of `bits`-bit codes, in 32-bit words."""
    stream = (codes[..., None] >> np.arange(bits) & 1).astype(np.uint8).reshape(len(codes), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view(np.int32)


def fp8(random, rows, cols, tile=(128, 128), name="weight_scale_inv"):
    codes = (random.integers(0x50, 0x78, (rows, cols)) | random.integers(0, 2, (rows, cols)) << 7).astype(np.uint8)
    shape = (-(-rows // tile[0]), -(-cols // tile[1])) if tile else ()
    scales = np.asarray(random.uniform(0.3, 1.7, shape) * DEVIATION / 90, np.float32)
    spread = scales.repeat(tile[0], 0).repeat(tile[1], 1)[:rows, :cols] if tile else scales
    return {"weight": codes, name: scales, "input_scale": np.ones((), np.float32)}, E4M3[codes] * spread


def integers(random, rows, cols, bits, group_size, symmetric, act_order=False):
    """Returns codes, and scales and zero points by group, and each column's group, and the weights."""
    groups = np.arange(cols) // (group_size if group_size > 0 else cols)
    shape = (rows, groups[-1] + 1)
    if act_order:
        groups = random.permutation(groups)
    middle = 1 << (bits - 1)
    codes = random.integers(0, 1 << bits, (rows, cols))
    # Codes have one more step below their middle than above it. Scales of both signs keep the weights' mean at zero.
    scales = (random.uniform(0.5, 1.5, shape) * random.choice([-1, 1], shape) * DEVIATION * 1.7 / middle).astype(
        np.float16
    )
    zeros = np.full(shape, middle) if symmetric else random.integers(middle - 1, middle + 2, shape)
    weights = scales.astype(np.float32)[:, groups] * (codes - zeros[:, groups]).astype(np.float32)
    return codes, scales, zeros, groups.astype(np.int32), weights.astype(np.float16 if act_order else np.float32)


def awq(random, rows, cols, group_size=128):
    codes, scales, zeros, _, weights = integers(random, rows, cols, 4, group_size, False)
    order = np.arange(rows).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    return {"qweight": pack(codes[order].T, 4), "qzeros": pack(zeros[order].T, 4), "scales": scales.T}, weights


def gptq(random, rows, cols, bits=4, group_size=128, symmetric=True, act_order=False, version=1):
    codes, scales, zeros, groups, weights = integers(random, rows, cols, bits, group_size, symmetric, act_order)
    tensors = {"qweight": pack(codes, bits).T, "qzeros": pack(zeros.T - (version == 1), bits), "scales": scales.T}
    return tensors | {"g_idx": groups, "bias": np.zeros(rows, np.float16)}, weights


def compressed(random, rows, cols, bits=4, group_size=128, symmetric=True, act_order=False, packed=True):
    codes, scales, zeros, groups, weights = integers(random, rows, cols, bits, group_size, symmetric, act_order)
    tensors = {"weight_scale": scales} | ({"weight_g_idx": groups} if act_order else {})
    if packed:
        tensors |= {"weight_packed": pack(codes, bits), "weight_shape": np.array([rows, cols])}
    else:
        tensors["weight"] = (codes - 128).astype(np.int8)
    if not symmetric:
        tensors["weight_zero_point"] = pack(zeros.T, bits).T if packed else (zeros - 128).astype(np.int8)
    return tensors, weights


def gptq_config(**keys):
    return {"quant_method": "gptq", "bits": 4, "group_size": 128} | keys


def compressed_config(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"type": "int"} | weights}}}


# By name: the packer, its options, and quantization_config.
FORMATS = {
    "block-fp8": (fp8, {}, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "tensor-fp8": (fp8, {"tile": None}, {"quant_method": "fp8"}),
    "compressed-block-fp8": (
        fp8,
        {"tile": (64, 256), "name": "weight_scale"},
        compressed_config(type="float", strategy="block", block_structure=[64, 256]),
    ),
    "awq": (awq, {}, {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}),
    "awq-32": (awq, {"group_size": 32}, {"quant_method": "awq", "group_size": 32}),
    "gptq": (gptq, {}, gptq_config()),
    "gptq-act-order": (gptq, {"act_order": True, "symmetric": False}, gptq_config(desc_act=True)),
    "gptq-2": (gptq, {"bits": 2, "group_size": 16}, gptq_config(bits=2, group_size=16)),
    "gptq-3": (gptq, {"bits": 3, "symmetric": False}, gptq_config(bits=3)),
    "gptq-8-channel": (gptq, {"bits": 8, "group_size": -1}, gptq_config(bits=8, group_size=-1, desc_act=True)),
    "gptq-v2": (gptq, {"version": 2, "symmetric": False, "group_size": 64}, gptq_config(checkpoint_format="gptq_v2")),
    "w4a16": (compressed, {}, compressed_config(num_bits=4, group_size=128)),
    "w4a16-asymmetric": (compressed, {"symmetric": False}, compressed_config(num_bits=4, group_size=128)),
    "w4a16-act-order": (
        compressed,
        {"act_order": True},
        compressed_config(num_bits=4, group_size=128, actorder="group"),
    ),
    "w8a16": (compressed, {"bits": 8}, compressed_config(num_bits=8, group_size=128)),
    "w8a8": (compressed, {"bits": 8, "group_size": -1, "packed": False}, compressed_config(strategy="channel")),
    "w8a8-asymmetric": (
        compressed,
        {"bits": 8, "packed": False, "symmetric": False},
        compressed_config(group_size=128),
    ),
}
