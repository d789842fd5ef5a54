"""Files as users have them give the clean file's result."""

import functools
import http.server
import io
import threading
import time

import numpy as np
import pytest
from PIL import Image

from seqpar.generate import inputs

CLEAN = Image.fromarray((np.random.default_rng(0).integers(0, 6, (12, 20, 3)) * 51).astype(np.uint8))
GREY = CLEAN.convert("L")


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(CLEAN.rotate(90, expand=True), exif=exif)


def transparent():
    pixels = np.array(CLEAN.convert("RGBA"))
    pixels[(pixels == 255).all(2)] = (9, 9, 9, 0)
    return encoded(Image.fromarray(pixels))


load_image = functools.partial(inputs.load_input, kind="image_path")

FORMS = {
    "EXIF rotation": (rotated, CLEAN),
    "alpha": (transparent, CLEAN),
    "palette": (lambda: encoded(CLEAN.convert("P", dither=Image.Dither.NONE)), CLEAN),
    "CMYK": (lambda: encoded(CLEAN.convert("CMYK"), "TIFF"), CLEAN),
    "16 bits": (lambda: encoded(Image.fromarray(np.array(GREY).astype(np.uint16) * 257)), GREY),
    "float": (lambda: encoded(Image.fromarray(np.array(GREY).astype(np.float32) / 255), "TIFF"), GREY),
    "grey with alpha": (lambda: encoded(GREY.convert("LA")), GREY),
    "broken profile": (lambda: encoded(CLEAN, icc_profile=b"nonsense"), CLEAN),
}


@pytest.mark.parametrize("form", FORMS)
def test_images(form, tmp_path):
    (tmp_path / "my photo.jpg").write_bytes(FORMS[form][0]())
    assert np.array_equal(load_image(str(tmp_path / "my photo.jpg")), FORMS[form][1].convert("RGB"))


def test_damaged_and_oversized_images(tmp_path):
    for data, message in ((encoded(CLEAN)[:90], "damaged"), (encoded(Image.new("1", (9000, 9000))), "limit")):
        (tmp_path / "image").write_bytes(data)
        with pytest.raises(ValueError, match=message):
            load_image(str(tmp_path / "image"))


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(404 if self.path == "/missing" else 200)
        if self.path == "/huge":
            self.send_header("Content-Length", str(2**40))
        self.end_headers()
        for _ in range(20 if self.path == "/drip" else 0):
            self.wfile.write(b".")
            time.sleep(0.1)
        self.wfile.write(encoded(CLEAN) if self.path == "/my%20cat.png" else b"." * 20000)

    def log_message(self, *_):
        pass


def test_downloads(monkeypatch):
    monkeypatch.setattr(inputs, "DOWNLOAD_SECONDS", 1)
    monkeypatch.setattr(inputs, "MAX_FILE_BYTES", 10000)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        assert np.array_equal(load_image(f"{url}/my cat.png"), CLEAN)
        for path, message in {"missing": "404", "huge": "limit", "unannounced": "limit", "drip": "timed out"}.items():
            with pytest.raises(ValueError, match=message):
                load_image(f"{url}/{path}")
        server.shutdown()
