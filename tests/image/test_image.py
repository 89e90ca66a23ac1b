"""The image layer against Pillow, on images made here. Every comparison is exact."""

import base64
import io
import struct
import subprocess
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from safetensors.numpy import load_file

ORIENTATION = 0x0112


class Driver:
    def __init__(self, program):
        self.program = program

    def run(self, data, *arguments, status=0):
        result = subprocess.run([self.program, *map(str, arguments)], input=data, capture_output=True, check=False)
        assert result.returncode == status, result.stderr
        assert len(result.stderr.splitlines()) == (status != 0)
        return result

    def pixels(self, data, *arguments):
        return np.asarray(Image.open(io.BytesIO(self.run(data, *arguments).stdout)))

    def refusal(self, data, command="decode"):
        return self.run(data, command, status=2).stderr.decode()

    def fit(self, cases):
        lines = "".join(f"{width} {height} {cells}\n" for width, height, cells in cases)
        return [tuple(map(int, line.split())) for line in self.run(lines.encode(), "fit").stdout.splitlines()]


@pytest.fixture(scope="module")
def driver(build_dir):
    return Driver(build_dir / "tests" / "image_driver")


def noise(mode="RGB", size=(37, 23)):
    data = np.random.default_rng(0).bytes(size[0] * size[1] * Image.getmodebands(mode))
    return Image.frombytes(mode, size, data)


def encode(image, file_format, **options):
    file = io.BytesIO()
    image.save(file, file_format, **options)
    return file.getvalue()


