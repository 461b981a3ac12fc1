"""Turns what the engine model predicts into the hits of the engine's rules."""

from dataclasses import replace

from repack import wording
from repack.engines.predict import working_sizes
from repack.validate.rule import Hit
from repack.validate.subject import Subject


def obstacles(subject: Subject, code: str) -> list[Hit]:
    return [
        Hit(obstacle.message, obstacle.modules, severity=obstacle.severity)
        for obstacle in subject.prediction.obstacles
        if obstacle.code == code
    ]


def obstacles_with_sizes(subject: Subject, code: str) -> list[Hit]:
    """The same, for an obstacle that depends on the TP size: each names the sizes that work."""
    hits = obstacles(subject, code)
    if not hits or not (sizes := working_sizes(subject.model, subject.target)):
        return hits
    works = f" It works at TP {wording.listing(sizes, most=len(sizes))}."
    return [
        hit if hit.severity == "warning" else replace(hit, message=hit.message + works)
        for hit in hits
    ]
