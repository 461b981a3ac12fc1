"""Problems for the values of a JSON file that do not have the shape that vLLM takes."""

from collections.abc import Callable, Iterable, Iterator

from repack.engines.problem import NOT_KNOWN, REFUSED, Problem
from repack.engines.readers.shapes import Misfit, Place
from repack.model.accepted import respellings
from repack.model.needs import EditJson

MOST_REPORTED = 20


def misfit_problems(
    origin: str,
    misfits: Iterable[Misfit],
    edit: Callable[[Place, object], tuple[EditJson, ...]],
    *,
    is_recorded: bool,
) -> Iterator[Problem]:
    """`is_recorded` says that the target runs the library that the shapes were found with."""
    for _, misfit in zip(range(MOST_REPORTED), misfits, strict=False):
        place = ".".join(misfit.place).replace(".[", "[")
        is_editable = misfit.place and "[" not in place
        meant = respellings(misfit.value, misfit.accepted) if misfit.accepted else []
        yield Problem(
            REFUSED if is_recorded and misfit.is_certain else NOT_KNOWN,
            f"{origin}: {place or 'it':.120} {misfit.fault}.",
            needs=edit(misfit.place, meant[0]) if meant and is_editable else (),
        )
