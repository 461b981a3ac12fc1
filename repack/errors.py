"""Every error that repack raises on purpose. Each message names the file or option at fault."""


class RepackError(Exception):
    """The base of all the errors below."""


class UsageError(RepackError, ValueError):
    """An argument or option cannot be used as given."""


class SourceError(RepackError):
    """The source does not exist, or holds no model."""


class HubError(SourceError):
    """The Hugging Face Hub did not serve or accept a request."""


class CheckpointError(RepackError):
    """A file or tensor is damaged, or its bytes allow more than one reading."""


class UnsupportedError(RepackError):
    """The checkpoint uses a format or an architecture that repack does not model."""


class OutputError(RepackError):
    """The output could not be written."""


class WorkerError(RepackError):
    """A process that did part of the work was killed."""


class ClusterError(WorkerError):
    """The Dask cluster lost its scheduler or all its workers."""


class FixRefusedError(RepackError):
    """No allowed rewrite makes the checkpoint pass. Nothing was written."""


class MissingExtraError(RepackError):
    """A feature needs an optional dependency."""

    def __init__(self, feature: str, extra: str) -> None:
        super().__init__(
            f"{feature} needs the '{extra}' extra. In a clone of repack, run:\n"
            f'  pip install ".[{extra}]"'
        )
