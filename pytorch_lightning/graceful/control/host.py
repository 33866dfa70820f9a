"""What a run needs from the program that it stops. ``lightning/internals`` provides it for a Trainer."""

from collections.abc import Callable, Iterable
from typing import Literal, Protocol, TypeVar

from ..base.report import NamedStep, Report

T = TypeVar("T")


class Progress(Protocol):
    """Where the training loop is."""

    @property
    def is_accumulating(self) -> bool: ...

    @property
    def batches_to_step(self) -> int: ...

    @property
    def is_fetching_for_a_step(self) -> bool: ...


class Host(Protocol):
    sigterm_exception: type[SystemExit]
    log_name: str
    should_stop: bool

    # Where it is

    @property
    def loops(self) -> Progress: ...

    @property
    def call_name(self) -> str: ...

    @property
    def epoch(self) -> int: ...

    @property
    def step(self) -> int: ...

    @property
    def is_training(self) -> bool: ...

    @property
    def current_hook(self) -> str | None: ...

    @property
    def does_step_fetch(self) -> bool: ...

    # Its ranks

    @property
    def rank(self) -> int: ...

    @property
    def world_size(self) -> int: ...

    @property
    def local_ranks(self) -> range:
        """The ranks on this node."""

    @property
    def collective_timeout(self) -> float: ...

    def launch(self, work: Callable[[], T]) -> T: ...

    def minimum(self, value: int) -> int: ...

    def broadcast(self, value: T, source: int = 0) -> T: ...

    # Ending a call

    def let_tuner_exit(self, work: Callable[[], T]) -> T | None: ...

    def set_status(self, status: Literal["initializing", "finished", "interrupted"]) -> None: ...

    def set_received_sigterm(self, value: bool) -> None: ...

    def clear_stage(self) -> None: ...

    def teardown_steps(self) -> Iterable[NamedStep]: ...

    def store_report(self, report: Report) -> None: ...

    def write_report(self, report: Report) -> None: ...


class ShutdownHooks(Protocol):
    """The user's code that a shutdown has to call."""

    def exception_steps(self, error: BaseException) -> Iterable[NamedStep]: ...

    def train_end_steps(self) -> Iterable[NamedStep]: ...

    def closing_steps(self) -> Iterable[NamedStep]: ...


class Cleanup(Protocol):
    """Puts back what the host has changed for the length of a call."""

    def restore_model(self) -> None: ...

    def close_progress_bars(self) -> None: ...

    def restore_trainer(self) -> None: ...
