"""A flat world of jointed arms, drawn from several cameras, so that the pictures follow the actions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image, ImageDraw

Colour = tuple[int, int, int]

HEIGHT, WIDTH = 72, 128
BLOCKS: dict[str, Colour] = {"red": (220, 60, 50), "green": (60, 180, 80), "blue": (60, 100, 230)}
METAL, SKIN = (235, 235, 240), (225, 170, 130)
_REACH = 0.75  # of the table's depth


@dataclass(frozen=True)
class Arm:
    base: complex  # on the table: x from -1 to 1, y from 0 to 1
    joints: np.ndarray  # [rows, joints], radians
    opening: np.ndarray  # [rows, 1], 0 to 1

    @classmethod
    def wandering(cls, base: complex, joints: int, rows: int, rng: np.random.Generator) -> Self:
        time = np.arange(rows)[:, None] / 15
        swing = np.sin(time * rng.uniform(0.6, 1.6, joints + 1) + rng.uniform(0, 6.3, joints + 1))
        return cls(base, swing[:, :-1] * 1.2 / np.sqrt(joints), 0.5 + 0.5 * np.tanh(4 * swing[:, -1:]))

    def points(self, row: int) -> np.ndarray:
        """complex [joints + 1]: the base, each elbow, and the hand."""
        links = np.exp(1j * (np.pi / 2 + self.joints[row].cumsum())) * _REACH / self.joints.shape[1]
        return self.base + np.concatenate([[0], links.cumsum()])


def film(arms: Sequence[Arm], block: Colour, colour: Colour, camera: int, *, follows: Arm | None) -> np.ndarray:
    """uint8 [rows, H, W, 3], from a fixed camera or from one that rides on an arm's hand."""
    return np.stack([_picture(arms, row, block, colour, camera, follows) for row in range(len(arms[0].joints))])


def _picture(
    arms: Sequence[Arm], row: int, block: Colour, colour: Colour, camera: int, follows: Arm | None
) -> np.ndarray:
    centre, zoom = (follows.points(row)[-1], 2.2) if follows else (0.5j, 1.0 if camera % 2 == 0 else -0.9)

    def pixel(point: complex) -> tuple[float, float]:
        seen = (point - centre) * zoom * HEIGHT
        return WIDTH / 2 + seen.real, HEIGHT / 2 - seen.imag

    image = Image.new("RGB", (WIDTH, HEIGHT), (70 + 25 * camera, 75, 105 - 20 * camera))
    draw = ImageDraw.Draw(image)
    for line in np.arange(-1.5, 1.6, 0.25):
        draw.line([pixel(line - 2j), pixel(line + 2j)], (45, 50, 60))
        draw.line([pixel(-2 + line * 1j), pixel(2 + line * 1j)], (45, 50, 60))
    draw.polygon([pixel(0.1 + 0.75j + 0.11 * 1j**corner) for corner in range(4)], block)
    thickness = round(4 * abs(zoom))
    for arm in arms:
        points = arm.points(row)
        draw.line([pixel(point) for point in points], colour, thickness, joint="curve")
        heading = (points[-1] - points[-2]) / abs(points[-1] - points[-2])
        for side in (-1, 1):
            finger = 0.13 * heading * np.exp(1j * side * (0.15 + 0.7 * arm.opening[row, 0]))
            draw.line([pixel(points[-1]), pixel(points[-1] + finger)], (250, 190, 40), thickness // 2)
    return np.asarray(image)
