"""Rotations between representations, in PyTorch3D's conventions, as DreamZero's are."""

import warnings
from dataclasses import replace

import numpy as np

from cotrain.errors import CotrainError
from cotrain.recipe.embodiment import Rotation
from cotrain.steps.base import PartNames, TwoSidedStep, register_step
from cotrain.steps.space import Motion, Parts, PartSpec, Space

_WIDTHS = {"quaternion": 4, "quaternion_xyzw": 4, "rotation_6d": 6, "rotation_6d_columns": 6, "matrix": 9}
_EULER_AXES = str.maketrans("rpy", "XYZ")  # capitals are intrinsic: rpy is Rx Ry Rz


def rotation_width(representation: str) -> int:
    return _WIDTHS.get(representation, 3)


def to_matrices(values: np.ndarray, representation: str) -> np.ndarray:
    """[..., width] to the nearest proper rotations [..., 3, 3]; NaN where the values spell none."""
    from scipy.spatial.transform import Rotation  # slow to import, and most robots never need it

    if representation == "rotation_6d_columns":
        return to_matrices(values, "rotation_6d").swapaxes(-1, -2)
    flat = values.reshape(-1, rotation_width(representation))
    valid = np.isfinite(flat).all(axis=1) & (flat.any(axis=1) | (flat.shape[1] == 3))
    matrices = np.full((len(flat), 3, 3), np.nan)
    if not len(flat := flat[valid]):
        return matrices.reshape(*values.shape[:-1], 3, 3)
    if representation == "matrix":
        matrices[valid] = _nearest_rotations(flat.reshape(-1, 3, 3))
    elif representation == "rotation_6d":
        first = _unit(flat[:, :3])
        third = np.cross(first, _unit(flat[:, 3:]))
        third[np.linalg.norm(third, axis=1) < 1e-9] = np.nan  # parallel rows, of which rounding would make anything
        third = _unit(third)
        matrices[valid] = np.stack([first, np.cross(third, first), third], axis=1)  # as Gram-Schmidt gives
    elif representation == "axis_angle":
        matrices[valid] = Rotation.from_rotvec(flat).as_matrix()
    elif representation.startswith("quaternion"):
        matrices[valid] = Rotation.from_quat(np.roll(flat, -_scalar_first(representation), axis=1)).as_matrix()
    else:
        matrices[valid] = Rotation.from_euler(_euler_axes(representation), flat).as_matrix()
    return matrices.reshape(*values.shape[:-1], 3, 3)


def _nearest_rotations(matrices: np.ndarray) -> np.ndarray:
    """Of [N, 3, 3]. Most are off by rounding alone, which one Newton step mends ten times as fast as an SVD."""
    with np.errstate(all="ignore"):
        excess = np.ascontiguousarray(matrices.swapaxes(1, 2)) @ matrices - np.eye(3)
        nearest = matrices - matrices @ excess / 2
        volumes = (np.cross(matrices[:, 0], matrices[:, 1]) * matrices[:, 2]).sum(axis=1)
        is_far = ~(np.abs(excess).max(axis=(1, 2)) < 2e-6) | (volumes < 0)
    if is_far.any():
        left, _, right = np.linalg.svd(matrices[is_far])
        left[..., 2] *= np.linalg.det(left @ right)[:, None]
        nearest[is_far] = left @ right
    return nearest


def from_matrices(matrices: np.ndarray, representation: str) -> np.ndarray:
    """[..., 3, 3] to [..., width]. A quaternion gets w >= 0, and angles their principal values."""
    from scipy.spatial.transform import Rotation

    width = rotation_width(representation)
    if representation == "rotation_6d_columns":
        return from_matrices(matrices.swapaxes(-1, -2), "rotation_6d")
    if representation in ("matrix", "rotation_6d"):
        return matrices.reshape(*matrices.shape[:-2], 9)[..., :width]
    flat = matrices.reshape(-1, 3, 3)
    valid = np.isfinite(flat).all(axis=(1, 2))
    values = np.full((len(flat), width), np.nan)
    if valid.any():
        rotations = Rotation.from_matrix(flat[valid])
        if representation == "axis_angle":
            values[valid] = rotations.as_rotvec()
        elif representation.startswith("quaternion"):
            values[valid] = np.roll(rotations.as_quat(canonical=True), _scalar_first(representation), axis=1)
        else:
            with warnings.catch_warnings():
                # SciPy then sets one angle to zero. The rotation is still right, which is all that counts.
                warnings.filterwarnings("ignore", "Gimbal lock detected")
                values[valid] = rotations.as_euler(_euler_axes(representation))
    return values.reshape(*matrices.shape[:-2], width)


def angles_between(one: np.ndarray, other: np.ndarray, representation: str) -> np.ndarray:
    """Radians [...], from two rotations [..., width]."""
    turn = to_matrices(one, representation).swapaxes(-1, -2) @ to_matrices(other, representation)
    return np.linalg.norm(from_matrices(turn, "axis_angle"), axis=-1)


def _euler_axes(representation: str) -> str:
    return "xyz" if representation == "fixed_angles_xyz" else representation[-3:].translate(_EULER_AXES)


def _scalar_first(representation: str) -> int:
    return int(representation == "quaternion")


def _unit(vectors: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def rotation_of(part: PartSpec, name: str) -> str:
    if part.rotation is None:
        raise CotrainError(f"{name!r} is not marked as a rotation.", "Give the part a `rotation`, such as axis_angle.")
    if part.width != rotation_width(part.rotation):
        raise CotrainError(
            f"{name!r} is {part.width} wide, but {part.rotation} takes {rotation_width(part.rotation)}.",
            "Give the rotation a part of its own.",
        )
    return part.rotation


@register_step("rotation")
class ConvertRotation(TwoSidedStep):
    """Respell rotations. Keeps the rotation; loses a quaternion's sign and length, and whole turns of an angle."""

    parts: PartNames
    to: Rotation

    def bind(self, space: Space) -> Space:
        for kind in self.kinds:
            for name in self.parts:
                part = space.part(kind, name)
                rotation_of(part, name)
                dimensions = (replace(part.dimensions[0], bounds=None),) * rotation_width(self.to)
                space = space.with_parts(kind, {name: PartSpec(dimensions, self.to, part.absolute)})
        return space

    def forward(self, motion: Motion, space: Space) -> Motion:
        for kind in self.kinds:
            for name in self.parts:
                matrices = to_matrices(motion[kind][name], rotation_of(space[kind][name], name))
                motion = motion.with_parts(kind, {name: from_matrices(matrices, self.to)})
        return motion

    def inverse(self, action: Parts, state: Parts, space: Space) -> Parts:
        restored = dict(action)
        for name in self.parts if "action" in self.kinds else ():
            restored[name] = from_matrices(to_matrices(action[name], self.to), rotation_of(space.action[name], name))
        return restored
