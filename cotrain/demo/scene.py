"""A flat world in which jointed arms must grasp the block that an instruction names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image, ImageDraw

SIZE = (48, 64)  # of a camera's picture
COLOURS = {"red": (230, 50, 40), "green": (50, 200, 70), "blue": (50, 90, 240)}
ROWS = 11  # of a demonstration
METAL, SKIN = (225, 225, 230), (225, 175, 140)
_LENGTH = 1.25  # of an arm
_BLOCK_RADIUS = 0.12
_GRASP_RADIUS = 0.16  # under half the least distance between two blocks
_LEAST_GAP = 0.36


@dataclass(frozen=True)
class Arm:
    """Points on the table are complex: x from -1 to 1, and y from 0 to 1."""

    base: complex
    pose: np.ndarray  # float64 [joints + 1]: radians, and then the gripper's opening from 0 to 1

    def points(self) -> np.ndarray:
        """complex [joints + 1]: the base, each elbow, and the hand."""
        joints = self.pose[:-1]
        links = np.exp(1j * joints.cumsum()) * _LENGTH / len(joints)
        return self.base + np.append(0, links.cumsum())

    def reaching(self, point: complex, opening: float) -> np.ndarray:
        """The pose that puts the hand there, with all elbows bent alike."""
        count, way = len(self.pose) - 1, point - self.base
        bends = np.linspace(2 * np.pi / count, 1e-3, 64)
        reaches = _LENGTH / count * np.sin(count * bends / 2) / np.sin(bends / 2)
        bend = np.interp(abs(way), reaches, bends)
        return np.array([np.angle(way) - (count - 1) * bend / 2, *[bend] * (count - 1), opening])


@dataclass(frozen=True)
class Scene:
    arms: tuple[Arm, ...]
    blocks: dict[str, complex]  # by colour
    target: str  # the colour to grasp

    @classmethod
    def random(cls, joints: Sequence[int], rng: np.random.Generator) -> Self:
        """With an arm for each number of joints."""

        def points(count: int) -> np.ndarray:
            return rng.uniform(-0.55, 0.55, count) + 1j * rng.uniform(0.35, 0.85, count)

        places = points(len(COLOURS))
        while abs(places - np.roll(places, 1)).min() < _LEAST_GAP:
            places = points(len(COLOURS))
        bases = np.linspace(-0.5, 0.5, len(joints) + 2)[1:-1]
        arms = [Arm(complex(base), np.zeros(count + 1)) for base, count in zip(bases, joints, strict=True)]
        poses = [arm.reaching(points(1)[0], rng.uniform(0.3, 0.9)) for arm in arms]
        posed = tuple(Arm(arm.base, rng.normal(pose, 0.06)) for arm, pose in zip(arms, poses, strict=True))
        return cls(posed, dict(zip(COLOURS, places.tolist(), strict=True)), str(rng.choice(list(COLOURS))))

    @property
    def instruction(self) -> str:
        return f"Grasp the {self.target} block."

    @property
    def state(self) -> np.ndarray:
        """The arms' poses, side by side."""
        return np.concatenate([arm.pose for arm in self.arms])

    @property
    def is_solved(self) -> bool:
        """Whether every hand has closed on the target."""
        target = self.blocks[self.target]
        return all(abs(arm.points()[-1] - target) < _GRASP_RADIUS and arm.pose[-1] < 0.2 for arm in self.arms)

    def expert_action(self) -> np.ndarray:
        """The next state, which is part of the way to the grasp."""
        goal = np.concatenate([arm.reaching(self.blocks[self.target], 0) for arm in self.arms])
        return self.state + 0.2 * (goal - self.state)

    def after(self, action: np.ndarray) -> Self:
        poses = np.split(action, np.cumsum([len(arm.pose) for arm in self.arms])[:-1])
        return replace(self, arms=tuple(replace(arm, pose=pose) for arm, pose in zip(self.arms, poses, strict=True)))

    def demonstration(self) -> list[Self]:
        """Each scene that the expert passes through."""
        scenes = [self]
        while len(scenes) < ROWS:
            scenes.append(scenes[-1].after(scenes[-1].expert_action()))
        return scenes

    def canvas(self) -> np.ndarray:
        """Three cameras in the layout `grid`, as a video model would generate them."""
        first, second, third = self.pictures(3)
        return np.vstack([np.hstack([first, third]), np.hstack([second, np.zeros_like(third)])])

    def pictures(self, cameras: int, colour: tuple[int, int, int] = METAL, scale: int = 1) -> list[np.ndarray]:
        """uint8 [H, W, 3] for each camera. The last ones ride on the hands, and the others look at the table."""
        arms = [arm.points() for arm in self.arms]
        fixed = [(0.5j, 0.9), (0.5j, -0.8)][: max(1, cameras - len(arms))]
        views = [*fixed, *((points[-1], 1.6) for points in arms)][:cameras]
        return [self._picture(arms, centre, zoom * scale, colour, scale) for centre, zoom in views]

    def _picture(
        self, arms: list[np.ndarray], centre: complex, zoom: float, colour: tuple[int, int, int], scale: int
    ) -> np.ndarray:
        height, width = SIZE[0] * scale, SIZE[1] * scale

        def pixels(points: np.ndarray) -> list[float]:
            seen = np.conj(points - centre) * (zoom * SIZE[0]) + complex(width, height) / 2
            return seen.view(np.float64).tolist()

        image = Image.new("RGB", (width, height), (75, 75, 85))
        draw, thickness = ImageDraw.Draw(image), round(2 * abs(zoom))
        for arm, points in zip(self.arms, arms, strict=True):
            draw.line(pixels(points), colour, thickness)
            heading = np.exp(1j * arm.pose[:-1].sum())
            fingers = 0.16 * heading * np.exp(1j * np.array([-1, 1]) * (0.2 + arm.pose[-1]))
            draw.line(pixels(points[-1] + np.array([fingers[0], 0, fingers[1]])), colour, thickness // 2)
        centres = np.reshape(pixels(np.array(list(self.blocks.values()))), (-1, 2)).tolist()
        for name, place in zip(self.blocks, centres, strict=True):
            draw.circle(place, _BLOCK_RADIUS * abs(zoom) * SIZE[0], COLOURS[name])
        return np.asarray(image)