def assert_decodes_like_pillow(driver, data):
    """Upright and over white, as transformers' load_image and convert_to_rgb make it."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    np.testing.assert_array_equal(driver.pixels(data, "decode"), expected)


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def write_png(size, rows, depth=8, colour_type=2, interlaced=False, after_pixels=b""):
    """For the kinds of PNG that Pillow reads but does not write."""
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, interlaced))
    pixels = png_chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + after_pixels + png_chunk(b"IEND", b"")


def exif_block(orientation, endian=">"):
    exif = Image.Exif()
    exif.endian = endian
    exif[0x010F] = "a camera"
    exif[ORIENTATION] = orientation
    return exif.tobytes()


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {}) for mode in ("1", "L", "LA", "RGB", "RGBA", "P")),
        ("P", {"bits": 4}),
        ("P", {"transparency": bytes(range(256))}),
        ("L", {"transparency": noise("L").getpixel((0, 0))}),
        ("RGB", {"transparency": noise().getpixel((0, 0))}),
    ],
)
def test_png(driver, mode, options):
    image = noise().quantize(2 ** options.get("bits", 8)) if mode == "P" else noise(mode)
    assert_decodes_like_pillow(driver, encode(image, "PNG", **options))


def test_every_level_at_every_alpha(driver):
    levels = np.stack(np.meshgrid(np.arange(256), np.arange(256)), axis=-1).astype(np.uint8)
    assert_decodes_like_pillow(driver, encode(Image.fromarray(levels), "PNG"))


@pytest.mark.parametrize(("colour_type", "channels"), [(2, 3), (4, 2), (6, 4)])
def test_16_bit_png(driver, colour_type, channels):
    rows = np.random.default_rng(0).integers(65536, size=(5, 7, channels)).astype(">u2")
    assert_decodes_like_pillow(driver, write_png((7, 5), rows, 16, colour_type))


def test_16_bit_grey_keeps_its_range(driver):
    # Pillow clips this one kind at 255, which turns nearly all of a picture white.
    rows = np.random.default_rng(0).integers(65536, size=(5, 7, 1)).astype(">u2")
    np.testing.assert_array_equal(driver.pixels(write_png((7, 5), rows, 16, 0), "decode"), (rows >> 8).repeat(3, 2))


def test_interlaced_png(driver):
    image = noise("RGBA")
    passes = [(0, 0, 8, 8), (4, 0, 8, 8), (0, 4, 4, 8), (2, 0, 4, 4), (0, 2, 2, 4), (1, 0, 2, 2), (0, 1, 1, 2)]
    rows = [row for x, y, dx, dy in passes for row in np.asarray(image)[y::dy, x::dx]]
    assert_decodes_like_pillow(driver, write_png(image.size, rows, colour_type=6, interlaced=True))


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}, {"restart_marker_rows": 1}])
def test_jpeg(driver, mode, options):
    assert_decodes_like_pillow(driver, encode(noise(mode), "JPEG", **options))


def test_ycck_jpeg(driver):
    data = bytearray(encode(noise("CMYK"), "JPEG"))
    data[data.index(b"Adobe") + 11] = 2  # the colour transform
    assert_decodes_like_pillow(driver, bytes(data))


def test_jpeg_with_stray_bytes(driver):
    data = encode(noise(), "JPEG")
    assert_decodes_like_pillow(driver, data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1) + b"a trailer")


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize(("file_format", "endian"), [("JPEG", "<"), ("JPEG", ">"), ("PNG", ">")])
def test_orientation(driver, orientation, file_format, endian):
    assert_decodes_like_pillow(driver, encode(noise(), file_format, exif=exif_block(orientation, endian)))


def test_orientation_after_the_pixels(driver):
    image = noise()
    data = write_png(image.size, np.asarray(image), after_pixels=png_chunk(b"eXIf", exif_block(6)[6:]))
    np.testing.assert_array_equal(driver.pixels(data, "decode"), np.rot90(image, -1))


@pytest.mark.parametrize("exif", [exif_block(6)[:30], b"Exif\0\0", b"Exif\0\0MM\0*\xff\xff\xff\xff"])
def test_damaged_exif_is_ignored(driver, exif):
    assert driver.pixels(encode(noise(), "JPEG", exif=exif), "decode").shape == (23, 37, 3)


@pytest.mark.parametrize(("file_format", "options"), [("PNG", {}), ("JPEG", {}), ("JPEG", {"progressive": True})])
def test_truncated_files_are_refused(driver, file_format, options):
    data = encode(noise(), file_format, **options)
    for size in range(8, len(data) - 4, len(data) // 20):
        assert f"{file_format} image: the file is truncated" in driver.refusal(data[:size])


@pytest.mark.parametrize("file_format", ["PNG", "JPEG"])
def test_files_with_a_gap_are_refused(driver, file_format):
    data = encode(noise(), file_format)
    assert f"cannot read the {file_format} image" in driver.refusal(data[:-300] + data[-20:])


def test_endless_scans_are_refused(driver):
    data = encode(noise(), "JPEG", progressive=True)
    first_scan = data.index(b"\xff\xda")
    scan = data[first_scan : data.index(b"\xff\xc4", first_scan)]
    assert "too many progressive scans" in driver.refusal(data[:first_scan] + scan * 1000 + data[first_scan:])


def test_too_many_pixels_are_refused(driver):
    jpeg = bytearray(encode(noise(), "JPEG"))
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, 60000, 50000)
    for data in (bytes(jpeg), write_png((50000, 60000), [])):
        assert "50000 x 60000 pixels, over the limit" in driver.refusal(data)


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("WebP", "RGB", {"quality": 70}),
        ("WebP", "RGBA", {"lossless": True}),
        ("WebP", "RGB", {"save_all": True, "append_images": [noise().rotate(180)]}),
        ("GIF", "RGB", {"interlace": True}),
        ("GIF", "L", {"interlace": False, "transparency": 7}),
        ("GIF", "RGB", {"save_all": True, "append_images": [noise().rotate(180)]}),
    ],
)
def test_webp_and_gif(driver, name, mode, options):
    data = encode(noise(mode), name, **options)
    first = Image.open(io.BytesIO(data)).convert("RGBA")
    expected = Image.alpha_composite(Image.new("RGBA", first.size, "white"), first).convert("RGB")
    np.testing.assert_array_equal(driver.pixels(data, "decode"), expected)
    assert f"cannot read the {name} image" in driver.refusal(data[: len(data) // 4])


def test_a_webp_is_turned_upright(driver):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    data = encode(noise(), "WebP", lossless=True, exif=exif)
    np.testing.assert_array_equal(driver.pixels(data, "decode"), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("name", ["BMP", "TIFF"])
def test_other_formats_are_named(driver, name):
    assert f"{name} images are not supported" in driver.refusal(encode(noise(), name))


@pytest.mark.parametrize(
    ("data", "reason"), [(b"\0\0\0\x18ftypheic\0\0\0\0", "HEIC"), (b"", "empty"), (b"text", "neither a PNG nor a JPEG")]
)
def test_other_files_are_refused(driver, data, reason):
    assert reason in driver.refusal(data)


def test_resize(driver):
    extremes = [(1, 1, 48, 48), (640, 480, 912, 672), (3, 2000, 48, 960), (2000, 3, 960, 48), (500, 400, 1, 1)]
    one_side = [(40, 30, 40, 30), (40, 30, 40, 77), (40, 30, 13, 30)]
    boundary = [(50, 60, 40, height) for height in (39, 40, 41)] + [(20, 60, 40, height) for height in (59, 61)]
    for case in extremes + one_side + boundary + np.random.default_rng(0).integers(1, 200, (60, 4)).tolist():
        image = noise(size=tuple(case[:2]))
        resized = driver.pixels(encode(image, "PNG", compress_level=0), "resize", *case[2:])
        np.testing.assert_array_equal(resized, image.resize(tuple(case[2:]), Image.Resampling.BICUBIC), str(case))


def test_resize_matches_the_stored_activations(driver, models):
    stem = models.parent / "activations" / "diffusion-gemma-vision"
    expected = load_file(stem.with_suffix(".safetensors"))
    data = stem.with_suffix(".png").read_bytes()
    [(width, height)] = driver.fit([(*Image.open(io.BytesIO(data)).size, 70)])
    assert [height, width] == expected["resized.size"].tolist()
    np.testing.assert_array_equal(driver.pixels(data, "resize", width, height)[::8], expected["resized.every_8th_row"])


def test_fit_to_budget(driver):
    sizes = {(640, 480, 280): (912, 672), (1, 1, 70): (384, 384), (9000, 2, 70): (3360, 48), (2, 9000, 70): (48, 3360)}
    assert driver.fit(sizes) == list(sizes.values())


@pytest.mark.slow
def test_fit_to_budget_equals_transformers(driver):
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    sides = [*range(1, 72), 280, 480, 640, 700, 1080, 1120, 1920, 3024, 4032, 65500]
    cases = [(width, height, cells) for width in sides for height in sides for cells in (70, 140, 280, 560, 1120)]
    expected = [get_aspect_ratio_preserving_size(height, width, 16, 9 * cells, 3) for width, height, cells in cases]
    assert driver.fit(cases) == [size[::-1] for size in expected]


@pytest.mark.parametrize("size", [0, 1, 2, 3, 1000])
def test_data_urls(driver, size):
    data = np.random.default_rng(0).bytes(size)
    text = base64.b64encode(data)
    assert driver.run(data, "to-url").stdout == b"data:application/octet-stream;base64," + text
    for form in (text, text.rstrip(b"="), base64.encodebytes(data), base64.urlsafe_b64encode(data)):
        assert driver.run(b"Data:image/png;name=a;BASE64," + form, "from-url").stdout == data


@pytest.mark.parametrize("name", ["png", "jpeg"])
def test_data_url_names_the_format(driver, name):
    assert driver.run(encode(noise(), name), "to-url").stdout.startswith(f"data:image/{name};base64,".encode())


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("", "must be a data URL"),
        ("https://example.invalid/a.png", "must be a data URL"),
        ("photo.png", "must be a data URL"),
        ("data:image/png;base64", "no comma"),
        ("data:,abcd", "must be base64"),
        ("data:image/png,abcd", "must be base64"),
        ("data:;base64,ab=cd", "character 3"),
        ("data:;base64,abé", "character 3"),
        ("data:;base64,abcde", "truncated"),
    ],
)
def test_other_urls_are_refused(driver, url, reason):
    assert reason in driver.refusal(url.encode(), "from-url")
