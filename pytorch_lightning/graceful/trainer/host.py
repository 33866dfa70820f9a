"""One Trainer's loops and private attributes, behind typed methods."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal, TypeVar, cast

from ..stopping.report import NamedStep
from .namespace import Namespace

if TYPE_CHECKING:
    from pytorch_lightning import Callback, Trainer
    from pytorch_lightning.profilers import Profiler
    from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher

T = TypeVar("T")


def callbacks_in(trainer: "Trainer") -> list["Callback"]:
    """The Trainer's own list, which Lightning does not declare."""
    return trainer.callbacks  # type: ignore[attr-defined, no-any-return]


class Host:
    def __init__(self, trainer: "Trainer", lightning: Namespace) -> None:
        self.trainer = trainer
        self.lightning = lightning
        self.pl = lightning.pl
        self.sigterm_exception: type[SystemExit] = self.pl.utilities.exceptions.SIGTERMException
        self.tuner_exit: type[Exception] = self.pl.utilities.exceptions._TunerExitException
        self.is_torn_down = False

    @property
    def callbacks(self) -> list["Callback"]:
        return list(callbacks_in(self.trainer))

    @property
    def profiler(self) -> "Profiler":
        return cast("Profiler", self.trainer.profiler)  # type: ignore[attr-defined]

    @property
    def datamodule(self) -> object:
        return getattr(self.trainer, "datamodule", None)

    @property
    def is_dev_run(self) -> bool:
        return bool(self.trainer.fast_dev_run)  # type: ignore[attr-defined]

    @property
    def epochs_between_reloads(self) -> int:
        return int(self.trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]

    def callbacks_of(self, kind: type[T]) -> list[T]:
        return [callback for callback in self.callbacks if isinstance(callback, kind)]

    # Where the loops are

    @property
    def is_in_hook(self) -> bool:
        return self.trainer.lightning_module._current_fx_name is not None

    @property
    def is_accumulating(self) -> bool:
        """Whether there are gradients that no optimizer step has used yet."""
        trainer = self.trainer
        is_training = trainer.state.fn == "fit" and not trainer.sanity_checking
        return is_training and trainer.fit_loop.epoch_loop._should_accumulate()

    @property
    def batches_to_step(self) -> int:
        trainer = self.trainer
        length = trainer.accumulate_grad_batches
        return length - trainer.fit_loop.epoch_loop.batch_progress.current.ready % length

    @property
    def is_fetching_for_a_step(self) -> bool:
        trainer = self.trainer
        is_within_epoch = trainer.training and trainer.fit_loop.epoch_loop.batch_progress.current.ready > 0
        return is_within_epoch or not trainer.global_step

    @property
    def does_step_fetch(self) -> bool:
        """Whether the step takes ``dataloader_iter``."""
        fetcher = getattr(self.trainer._active_loop, "_data_fetcher", None)
        return isinstance(fetcher, self.pl.loops.fetchers._DataLoaderIterDataFetcher)

    # How it is launched

    @property
    def is_single_process(self) -> bool:
        return self.trainer.strategy.launcher is None and self.trainer.world_size == 1

    @property
    def uses_process_group(self) -> bool:
        """Others, such as XLA, stay with Lightning's own handling: their ranks cannot be told to stop together."""
        strategy, strategies = self.trainer.strategy, self.pl.strategies
        known = (strategies.launchers._SubprocessScriptLauncher, strategies.launchers._MultiProcessingLauncher)
        families = (strategies.DDPStrategy, strategies.FSDPStrategy, strategies.ModelParallelStrategy)
        return isinstance(strategy, families) and (strategy.launcher is None or type(strategy.launcher) in known)

    @property
    def spawner(self) -> "_MultiProcessingLauncher | None":
        launcher = self.trainer.strategy.launcher
        return launcher if isinstance(launcher, self.pl.strategies.launchers._MultiProcessingLauncher) else None

    @property
    def start_method(self) -> str:
        return self.spawner._start_method if self.spawner else "fork"

    def prepare_second_fit(self) -> Callable[[], None]:
        """A spawner refuses a second ``fit``. Returns what makes it forget the coming one, should that end badly."""
        spawner = self.spawner
        had_fit = spawner is not None and spawner._already_fit
        return lambda: setattr(spawner, "_already_fit", had_fit)

    # Ending a call

    def set_status(self, status: Literal["initializing", "finished", "interrupted"]) -> None:
        self.trainer.state.status = self.pl.trainer.states.TrainerStatus(status)

    def set_received_sigterm(self, value: bool) -> None:
        self.trainer._signal_connector.received_sigterm = value

    def let_tuner_exit(self, work: Callable[[], T]) -> T | None:
        """The Tuner leaves ``fit`` by an exception once it has its answer. That is a normal end."""
        try:
            return work()
        except self.tuner_exit:
            pass
        self.pl.trainer.call._call_teardown_hook(self.trainer)
        self.trainer._teardown()
        self.set_status("finished")
        self.trainer.state.stage = None
        return None

    def teardown_steps(self) -> Iterator[NamedStep]:
        trainer = self.trainer
        if not self.is_torn_down:
            yield f"{type(trainer.strategy).__name__}.teardown", trainer.strategy.teardown
            yield "tear down loops", self._tear_down_loops
            yield "move metrics to the CPU", trainer._logger_connector.teardown
            yield "restore signal handlers", trainer._signal_connector.teardown

    def _tear_down_loops(self) -> None:
        loop = self.trainer._active_loop
        if loop is None:
            return
        # Lightning's teardown asks the loaders for their length, which fails if their first `iter` never finished.
        fetcher = loop._data_fetcher
        if fetcher is not None and fetcher._combined_loader is not None and fetcher._combined_loader._iterator is None:
            fetcher._combined_loader.reset()
            loop._data_fetcher = None
        loop.teardown()
