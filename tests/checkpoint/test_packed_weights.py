"""Block FP8, AWQ, GPTQ and integer compressed-tensors, against the weights that were packed."""

import subprocess

import numpy as np
import pytest
from packed_weights import FORMATS, fp8, gptq, gptq_config, save


def save_module(folder, tensors, scheme):
    return save(folder, {f"m.{name}": values for name, values in tensors.items()}, {"quantization_config": scheme})


# The second shape ends in part of a tile, and of a group of 128. The last is unpacked by several threads.
@pytest.mark.parametrize(
    ("name", "shape"),
    [(name, shape) for name in FORMATS for shape in [(32, 256), (160, 704)]] + [("awq", (2336, 1024))],
    ids=str,
)
def test_every_weight_is_exact(tmp_path, read_matrix, name, shape):
    packer, options, scheme = FORMATS[name]
    tensors, weights = packer(np.random.default_rng(0), *shape, **options)
    np.testing.assert_array_equal(read_matrix(save_module(tmp_path, tensors, scheme), "m", shape), weights)


def test_fp8_tiles_that_the_kernels_lack_become_bf16(tmp_path, read_matrix):
    tensors, weights = fp8(np.random.default_rng(0), 96, 192, tile=(64, 64))
    folder = save_module(tmp_path, tensors, {"quant_method": "fp8", "weight_block_size": [64, 64]})
    np.testing.assert_allclose(read_matrix(folder, "m", weights.shape), weights, rtol=2**-8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"g_idx": np.full(256, 2, np.int32)}, "names group 2, but there are 2"),
        ({"scales": np.zeros((3, 32), np.float16)}, "do not divide into 3 groups"),
        ({"scales": np.zeros((0, 32), np.float16)}, "do not divide into 0 groups"),
        ({"qzeros": np.zeros((2, 3), np.int32)}, "m.qzeros has the shape [2, 3]"),
        ({"qweight": np.zeros((33, 32), np.int32)}, "m.qweight has the shape [33, 32]"),
        ({"qweight": np.zeros((1, 32), np.int32)}, "packs 256 codes into 1 words"),
        ({"qweight": np.zeros(1, np.int32)}, "must be a single matrix"),
    ],
)
def test_names_what_is_wrong(tmp_path, build_dir, change, message):
    folder = save_module(tmp_path, gptq(np.random.default_rng(0), 32, 256)[0] | change, gptq_config())
    line = [build_dir / "tests/checkpoint_driver", "matrix", folder, "m", "32", "256"]
    assert message in subprocess.run(line, capture_output=True, text=True).stderr
