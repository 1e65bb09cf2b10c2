"""A picture's bytes, which a process holds once however many tasks and rollouts show it."""

import base64
import functools
import hashlib
import io
import os
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from ninefold.core.errors import first_line

MAX_BYTES = 20 << 20
MAX_PIXELS = 50_000_000
MAX_FRAMES = 4
DIGEST_LENGTH = 32
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_TOO_LARGE = f"a picture's file may have at most {MAX_BYTES >> 20} MB"
_TOO_MANY_PIXELS = f"a picture may have at most {MAX_PIXELS:,} pixels"
_held: "weakref.WeakValueDictionary[str, Picture]" = weakref.WeakValueDictionary()


@dataclass(frozen=True, repr=False)
class Picture:
    """A still picture or a short clip, as the bytes of its file. The functions below make one."""

    digest: str
    """A hash of its pixels, so that the same picture saved in another way is still the same."""
    width: int
    height: int
    frames: int
    data: bytes = field(compare=False)

    def __repr__(self) -> str:
        return f"<picture:{self.digest}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_picture, (self.digest, self.width, self.height, self.frames, self.data)

    def images(self) -> list[Image.Image]:
        """Decode each frame, upright, in RGB or RGBA."""
        return [frame.copy() for frame in _decoded(self.data)]


def shared_picture(digest: str, width: int, height: int, frames: int, data: bytes) -> Picture:
    """Return this process's one copy of a picture that has been checked before."""
    return _held.setdefault(digest, Picture(digest, width, height, frames, data))


def held_picture(digest: str) -> Picture | None:
    """Return the picture with this digest, if anything in this process still holds it."""
    return _held.get(digest)


def picture_from_bytes(data: bytes) -> Picture:
    """Check a file's bytes, and return its picture. Raises ValueError, and decodes nothing that is past a limit."""
    if len(data) > MAX_BYTES:
        raise ValueError(_TOO_LARGE)
    return _picture_of(_decoded(data), data)


def picture_from_base64(text: str) -> Picture:
    """Read a picture from base64, or from a `data:` URL."""
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise ValueError("a picture is not valid base64") from None
    return picture_from_bytes(data)


def picture_from_file(path: Path) -> Picture:
    """Read a picture's file. A ValueError names it."""
    try:
        if not os.path.isfile(path):
            raise ValueError("there is no such file")
        with path.open("rb") as file:
            return picture_from_bytes(file.read(MAX_BYTES + 1))
    except (OSError, ValueError) as error:
        raise ValueError(f"{first_line(error)} ({path})") from None


def picture_from_image(image: Image.Image) -> Picture:
    """Return the picture of one of Pillow's images."""
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ValueError(f"{_TOO_MANY_PIXELS}, and needs one")
    frame = _upright(image)
    file = io.BytesIO()
    frame.save(file, "PNG", compress_level=1)
    return _picture_of((frame,), file.getvalue())


def _picture_of(frames: tuple[Image.Image, ...], data: bytes) -> Picture:
    width, height = frames[0].size
    digest = hashlib.sha256(f"{width}x{height}".encode())
    for frame in frames:
        digest.update(frame.mode.encode() + frame.tobytes())
    return shared_picture(digest.hexdigest()[:DIGEST_LENGTH], width, height, len(frames), data)


# The episodes of a group ask for the same picture one after another.
@functools.lru_cache(maxsize=2)
def _decoded(data: bytes) -> tuple[Image.Image, ...]:
    try:
        # This reads only the header.
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            # A phone's photo may carry a depth map or a preview as a second frame.
            count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
            if count > 1 and image.format == "TIFF":
                raise ValueError(f"a TIFF file must have one page, and this has {count}")
            if count > MAX_FRAMES:
                raise ValueError(f"a clip may have at most {MAX_FRAMES} frames, and this has {count}")
            if count * image.width * image.height > MAX_PIXELS:
                raise ValueError(_TOO_MANY_PIXELS)
            frames = ImageSequence.Iterator(image)
            return tuple(_upright(next(frames)) for _ in range(count))
    except UnidentifiedImageError:
        raise ValueError("a picture must be PNG, JPEG, WebP, GIF, BMP or TIFF") from None
    except Image.DecompressionBombError:
        raise ValueError(_TOO_MANY_PIXELS) from None
    except ValueError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise ValueError(f"a picture is damaged: {first_line(error)}") from None


def _upright(image: Image.Image) -> Image.Image:
    """Return a copy as a viewer shows it: turned as its EXIF says, in 8 bits, with alpha only where it matters."""
    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise ValueError("a picture must have 8 or 16 bits to a channel, since 32 have no known range")
    if image.mode.startswith("I;16"):
        # `convert` would clip the values, and not scale them.
        image = image.convert("I").point(lambda value: value / 257).convert("L")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getextrema() != (255, 255):
            return image
    return image.convert("RGB")
