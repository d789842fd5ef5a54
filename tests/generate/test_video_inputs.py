"""Videos and sounds as phones and editors save them."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest

from seqpar.generate import inputs
from seqpar.media import decoding, encoding
from seqpar.media.values import Sound


def moving_corner(height, width, count=6):
    """Grey frames, each brighter than the last, with a red top left corner."""
    frames = np.stack([np.full((height, width, 3), 40 + 30 * index, np.uint8) for index in range(count)])
    frames[:, : height // 2, : width // 2] = 200, 30, 30
    return frames


def encoded(
    frames,
    container="mp4",
    codec="libx264",
    pixels="yuv420p",
    times=None,
    rotation=0,
    transfer=None,
    mirrored=False,
    pixel_shape=None,
):
    with av.open(data := io.BytesIO(), "w", format=container) as file:
        stream = file.add_stream(codec, rate=30)
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], pixels
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        if pixel_shape:
            stream.codec_context.sample_aspect_ratio = pixel_shape
        if transfer:
            stream.codec_context.color_trc = transfer
        for time, pixels in zip(times or range(len(frames)), frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 30)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return data.getvalue()


def load(data, tmp_path, option="video_path"):
    (tmp_path / "my file").write_bytes(data)
    return inputs.load_input(str(tmp_path / "my file"), option)


UPRIGHT, ODD = moving_corner(48, 32), moving_corner(33, 47)
SAVED = {
    "plain": (UPRIGHT, lambda: encoded(UPRIGHT)),
    "rotated": (UPRIGHT, lambda: encoded(np.rot90(UPRIGHT, 1, (1, 2)), "mov", rotation=-90)),
    "upside down": (UPRIGHT, lambda: encoded(np.rot90(UPRIGHT, 2, (1, 2)), "mov", rotation=180)),
    "mirrored": (UPRIGHT, lambda: encoded(UPRIGHT[:, :, ::-1], "mov", mirrored=True)),
    "turned and mirrored": (
        UPRIGHT,
        lambda: encoded(np.rot90(UPRIGHT[:, :, ::-1], 1, (1, 2)), "mov", rotation=-90, mirrored=True),
    ),
    "wide pixels": (UPRIGHT, lambda: encoded(UPRIGHT[:, :, ::2], "mov", pixel_shape=Fraction(2))),
    "10-bit": (UPRIGHT, lambda: encoded(UPRIGHT, "mov", "prores_ks", "yuv422p10le")),
    "a variable rate": (UPRIGHT, lambda: encoded(UPRIGHT, times=[0, 1, 2, 9, 10, 30])),
    "an odd size": (ODD, lambda: encoded(ODD, "webm", "libvpx-vp9")),
}


@pytest.mark.parametrize("form", SAVED)
def test_each_frame_is_read_once_and_upright(form, tmp_path):
    expected, save = SAVED[form]
    video = load(save(), tmp_path)
    assert (video.length, video.height, video.width) == expected.shape[:3]
    assert np.abs(np.stack(video.frames()).astype(int) - expected).mean((1, 2, 3)).max() < 6


def test_what_cannot_be_read_is_refused_with_its_cause(tmp_path, monkeypatch):
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n#EXT-X-ENDLIST\n"
    for data, cause in {
        encoded(UPRIGHT, pixels="yuv420p10le", transfer=18): r"HDR \(HLG\)",
        encoded(UPRIGHT)[:-600]: "damaged|cut short|holds no video",
        playlist: "not video in a known format",
        b"": "not video in a known format",
    }.items():
        with pytest.raises(ValueError, match=f"video.path.*my file.*({cause})"):
            load(data, tmp_path)
    with pytest.raises(ValueError, match="holds no audio"):
        load(encoded(UPRIGHT), tmp_path, "audio_path")
    monkeypatch.setattr(decoding, "MAX_VIDEO_PIXELS", 5 * 48 * 32)
    with pytest.raises(ValueError, match="trim it"):
        load(encoded(UPRIGHT), tmp_path)


def test_a_sound_is_resampled_and_mixed_as_a_pipeline_needs(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 200 * np.arange(rate) / rate, dtype=np.float32) / 2

    encoding.write_sound(tmp_path / "a.wav", Sound(np.stack([tone(44100)] * 2), 44100))
    file = inputs.load_input(str(tmp_path / "a.wav"), "audio_path")
    assert np.array_equal(file.sound().samples[1], tone(44100))
    (mono,), rate = file.sound(16000, mono=True)
    assert rate == len(mono) == 16000 and np.corrcoef(mono, tone(16000))[0, 1] > 0.999


@pytest.mark.parametrize("layout", ["stereo", "5.1"])
@pytest.mark.parametrize("mono", [False, True])
def test_channels_are_mixed_down_without_clipping(layout, mono):
    with av.open(data := io.BytesIO(), "w", format="wav") as file:
        stream = file.add_stream("pcm_f32le", rate=8000, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.full((stream.channels, 800), 0.8, np.float32), "fltp", layout)
        frame.sample_rate = 8000
        file.mux(stream.encode(frame))
    samples = decoding.SoundFile.read(data.getvalue(), "audio_path").sound(mono=mono).samples
    assert samples.shape == (2 - mono, 800) and np.allclose(samples, 0.8, atol=1e-3)


@pytest.mark.parametrize(("width", "red", "blue"), [(1280, 0.2126, 0.0722), (640, 0.299, 0.114)])
def test_an_untagged_video_has_the_colours_that_a_player_shows(width, red, blue):
    y, u, v = 100, 110, 170
    light, r, b = (y - 16) * 255 / 219, 2 * (1 - red) * (v - 128) * 255 / 224, 2 * (1 - blue) * (u - 128) * 255 / 224
    expected = light + r, light - (red * r + blue * b) / (1 - red - blue), light + b
    with av.open(data := io.BytesIO(), "w", format="mp4") as file:
        stream = file.add_stream("libx264", rate=16, options={"qp": "0"})
        stream.height, stream.width = 16, width
        planes = np.repeat([y, u, v], (16 * width, 4 * width, 4 * width)).astype(np.uint8).reshape(24, width)
        file.mux(stream.encode(av.VideoFrame.from_ndarray(planes, format="yuv420p")))
        file.mux(stream.encode())
    (frame,) = decoding.VideoFile.read(data.getvalue(), "video_path").frames()
    assert np.abs(np.asarray(frame) - expected).max() <= 0.6


def test_a_video_keeps_its_speed_at_another_rate(tmp_path):
    steady = load(encoded(UPRIGHT), tmp_path)
    assert [steady.at_rate(fps).picks for fps in (30, 15, 10)] == [(0, 1, 2, 3, 4, 5), (0, 2, 4), (0, 3)]
    assert steady.at_rate(60).picks == tuple(n // 2 for n in range(12))
    uneven = load(encoded(UPRIGHT, times=[0, 1, 2, 9, 10, 11]), tmp_path)
    assert uneven.at_rate(30).picks[:10] == (0, 1, 2, 2, 2, 2, 2, 2, 2, 3)


@pytest.mark.parametrize(
    ("container", "codec", "pixels"),
    [("mov", "qtrle", "argb"), ("mov", "prores_ks", "yuva444p10le"), ("webm", "libvpx-vp9", "yuva420p")],
)
@pytest.mark.parametrize("is_opaque", [False, True])
def test_a_mask_video_with_transparency_is_a_paint_layer(container, codec, pixels, is_opaque, tmp_path):
    """The strokes are black, on the left. Without transparency it is a plain mask, which is white on the right."""
    frame = np.zeros((32, 32, 4), np.uint8)
    frame[:, :16, 3] = 255
    frame[:, 16:] = 255, 255, 255, 255 * is_opaque
    with av.open(data := io.BytesIO(), "w", format=container) as file:
        stream = file.add_stream(codec, rate=30)
        stream.height, stream.width, stream.pix_fmt = 32, 32, pixels
        for each in (*(av.VideoFrame.from_ndarray(frame, format="rgba") for _ in range(3)), None):
            file.mux(stream.encode(each))
    frames = np.stack(load(data.getvalue(), tmp_path, "mask_path").frames())
    left, right = frames[:, :, :12] > 127, frames[:, :, 20:] > 127
    assert len(frames) == 3 and (left != is_opaque).all() and (right == is_opaque).all()
