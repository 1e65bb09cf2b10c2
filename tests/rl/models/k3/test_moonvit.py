import math

import numpy as np
import pytest
import torch
from PIL import Image

from ninefold.rl.models.k3.moonvit import Block, MoonViTSizes, VisionTower, rope_angles, shuffle, time_embedding
from ninefold.rl.models.k3.processing import cut_into_patches, fitted_size, framed_placeholders, patch_grid, token_count
from support.pictures import noise

SMALL = MoonViTSizes(16, 2, 3, 8, 24, patch_size=2, position_table_size=3)


def count(module):
    return sum(weight.numel() for weight in module.parameters())


def small_tower():
    torch.manual_seed(0)
    tower = VisionTower(SMALL, 10).double()
    for weight in tower.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return tower


def test_the_published_sizes_have_the_published_counts():
    with torch.device("meta"):
        tower = VisionTower(MoonViTSizes(), 7168)
    assert count(tower.encoder.blocks[0]) == 14_682_112
    assert count(tower.encoder) == 401_214_464
    assert count(tower.projector) == 46_144_512


@pytest.mark.parametrize(
    ("width", "height", "tokens"),
    [(1, 1, 1), (448, 448, 256), (640, 480, 414), (1920, 1080, 2691), (3584, 3584, 16_384), (8000, 6000, 16_428)],
)
def test_a_picture_has_a_token_for_each_28_pixels_square(width, height, tokens):
    assert token_count(patch_grid(width, height, 14)) == tokens


def test_a_large_picture_shrinks_and_its_prompt_gives_the_size_that_it_had():
    assert fitted_size(8000, 6000, 14) == (4142, 3107)
    assert fitted_size(14_336, 10, 14) == (7168, 5)
    assert framed_placeholders(8000, 6000, (1, 2, 4)) == (
        "<|media_begin|>image 8000x6000<|media_content|><|media_pad|><|media_pad|><|media_end|>"
    )


def test_even_pairs_turn_with_the_column_and_odd_ones_with_the_row():
    angles = rope_angles(3, 5, 128)[2 * 5 + 3]
    assert angles[:3].tolist() == pytest.approx([3, 2, 2.2497], abs=1e-4)


def test_patches_go_row_by_row_and_are_padded_with_black():
    image = noise(size=(30, 15))
    patches = cut_into_patches([image], 14).reshape(2, 4, 3, 14, 14)
    pixels = np.asarray(image).transpose(2, 0, 1) / 127.5 - 1
    assert patches[0, 1] == pytest.approx(pixels[:, :14, 14:28], abs=1e-6)
    assert patches[1, 2, :, :1, :2] == pytest.approx(pixels[:, 14:, 28:], abs=1e-6)
    assert (patches[1, :, :, 1:] == -1).all()
    assert (patches[:, 3] == -1).all()


def test_a_chessboard_shows_through_what_is_transparent():
    red = cut_into_patches([Image.new("RGBA", (28, 28))], 14).reshape(4, 3, 14, 14)[0, 0]
    shades = np.round((red + 1) * 127.5)
    assert [shades[7, 7], shades[7, 8], shades[8, 7], shades[8, 8]] == [255, 180, 180, 255]


def test_the_shuffle_joins_neighbours_row_by_row_and_averages_frames():
    hidden = torch.arange(16.0).view(1, 16, 1)
    assert shuffle(hidden[:, :8], (1, 2, 4)).tolist() == [[[0, 1, 4, 5], [2, 3, 6, 7]]]
    assert shuffle(hidden, (2, 2, 4)).tolist() == [[[4, 5, 8, 9], [6, 7, 10, 11]]]


def test_a_frame_gets_sines_and_then_cosines_of_its_time():
    vector = time_embedding(4, 1024)[3]
    slow = 3 * 10_000 ** (-5 / 512)
    assert vector[[0, 5, 512, 517]].tolist() == pytest.approx(
        [math.sin(3), math.sin(slow), math.cos(3), math.cos(slow)]
    )


def test_a_layer_is_the_formula_written_out():
    block = small_tower().encoder.blocks[0]
    assert isinstance(block, Block)
    x = torch.randn(8, 16, dtype=torch.float64)
    angles = rope_angles(2, 4, 8)[:, None]

    def turned(heads):
        even, odd = heads[..., 0::2], heads[..., 1::2]
        pairs = [even * angles.cos() - odd * angles.sin(), even * angles.sin() + odd * angles.cos()]
        return torch.stack(pairs, -1).flatten(-2)

    query, key, value = block.wqkv(block.norm0(x)).view(8, 3, 3, 8).unbind(1)
    weights = (torch.einsum("ihd,jhd->hij", turned(query), turned(key)) * 8**-0.5).softmax(-1)
    expected = x + block.wo(torch.einsum("hij,jhd->ihd", weights, value).flatten(1))
    expected = expected + block.fc1(torch.nn.functional.gelu(block.fc0(block.norm1(expected)), approximate="tanh"))
    found = block(x[None], torch.polar(torch.ones_like(angles), angles)[:, 0])[0]
    assert torch.allclose(found, expected, atol=1e-12)


def test_packed_pictures_and_clips_come_out_as_each_does_alone():
    tower = small_tower()
    grids = [(1, 2, 4), (1, 2, 4), (3, 2, 4), (1, 6, 2), (1, 2, 4)]
    parts = [torch.randn(math.prod(grid), 12, dtype=torch.float64) for grid in grids]
    alone = [tower(part, [grid]) for part, grid in zip(parts, grids, strict=True)]
    assert [len(rows) for rows in alone] == [2, 2, 2, 3, 2]
    assert torch.allclose(tower(torch.cat(parts), grids), torch.cat(alone), atol=1e-12)


def test_the_order_of_a_clips_frames_matters():
    tower = small_tower()
    frames = torch.randn(2, 4, 12, dtype=torch.float64)
    forward, backward = (tower(each.flatten(0, 1), [(2, 2, 2)]) for each in (frames, frames.flip(0)))
    assert not torch.allclose(forward, backward, atol=1e-3)
