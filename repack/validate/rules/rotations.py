"""Rotations that are applied at run time, and the matrices that they need."""

from collections.abc import Iterator
from dataclasses import replace

from repack.arrays import np
from repack.engines.problem import OTHER_LOADERS, REFUSED, TRANSFORMERS, WRONG_NUMBERS, Problem
from repack.model.rotations import find_rotations
from repack.validate.modules import comparable_kinds
from repack.validate.scan.results import ScanResults, value_rule
from repack.validate.subject import Subject, header_rule
from repack.wording import and_more

REMEDY = "Take the matrices from a good copy, or quantize the model again."
TOLERANCE = 1e-3


@header_rule(remedy=REMEDY)
def rotation_missing(subject: Subject) -> Iterator[Problem]:
    """The config rotates a module's inputs or outputs as it runs, and the matrix is not stored.

    vLLM loads such a model without a word, and multiplies by uninitialised memory. A plain
    `hadamard` matrix it computes itself, so that is only a warning.
    """
    model = subject.model
    if not comparable_kinds(model) or model.checkpoint.is_partial:
        return
    lacking = [each for each in find_rotations(model) if each.matrix is None]
    if random := [each for each in lacking if each.rotation.type != "hadamard"]:
        lacking = random
    if lacking:
        (module, rotation, size, _), names = lacking[0], [each.module for each in lacking]
        problem = Problem(
            WRONG_NUMBERS,
            f"The config rotates the {rotation.location}s of {module}{and_more(names)}, and no "
            f"{rotation.suffix} of [{size}, {size}] is stored.",
            list(dict.fromkeys(names)),
        )
        yield problem if random else replace(problem, readers=(TRANSFORMERS, OTHER_LOADERS))


@header_rule(remedy="Restore the transform_config that the model was quantized with.")
def rotation_undeclared(subject: Subject) -> Iterator[Problem]:
    """A module has a rotation matrix, and the config does not rotate that module.

    Its weights were rotated to match. vLLM has no place for the matrix, and stops.
    """
    model = subject.model
    if not (model.method.rotations and comparable_kinds(model)):
        return
    declared = {f"{each.module}.{each.rotation.suffix}" for each in find_rotations(model)}
    stored = filter(model.method.is_rotation_matrix, model.tensors)
    if names := [name for name in stored if name not in declared]:
        message = f"{names[0]} is stored{and_more(names)}, and no rotation of the config uses it."
        yield Problem(REFUSED, message, names)


@value_rule(remedy=REMEDY)
def rotation_damaged(scanned: ScanResults) -> Iterator[Problem]:
    """A stored rotation is not a Hadamard matrix, so it does not undo the one in the weights."""
    model = scanned.model
    for name, tensor in model.tensors.items():
        shape = tensor.shape
        if not model.method.is_rotation_matrix(name) or len(shape) != 2 or shape[0] != shape[1]:
            continue
        matrix, trial = tensor.array(), np.random.default_rng(0).standard_normal(shape[0])
        with np.errstate(all="ignore"):
            is_undone = np.allclose(matrix @ (trial @ matrix), shape[0] * trial, atol=TOLERANCE)
        if not is_undone:
            yield Problem(WRONG_NUMBERS, f"{name} times its transpose is not the identity.", [name])
